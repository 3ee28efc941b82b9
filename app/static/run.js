// A request, from the form to the views of its response. Each mode runs one at a time.

import { call, generate } from "./api.js";
import { connect, isAboutKey, isConnected, showTrouble } from "./connection.js";
import { byId } from "./dom.js";
import { mode, readRequest, setMaxTokens } from "./form.js";
import { addToHistory, asItem, settleHistory, showsHistoryOf } from "./history.js";
import { liveBeams, markOutput, showOutputs } from "./outputs.js";
import { panels } from "./panel.js";
import { showRanking } from "./ranking.js";
import { suggestValuesOf } from "./rules.js";
import { clearTree, lightOutput, showTree } from "./tree.js";

/** Empties a mode's views, and gives up its open request. */
export function reset(panel = panels[mode()]) {
  panel.running?.abort();
  end(panel, "");
  if (panel.element.contains(document.activeElement)) byId("run").focus({ preventScroll: true });
  panel.error.textContent = "";
  panel.show([], [], "Run the request, or choose an example.");
  if (panel === panels.generate) clearTree();
}

export function stop() {
  const panel = panels[mode()];
  if (!panel.running) return;
  panel.running.abort();
  cutShort(panel, "Stopped");
}

export function offerStop() {
  byId("stop").ariaDisabled = !panels[mode()].running; // `disabled` would drop its focus.
}

export async function run() {
  await settleHistory();
  const [panel, answer] = [panels[mode()], mode() === "rank" ? rank : search];
  const controller = new AbortController();
  const { signal } = controller;
  reset();
  try {
    const request = readRequest();
    panel.running = controller;
    offerStop();
    panel.show([], []);
    panel.element.scrollIntoView({ block: "nearest" });
    panel.status.textContent = "Waiting for the model…";
    if (!isConnected) await connect(signal);
    signal.throwIfAborted();
    panel.status.textContent = "Searching…";
    const began = performance.now();
    const work = await answer(request, signal);
    end(panel, `${work}, ${((performance.now() - began) / 1000).toFixed(2)} s`);
  } catch (error) {
    if (signal.aborted) return;
    cutShort(panel, panel.running ? "Failed" : "Not sent");
    if (!isAboutKey(error)) return panel.showError(error);
    showTrouble(error);
    byId("key").focus();
  }
}

function end(panel, outcome) {
  panel.running = undefined;
  panel.status.textContent = outcome;
  offerStop();
}

/** The beams of a request that ended early stay, but are no longer live. */
function cutShort(panel, outcome) {
  end(panel, outcome);
  const beams = [...panel.list.children];
  for (const beam of beams) beam.classList.remove("live");
  const left = beams.length ? "These beams were left unfinished." : "There is no answer.";
  panel.verdict.textContent = left;
  if (panel === panels.generate) clearTree(`${outcome}, so there is no tree.`);
}

// These two show a response, and say what it took.

async function rank(request, signal) {
  const response = await call("rank", signal, request);
  const addAndRun = (entry) => {
    if (!showsHistoryOf(request.catalog)) {
      return panels.rank.showError({ message: `Choose ${request.catalog} and History first.` });
    }
    addToHistory(asItem(entry));
    run();
  };
  suggestValuesOf(response.results);
  showRanking(response, request.history && addAndRun);
  return `${response.usage.prompt_tokens} tokens in, ${response.usage.rows} rows`;
}

async function search(request, signal) {
  clearTree("The tree is drawn when the search ends.");
  const traced = generate({ ...request, trace: true }, signal, liveBeams());
  // A trace changes no result, so a request that cannot have one still runs, and says why.
  const response = await traced.catch((error) => {
    if (error.param !== "trace") throw error;
    clearTree(`This request runs without a tree. ${error.message}`);
    return generate(request, signal, liveBeams());
  });
  showOutputs(response, lightOutput, (tokens) => {
    setMaxTokens(tokens);
    run();
  });
  const prompt = request.prompt ?? request.messages.at(-1).content;
  if (response.trace) showTree(response, tail(prompt), markOutput);
  return `${response.usage.prompt_tokens} tokens in, ${response.usage.completion_tokens} out`;
}

/** A prompt's last few words. */
function tail(prompt) {
  const text = prompt.trim().replace(/\s+/g, " ");
  const last = [...text].slice(-16).join("");
  return last === text ? text : `…${last.replace(/^\S* /, "")}`;
}
