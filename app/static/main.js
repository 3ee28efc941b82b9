// Gives each control its action.

import { connect, key, reporting } from "./connection.js";
import { byId, html, once } from "./dom.js";
import { goBack, reopen, showExample } from "./drafts.js";
import { mode, readRequest } from "./form.js";
import { PRESETS } from "./presets.js";
import { reset, run, stop } from "./run.js";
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

for (const [name, request] of Object.entries(PRESETS)) {
  const onclick = once(() => {
    showExample(request);
    run();
  });
  byId("presets").append(html("button", { type: "button", onclick }, name));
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
byId("mode").onchange = reset;
byId("key").onchange = reporting(connect);
byId("copy-curl").onclick = reporting(() => copy(asCurl));
byId("copy-python").onclick = reporting(() => copy(asPython));

reopen(Object.values(PRESETS)[0]);
reset();
reporting(connect)();
