// Between the form and the body of POST /rank or POST /generate.

import { readMessages, writeMessages } from "./chat.js";
import { byId, edited } from "./dom.js";
import { parseJson } from "./fields.js";
import { readHistory, restoreHistory, saveHistory, searchIn } from "./history.js";
import {
  readProcessors,
  restoreProcessors,
  saveProcessors,
  writeProcessors,
} from "./processors.js";
import { offerAttributes, readRules, restoreRules, saveRules } from "./rules.js";

const NUMBERS = { rank: ["n"], generate: ["beam_width", "max_tokens", "length_penalty"] };
const TYPED = ["mode", "kind", "prompt", "labels", "other", ...Object.values(NUMBERS).flat()];
const OTHER_FIELDS = {
  rank: '{"boost": [{"attribute": "margin", "by": 2}]}',
  generate: '{"n": 2, "stop": ["."]}',
};
const inputs = byId("request").elements;
export const catalogs = new Map(); // the server's descriptions, by name
let catalog = ""; // the chosen one's name; without one, the labels are ranked
let setAside = new Map(); // by name: the history and rules of catalogs that were chosen before

// These run before the form's own listeners, which so see all of the change.
for (const radio of inputs.kind) radio.oninput = showChoices;
inputs.catalog.oninput = () => {
  setAside.set(catalog, saveCatalog());
  restoreCatalog(setAside.get(inputs.catalog.value) ?? { name: inputs.catalog.value });
};

/** "rank" or "generate", which is also the route. */
export const mode = () => inputs.mode.value;

export function offerCatalogs(descriptions) {
  const versions = () => [...catalogs.values()].map((each) => [each.name, each.version]).join();
  const before = versions();
  catalogs.clear();
  for (const description of descriptions) catalogs.set(description.name, description);
  if (versions() !== before) showCatalog(); // Otherwise an open menu would close.
}

export function readRequest() {
  const invalid = [...inputs].find((input) => !input.validity.valid && !input.closest("[hidden]"));
  if (invalid) {
    const name = invalid.ariaLabel ?? invalid.labels[0].textContent;
    throw new Error(`${name}: ${invalid.validationMessage}`);
  }
  const request = { ...readInput(), ...(mode() === "rank" ? readEntries() : readConstraints()) };
  for (const name of NUMBERS[mode()]) {
    if (inputs[name].value) request[name] = inputs[name].valueAsNumber;
  }

  const other = parseJson(inputs.other.value.trim() || "{}", "Other fields");
  if (Object.getPrototypeOf(other ?? 0) !== Object.prototype) {
    throw new Error("Other fields must be a JSON object.");
  }
  const twice = [...Object.keys(request), "stream", "trace"].find((name) => name in other);
  if (twice) throw new Error(`The page sets ${twice} already: take it out of Other fields.`);
  const whole = { ...request, ...other };
  if (mode() === "rank" && !(whole.candidates ?? whole.catalog)) {
    throw new Error("Choose a catalog, or enter the labels to rank, one to a line.");
  }
  return whole;
}

function readInput() {
  if (inputs.kind.value === "prompt") return { prompt: inputs.prompt.value };
  if (inputs.kind.value === "chat") return { messages: readMessages() };
  const history = readHistory();
  return { history, ...(inputs.exclude_history.checked && { exclude_history: true }) };
}

function readEntries() {
  if (catalog) return { catalog, ...readRules() };
  const candidates = inputs.labels.value.split("\n").map((line) => line.trim()).filter(Boolean);
  return candidates.length ? { candidates } : {};
}

function readConstraints() {
  const processors = readProcessors();
  return processors.length ? { logits_processors: processors } : {};
}

/** Shows an example. Its `history` holds items with their titles. */
export function writeRequest(request) {
  const { prompt, messages, history, candidates, catalog, logits_processors, ...rest } = request;
  const other = Object.fromEntries(Object.entries(rest).filter(([name]) => !TYPED.includes(name)));
  const values = {
    ...request,
    mode: candidates || catalog ? "rank" : "generate",
    kind: history ? "history" : prompt ? "prompt" : "chat",
    labels: candidates?.join("\n"),
    other: Object.keys(other).length ? JSON.stringify(other, null, 1) : "",
  };
  const chat = messages ?? [{ role: "user", content: "" }];
  restoreForm({ values, messages: chat, processors: [], catalog: { name: catalog, history } });
  writeProcessors(logits_processors ?? []);
}

export function setMaxTokens(count) {
  inputs.max_tokens.value = count;
  edited();
}

/** The form as typed, even where that is not yet a valid request. */
export function saveForm() {
  return {
    values: Object.fromEntries(TYPED.map((name) => [name, inputs[name].value])),
    messages: readMessages(),
    processors: saveProcessors(),
    catalog: saveCatalog(),
    others: [...setAside],
  };
}

export function restoreForm({ values, messages, processors, catalog = {}, others }) {
  setAside = new Map(others);
  for (const name of TYPED) inputs[name].value = values[name] ?? "";
  writeMessages(messages);
  restoreProcessors(processors);
  byId("other").open = inputs.other.value !== "";
  restoreCatalog(catalog);
}

/** The parts of the form that mean something only for one catalog. */
function saveCatalog() {
  const excludes = inputs.exclude_history.checked;
  return { name: catalog, history: saveHistory(), excludes, rules: saveRules() };
}

function restoreCatalog({ name = "", history = [], excludes = false, rules = [] }) {
  catalog = name;
  restoreHistory(history);
  inputs.exclude_history.checked = excludes;
  restoreRules(rules);
  if (!name && inputs.kind.value === "history") inputs.kind.value = "prompt";
  showCatalog();
}

function showCatalog() {
  const option = (name) => {
    const count = catalogs.get(name)?.entries.toLocaleString("en");
    const label = count ? `${name} (${count} entries)` : name || "Labels typed here";
    return new Option(label, name, false, name === catalog);
  };
  // A draft's catalog is offered even before the server has named it.
  inputs.catalog.replaceChildren(...[...new Set(["", ...catalogs.keys(), catalog])].map(option));
  offerAttributes(catalogs.get(catalog));
  showChoices();
}

function showChoices() {
  const shown = [mode(), inputs.kind.value];
  if (mode() === "rank") shown.push(catalog ? "catalog" : "labels");
  if (byId("attributes").length) shown.push("attributes");
  for (const part of document.querySelectorAll("[data-shown]")) {
    part.hidden = !shown.includes(part.dataset.shown);
  }
  inputs.other.placeholder = OTHER_FIELDS[mode()];
  searchIn(shown.includes("history") && catalogs.has(catalog) ? catalog : undefined);
}
