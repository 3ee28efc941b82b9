// Gives each control its action.

import { key } from "./api.js";
import { connect, isAboutKey, isConnected, showTrouble } from "./connection.js";
import { byId, html, once } from "./dom.js";
import { goBack, isUntouched, reopen, showExample, switchMode } from "./drafts.js";
import { catalogs, mode, readRequest } from "./form.js";
import { panels } from "./panel.js";
import { PRESETS } from "./presets.js";
import { offerStop, reset, run, stop } from "./run.js";
import { asCurl, asPython } from "./snippets.js";

async function copy(asCode) {
  const code = asCode(new URL(mode(), location).href, readRequest(), key() !== "");
  const [dialog, listing] = [byId("snippet"), byId("snippet").querySelector("pre")];
  listing.textContent = code;
  // Browsers keep the clipboard from pages that are neither local nor served over HTTPS.
  const copied = await navigator.clipboard?.writeText(code).then(() => true, () => false);
  byId("copied").textContent = copied ? "Copied" : "Press Ctrl+C or ⌘C to copy";
  dialog.showModal();
  if (!copied) getSelection().selectAllChildren(listing);
}

/** A recommender folder's catalog is named "items", and a first visit begins there. */
async function open() {
  await connect();
  if (isUntouched && catalogs.has("items")) showExample({ catalog: "items" });
}

for (const [name, request] of Object.entries(PRESETS)) {
  const onclick = once(() => {
    showExample(request);
    run();
  });
  byId("presets").append(html("button", { type: "button", onclick }, name));
}
for (const [id, asCode] of [["copy-curl", asCurl], ["copy-python", asPython]]) {
  byId(id).onclick = () => copy(asCode).catch((error) => panels[mode()].showError(error));
}
byId("back").onclick = once(() => {
  goBack();
  reset();
  if (byId("back").hidden) byId("presets").firstChild.focus();
});
byId("request").onsubmit = (event) => {
  event.preventDefault();
  run();
};
document.onkeydown = (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  run();
};
byId("run").onclick = once(); // The first click submits the form.
byId("stop").onclick = once(stop);
byId("mode").onchange = () => {
  switchMode();
  offerStop();
};
byId("key").onchange = () => open().catch(showTrouble);
window.onfocus = () => isConnected && connect().catch(showTrouble); // A catalog may be new.

reopen(Object.values(PRESETS));
Object.values(panels).forEach((panel) => reset(panel));
open().catch((error) => {
  showTrouble(error);
  if (isAboutKey(error)) byId("key").focus();
});
