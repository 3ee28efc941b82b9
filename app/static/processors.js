// The request's processors: one form each, made from what GET /processors describes.

import { byId, edited, html, removeButton } from "./dom.js";
import { field } from "./fields.js";

const [list, menu, addButton] = ["processors", "kinds", "add-processor"].map(byId);
let kinds = new Map();

addButton.onclick = () => {
  if (!menu.value) return menu.focus();
  list.append(card(kinds.get(menu.value)));
  menu.value = "";
  edited();
  list.lastChild.querySelector("input, select, textarea")?.focus();
};

export function offerProcessors(descriptions) {
  kinds = new Map(descriptions.map((kind) => [kind.name, kind]));
  const chosen = menu.value;
  menu.replaceChildren(menu.options[0], ...descriptions.map(({ name }) => new Option(name)));
  menu.value = chosen;
  addButton.disabled = false;
  for (const element of [...list.children]) {
    const { kind, args } = element; // A card forgets an example's `args` once it is edited.
    if (kind.isGuess && args && !element.contains(document.activeElement)) {
      element.replaceWith(cardFor({ name: kind.name, args }));
    }
  }
}

export const readProcessors = () => [...list.children].map((element) => element.read());

export const writeProcessors = (processors) => list.replaceChildren(...processors.map(cardFor));

/** Each card as typed, with its description, so that it comes back before the server answers. */
export const saveProcessors = () => [...list.children].map((element) => element.save());

export function restoreProcessors(saved) {
  list.replaceChildren(...saved.map(({ kind, texts }) => card(kind, {}, texts)));
}

function cardFor({ name, args }) {
  return Object.assign(card(kinds.get(name) ?? guess(name, args), args), { args });
}

/** Stands in for a description while the model loads, or while the key is missing. */
function guess(name, args) {
  const schemaOf = (value) => {
    if (Array.isArray(value)) return { type: "array", items: schemaOf(value[0]) };
    return { type: typeof value };
  };
  const properties = Object.entries(args).map(([argument, value]) => [argument, schemaOf(value)]);
  const schema = { properties: Object.fromEntries(properties), required: [] };
  return { name, description: "", arguments: schema, isGuess: true };
}

function card(kind, args = {}, texts = {}) {
  const { name, description, arguments: schema } = kind;
  const inputs = Object.entries(schema.properties).map(([argument, type]) => {
    const input = field(`${name}: ${argument}`, type, args[argument]);
    if (argument in texts) input.value = texts[argument];
    const isMain = schema.required.includes(argument) || input.value !== "";
    return { argument, input, isMain, label: html("label", {}, argument, input) };
  });
  const labels = (main) => inputs.filter(({ isMain }) => isMain === main).map(({ label }) => label);
  const [main, optional] = [labels(true), labels(false)];
  const read = () => {
    const given = inputs.map(({ argument, input }) => [argument, input.read()]);
    return { name, args: Object.fromEntries(given.filter(([, value]) => value !== undefined)) };
  };
  const save = () => {
    const typed = inputs.map(({ argument, input }) => [argument, input.value]);
    return { kind, texts: Object.fromEntries(typed) };
  };
  const oninput = ({ currentTarget }) => {
    currentTarget.args = undefined;
  };
  // A description marks its arguments with backticks.
  const words = description.split("`").map((part, at) => (at % 2 ? html("code", {}, part) : part));
  const remove = removeButton(`Remove ${name}`, menu);
  return html(
    "div",
    { className: "item stack card", role: "group", ariaLabel: name, kind, read, save, oninput },
    html("div", { className: "heading" }, html("h3", {}, name), remove),
    html("p", {}, ...words),
    ...main,
    optional.length > 0 &&
      html("details", { open: !main.length }, html("summary", {}, "Optional"), ...optional),
  );
}
