// One request at a time, from the form to the views of its response.

import { generate, rank } from "./api.js";
import { connect, isConnected, key, reporting } from "./connection.js";
import { byId } from "./dom.js";
import { mode, readRequest, setMaxTokens } from "./form.js";
import { clearOutputs, freezeBeams, liveBeams, showOutputs, showRanking } from "./outputs.js";
import { clearTree, lightOutput, showTree } from "./tree.js";

const [runButton, stopButton, status, results] = ["run", "stop", "status", "results"].map(byId);
let running; // the AbortController of the open request

/** Empties the views, and gives up the open request. */
export function reset() {
  running?.abort();
  end("");
  if (results.contains(document.activeElement)) runButton.focus({ preventScroll: true });
  byId("error").textContent = "";
  clearOutputs("Run the request, or choose an example.");
  clearTree();
}

export function stop() {
  if (!running) return;
  running.abort();
  cutShort("Stopped", "The search was stopped, so it has no tree.");
}

export const run = reporting(async () => {
  reset();
  status.textContent = "Not sent"; // It stays if the form cannot be read.
  const [request, answer] = [readRequest(), mode() === "rank" ? rankLabels : search];
  const { signal } = (running = new AbortController());
  stopButton.ariaDisabled = "false";
  clearOutputs();
  clearTree("The tree is drawn when the search ends.");
  results.scrollIntoView({ block: "nearest" });
  try {
    status.textContent = "Waiting for the model…";
    if (!isConnected) await connect(signal);
    signal.throwIfAborted();
    status.textContent = "Searching…";
    const began = performance.now();
    const work = await answer(request, signal);
    end(`${work}, ${((performance.now() - began) / 1000).toFixed(2)} s`);
  } catch (error) {
    if (signal.aborted) return;
    cutShort("Failed", "The request failed, so it has no tree.");
    throw error;
  }
});

function end(outcome) {
  running = undefined;
  status.textContent = outcome;
  stopButton.ariaDisabled = "true"; // `disabled` would drop its focus.
}

function cutShort(outcome, explanation) {
  end(outcome);
  freezeBeams();
  clearTree(explanation);
}

// These two show a response, and say what it took.

async function rankLabels(request, signal) {
  const response = await rank(request, key(), signal);
  showRanking(response);
  return `${response.usage.prompt_tokens} tokens in, ${response.usage.rows} rows`;
}

async function search(request, signal) {
  const traced = generate({ ...request, trace: true }, key(), signal, liveBeams());
  // A trace changes no result, so a request that cannot have one still runs, and says why.
  const response = await traced.catch((error) => {
    if (error.param !== "trace") throw error;
    clearTree(`This request runs without a tree. ${error.message}`);
    return generate(request, key(), signal, liveBeams());
  });
  showOutputs(response, lightOutput, (tokens) => {
    setMaxTokens(tokens);
    run();
  });
  if (response.trace) showTree(response, tail(request.prompt ?? request.messages.at(-1).content));
  return `${response.usage.prompt_tokens} tokens in, ${response.usage.completion_tokens} out`;
}

/** A prompt's last few words. */
function tail(prompt) {
  const text = prompt.trim().replace(/\s+/g, " ");
  const last = [...text].slice(-16).join("");
  return last === text ? text : `…${last.replace(/^\S* /, "")}`;
}
