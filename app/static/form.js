// Between the form and the body of POST /generate.

import { byId, html, removeButton } from "./dom.js";
import { parseJson } from "./fields.js";
import { readProcessors, writeProcessors } from "./processors.js";

const NUMBERS = ["beam_width", "max_tokens", "length_penalty"];
const ROLES = ["system", "user", "assistant"];
const inputs = byId("request").elements;
const [messageList, addButton] = ["messages", "add-message"].map(byId);

for (const radio of inputs.kind) radio.onchange = showKind;
addButton.onclick = () => {
  const role = messageList.lastChild?.read().role === "user" ? "assistant" : "user";
  messageList.append(message({ role, content: "" }));
  messageList.lastChild.querySelector("textarea").focus();
};

export function readRequest() {
  const request =
    inputs.kind.value === "chat"
      ? { messages: [...messageList.children].map((element) => element.read()) }
      : { prompt: inputs.prompt.value };
  for (const name of NUMBERS) if (inputs[name].value) request[name] = inputs[name].valueAsNumber;
  const processors = readProcessors();
  if (processors.length) request.logits_processors = processors;

  const other = parseJson(inputs.other.value.trim() || "{}", "Other fields");
  if (Object.getPrototypeOf(other ?? 0) !== Object.prototype) {
    throw new Error("Other fields must be a JSON object.");
  }
  const twice = [...Object.keys(request), "stream", "trace"].find((name) => name in other);
  if (twice) throw new Error(`The page sets ${twice} already: take it out of Other fields.`);
  return { ...request, ...other };
}

export function writeRequest({ prompt = "", messages, logits_processors = [], ...other }) {
  writeProcessors(logits_processors);
  inputs.kind.value = messages ? "chat" : "prompt";
  inputs.prompt.value = prompt;
  messageList.replaceChildren(...(messages ?? [{ role: "user", content: "" }]).map(message));
  for (const name of NUMBERS) {
    inputs[name].value = other[name] ?? "";
    delete other[name];
  }
  byId("other").open = Object.keys(other).length > 0;
  inputs.other.value = byId("other").open ? JSON.stringify(other, null, 1) : "";
  showKind();
}

function showKind() {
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
