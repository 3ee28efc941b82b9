// Keeps what was typed: in each mode, across reloads and tabs, and when an example takes its place.
//
// Session storage has this tab's two forms. A form that is edited becomes a *draft*, under a name
// of its own in local storage. A page writes only to the drafts that it began, so no tab can
// overwrite another's.

import { byId } from "./dom.js";
import { mode, restoreForm, saveForm, writeRequest } from "./form.js";

const [TAB, DRAFT, KEY] = ["hornbeam.tab", "hornbeam.draft.", "hornbeam.key"];
const MOST_DRAFTS = 30;
const [backButton, keyField] = ["back", "key"].map(byId);
const begunHere = new Set();
const tab = {}; // by mode: its `form`, and the `name` of the draft that it shows, if any
export let isUntouched = true; // The tab has shown nothing but the first example.

byId("request").addEventListener("input", ({ target }) => {
  if (target.closest("[data-no-edit]")) return;
  let { name } = tab[mode()];
  const isNew = !begunHere.has(name);
  if (isNew) begunHere.add((name = DRAFT + Math.random()));
  const isRemembered = remember(name);
  const draft = JSON.stringify({ form: tab[mode()].form, time: Date.now() });
  byId("unsaved").hidden = tried(() => localStorage.setItem(name, draft)) && isRemembered;
  if (isNew) for (const old of drafts().slice(MOST_DRAFTS)) localStorage.removeItem(old.name);
});
keyField.addEventListener("input", () => tried(() => sessionStorage.setItem(KEY, keyField.value)));
addEventListener("storage", offerWayBack);

/** Shows what this tab last had, or else the newest draft, or else each mode's first example. */
export function reopen(examples) {
  for (const request of examples.toReversed()) {
    writeRequest(request);
    tab[mode()] = { form: saveForm() };
  }
  tried(splitOldDrafts);
  const isRestored = tried(() => {
    keyField.value = sessionStorage.getItem(KEY) ?? "";
    const own = JSON.parse(sessionStorage.getItem(TAB));
    for (const draft of own ?? drafts().slice(0, 1)) show(draft);
  });
  if (!isRestored) showExample(examples[0]);
  offerWayBack();
}

/** Follows the switch of modes, which has already moved. */
export const switchMode = () => show(tab[mode()]);

export function showExample(request) {
  writeRequest(request);
  remember();
}

/** Goes to the next older draft, and from the oldest to the newest. */
export function goBack() {
  const all = drafts().filter(({ name }) => name !== otherMode().name);
  const at = all.findIndex(({ name }) => name === tab[mode()].name);
  show(all[(at + 1) % all.length]);
}

function show({ form, name }) {
  restoreForm(form);
  remember(name);
}

/** False if the storage is full or forbidden. */
function remember(name) {
  tab[mode()] = { form: saveForm(), name };
  isUntouched = false;
  offerWayBack();
  return tried(() => sessionStorage.setItem(TAB, JSON.stringify([otherMode(), tab[mode()]])));
}

const otherMode = () => tab[mode() === "rank" ? "generate" : "rank"];

function offerWayBack() {
  const shown = [tab.rank.name, tab.generate.name];
  backButton.hidden = drafts().every(({ name }) => shown.includes(name));
}

/** Those of all tabs, the newest first. */
function drafts() {
  const all = [];
  tried(() => {
    for (const name of Object.keys(localStorage).filter((name) => name.startsWith(DRAFT))) {
      tried(() => all.push({ name, ...JSON.parse(localStorage[name]) }));
    }
  });
  return all.filter(({ form }) => form?.values).sort((a, b) => b.time - a.time);
}

/** Release 0.1.0 stored all drafts in one item. */
function splitOldDrafts() {
  const { earlier, form } = JSON.parse(localStorage.getItem("hornbeam.drafts"));
  for (const [time, each] of [...earlier, form].entries()) {
    localStorage.setItem(DRAFT + time, JSON.stringify({ form: each, time }));
  }
  localStorage.removeItem("hornbeam.drafts");
}

/** Storage may be forbidden, full or damaged. */
function tried(action) {
  try {
    action();
    return true;
  } catch {
    return false;
  }
}
