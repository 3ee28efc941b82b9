// Between the form and the body of POST /generate or POST /rank.

import { byId, edited, html, removeButton } from "./dom.js";
import { parseJson } from "./fields.js";
import { readProcessors, restoreProcessors, saveProcessors, writeProcessors } from "./processors.js";

const NUMBERS = ["beam_width", "max_tokens", "length_penalty"];
const TYPED = ["mode", "kind", "prompt", "labels", "other", ...NUMBERS];
const OTHER_FIELDS = { generate: '{"n": 2, "stop": ["."]}', rank: '{"n": 2, "end": "none"}' };
const ROLES = ["system", "user", "assistant"];
const inputs = byId("request").elements;
const [messageList, addButton] = ["messages", "add-message"].map(byId);

for (const radio of [...inputs.mode, ...inputs.kind]) radio.onchange = showChoices;
addButton.onclick = () => {
  const role = messageList.lastChild?.read().role === "user" ? "assistant" : "user";
  messageList.append(message({ role, content: "" }));
  messageList.lastChild.querySelector("textarea").focus();
  edited(messageList);
};

/** "generate" or "rank", which is also the route. */
export const mode = () => inputs.mode.value;

export function readRequest() {
  const invalid = [...inputs].find((input) => !input.validity.valid && !input.closest("[hidden]"));
  if (invalid) throw new Error(`${invalid.labels[0].textContent}: ${invalid.validationMessage}`);
  const request =
    inputs.kind.value === "chat"
      ? { messages: [...messageList.children].map((element) => element.read()) }
      : { prompt: inputs.prompt.value };
  Object.assign(request, mode() === "rank" ? readLabels() : readSearch());

  const other = parseJson(inputs.other.value.trim() || "{}", "Other fields");
  if (Object.getPrototypeOf(other ?? 0) !== Object.prototype) {
    throw new Error("Other fields must be a JSON object.");
  }
  const twice = [...Object.keys(request), "stream", "trace"].find((name) => name in other);
  if (twice) throw new Error(`The page sets ${twice} already: take it out of Other fields.`);
  if (mode() === "rank" && !(request.candidates ?? other.candidates ?? other.catalog)) {
    throw new Error("Enter the labels to rank, one to a line.");
  }
  return { ...request, ...other };
}

function readLabels() {
  const candidates = inputs.labels.value.split("\n").map((line) => line.trim()).filter(Boolean);
  return candidates.length ? { candidates } : {};
}

function readSearch() {
  const search = {};
  for (const name of NUMBERS) if (inputs[name].value) search[name] = inputs[name].valueAsNumber;
  const processors = readProcessors();
  if (processors.length) search.logits_processors = processors;
  return search;
}

export function writeRequest({ prompt, messages, candidates, logits_processors = [], ...other }) {
  const values = {
    mode: candidates ? "rank" : "generate",
    kind: messages ? "chat" : "prompt",
    prompt,
    labels: candidates?.join("\n"),
  };
  for (const name of NUMBERS) {
    values[name] = other[name];
    delete other[name];
  }
  if (Object.keys(other).length) values.other = JSON.stringify(other, null, 1);
  restoreForm({ values, messages: messages ?? [{ role: "user", content: "" }], processors: [] });
  writeProcessors(logits_processors);
}

export function setMaxTokens(count) {
  inputs.max_tokens.value = count;
  edited(inputs.max_tokens);
}

/** The form as typed, even where that is not yet a valid request. */
export function saveForm() {
  return {
    values: Object.fromEntries(TYPED.map((name) => [name, inputs[name].value])),
    messages: [...messageList.children].map((element) => element.read()),
    processors: saveProcessors(),
  };
}

export function restoreForm({ values, messages, processors }) {
  for (const name of TYPED) inputs[name].value = values[name] ?? "";
  messageList.replaceChildren(...messages.map(message));
  restoreProcessors(processors);
  byId("other").open = inputs.other.value !== "";
  showChoices();
}

function showChoices() {
  for (const part of document.querySelectorAll("[data-mode]")) {
    part.hidden = part.dataset.mode !== mode();
  }
  inputs.other.placeholder = OTHER_FIELDS[mode()];
  inputs.prompt.hidden = inputs.kind.value === "chat";
  byId("chat").hidden = !inputs.prompt.hidden;
}

function message({ role, content }) {
  const roles = ROLES.map((each) => new Option(each, each, false, each === role));
  const menu = html("select", { ariaLabel: "Role" }, ...roles);
  const text = html("textarea", { ariaLabel: "Message", value: content });
  const read = () => ({ role: menu.value, content: text.value });
  const remove = removeButton("Remove message", addButton);
  const heading = html("div", { className: "heading" }, menu, remove);
  return html("div", { className: "item", read }, heading, text);
}
