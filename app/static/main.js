// Connects the form, the server and the two views of a response.

import { generate, get } from "./api.js";
import { byId, html } from "./dom.js";
import { readRequest, writeRequest } from "./form.js";
import { clearOutputs, liveBeams, showOutputs } from "./outputs.js";
import { PRESETS } from "./presets.js";
import { offerProcessors } from "./processors.js";
import { asCurl, asPython } from "./snippets.js";
import { clearTree, lightOutput, showTree } from "./tree.js";

const [form, keyField, stopButton] = ["request", "key", "stop"].map(byId);
const [errorLine, status] = ["error", "status"].map(byId);
const key = () => keyField.value.trim();
let running; // the AbortController of the latest request

/** Makes a handler whose errors appear in the page. */
const reporting = (action) => async () => {
  errorLine.textContent = "";
  try {
    await action();
  } catch (error) {
    const needsKey = error.code === "invalid_api_key";
    errorLine.textContent = needsKey ? "Enter a valid API key above." : error.message;
    errorLine.scrollIntoView({ block: "nearest" });
    if (needsKey) keyField.focus();
  }
};

async function connect() {
  try {
    offerProcessors((await get("processors", key())).processors);
    byId("model").textContent = (await get("v1/models", key())).data[0].id;
  } catch (error) {
    if (error.code !== "unavailable") throw error;
    byId("model").textContent = error.message;
    await new Promise((resume) => setTimeout(resume, 1000));
    await connect();
  }
}

async function run() {
  const request = readRequest();
  running?.abort();
  const { signal } = (running = new AbortController());
  const began = performance.now();
  clearOutputs();
  clearTree();
  status.textContent = "Searching…";
  stopButton.hidden = false;
  byId("results").scrollIntoView({ block: "nearest" });
  try {
    const response = await search(request, signal);
    const seconds = ((performance.now() - began) / 1000).toFixed(2);
    const { prompt_tokens, completion_tokens } = response.usage;
    status.textContent = `${prompt_tokens} tokens in, ${completion_tokens} out, ${seconds} s`;
    showOutputs(response, lightOutput);
    if (response.trace) showTree(response, tail(request.prompt ?? request.messages.at(-1).content));
  } catch (error) {
    if (signal !== running.signal) return;
    status.textContent = signal.aborted ? "Stopped" : "Failed";
    if (!signal.aborted) throw error;
  } finally {
    if (signal === running.signal) stopButton.hidden = true;
  }
}

/** A trace changes no result, so a request that cannot have one still runs, and says why. */
async function search(request, signal) {
  try {
    return await generate({ ...request, trace: true }, key(), signal, liveBeams());
  } catch (error) {
    if (error.param !== "trace") throw error;
    clearTree(`This request runs without a tree. ${error.message}`);
    return generate(request, key(), signal, liveBeams());
  }
}

/** A prompt's last few words. */
function tail(prompt) {
  const text = prompt.trim().replace(/\s+/g, " ");
  const end = [...text].slice(-16).join("");
  return end === text ? text : `…${end.replace(/^\S* /, "")}`;
}

async function copy(asCode) {
  if (!form.reportValidity()) return;
  const code = asCode(new URL("generate", location).href, readRequest(), key() !== "");
  const [dialog, listing] = [byId("snippet"), byId("snippet").querySelector("pre")];
  listing.textContent = code;
  // Browsers keep the clipboard from pages that are neither local nor served over HTTPS.
  const copied = await navigator.clipboard?.writeText(code).then(() => true, () => false);
  byId("copied").textContent = copied ? "Copied" : "Press Ctrl+C or ⌘C to copy";
  dialog.showModal();
  if (!copied) getSelection().selectAllChildren(listing);
}

for (const [name, request] of Object.entries(PRESETS)) {
  const onclick = reporting(async () => {
    await connect(); // for the processors' forms, which a server withholds until it has a key
    writeRequest(request);
    await run();
  });
  byId("presets").append(html("button", { type: "button", onclick }, name));
}
form.onsubmit = (event) => {
  event.preventDefault();
  reporting(run)();
};
document.onkeydown = (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  form.requestSubmit();
};
stopButton.onclick = () => running.abort();
keyField.onchange = reporting(connect);
byId("copy-curl").onclick = reporting(() => copy(asCurl));
byId("copy-python").onclick = reporting(() => copy(asPython));
writeRequest(Object.values(PRESETS)[0]);
reporting(connect)();
