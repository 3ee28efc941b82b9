// Keeps what was typed: across reloads, and when an example takes its place.

import { byId } from "./dom.js";
import { restoreForm, saveForm, writeRequest } from "./form.js";

const [DRAFTS, KEY] = ["hornbeam.drafts", "hornbeam.key"];
const MOST_EARLIER = 10;
const [form, backButton, keyField] = ["request", "back", "key"].map(byId);
let earlier = []; // the forms that examples replaced, the latest last
let isEdited = false; // An example that nobody has changed needs no way back.

form.addEventListener("input", () => {
  isEdited = true;
  save();
});
keyField.addEventListener("input", () => store("sessionStorage", KEY, keyField.value));

/** Shows the request that this tab last had, else that of any tab, else `example`. */
export function reopen(example) {
  try {
    keyField.value = sessionStorage.getItem(KEY) ?? "";
    const saved = JSON.parse(sessionStorage.getItem(DRAFTS) ?? localStorage.getItem(DRAFTS));
    restoreForm(saved.form);
    [earlier, isEdited] = [[...saved.earlier], saved.isEdited];
  } catch {
    writeRequest(example); // Nothing is stored, or the browser withholds it.
  }
  backButton.hidden = !earlier.length;
}

export function showExample(request) {
  if (isEdited) earlier = [...earlier, saveForm()].slice(-MOST_EARLIER);
  writeRequest(request);
  isEdited = false;
  save();
}

/** An edited form joins the far end of the line, so going back loses nothing either. */
export function goBack() {
  if (isEdited) earlier.unshift(saveForm());
  restoreForm(earlier.pop());
  isEdited = true;
  save();
}

function save() {
  const text = JSON.stringify({ form: saveForm(), earlier, isEdited });
  store("localStorage", DRAFTS, text);
  byId("unsaved").hidden = store("sessionStorage", DRAFTS, text);
  backButton.hidden = !earlier.length;
}

/** False if the storage is full or forbidden. */
function store(storage, name, text) {
  try {
    window[storage].setItem(name, text);
    return true;
  } catch {
    return false;
  }
}
