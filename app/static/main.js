// Gives each control its action.

import { entriesOf, key } from "./api.js";
import { connect, isAboutKey, showTrouble } from "./connection.js";
import { byId, html, once } from "./dom.js";
import { goBack, isUntouched, reopen, showExample, switchMode } from "./drafts.js";
import { catalogs, mode, readRequest } from "./form.js";
import { asItem } from "./history.js";
import { panels } from "./panel.js";
import { PRESETS } from "./presets.js";
import { offerStop, reset, run, stop } from "./run.js";
import { asCurl, asPython } from "./snippets.js";

async function copy(asCode) {
  panels[mode()].error.textContent = "";
  const code = asCode(new URL(mode(), location).href, readRequest(), key() !== "");
  const [dialog, listing] = [byId("snippet"), byId("snippet").querySelector("pre")];
  listing.textContent = code;
  // Browsers keep the clipboard from pages that are neither local nor served over HTTPS.
  const copied = await navigator.clipboard?.writeText(code).then(() => true, () => false);
  byId("copied").textContent = copied ? "Copied" : "Press Ctrl+C or ⌘C to copy";
  dialog.showModal();
  if (!copied) getSelection().selectAllChildren(listing);
}

function offerExamples(examples) {
  const button = ([name, request]) => {
    const onclick = once(() => {
      showExample(request);
      run();
    });
    return html("button", { type: "button", onclick }, name);
  };
  byId("presets").replaceChildren(...Object.entries(examples).map(button));
}

/** A recommender, whose `items` are tokens, gets an example of its own: it may know no words. */
async function open() {
  await connect();
  if (!catalogs.has("items")) return;
  const { entries } = await entriesOf("items", { limit: 3 });
  if (entries.some(({ id, text }) => id === undefined || text)) return;
  const request = { catalog: "items", history: entries.map(asItem) };
  offerExamples({ Recommend: request });
  if (isUntouched) showExample(request);
}

offerExamples(PRESETS);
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
window.onfocus = () => connect().catch(showTrouble); // A catalog may be new.

reopen(Object.values(PRESETS));
Object.values(panels).forEach((panel) => reset(panel));
open().catch((error) => {
  showTrouble(error);
  if (isAboutKey(error)) byId("key").focus();
});
