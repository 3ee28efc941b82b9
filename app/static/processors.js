// The request's processors: one form each, made from what GET /processors describes.

import { byId, html, removeButton } from "./dom.js";
import { field } from "./fields.js";

const [list, menu, addButton] = ["processors", "kinds", "add-processor"].map(byId);
let kinds = new Map();

addButton.onclick = () => {
  if (!menu.value) return menu.focus();
  list.append(card({ name: menu.value }));
  menu.value = "";
  list.lastChild.querySelector("input, select, textarea")?.focus();
};

export function offerProcessors(descriptions) {
  kinds = new Map(descriptions.map((kind) => [kind.name, kind]));
  menu.replaceChildren(menu.options[0], ...descriptions.map(({ name }) => new Option(name)));
  menu.value = "";
  addButton.disabled = false;
}

export const readProcessors = () => [...list.children].map((element) => element.read());

export const writeProcessors = (processors) => list.replaceChildren(...processors.map(card));

function card({ name, args = {} }) {
  const { description, arguments: schema } = kinds.get(name);
  const inputs = Object.entries(schema.properties).map(([argument, type]) => {
    const input = field(`${name}: ${argument}`, type, args[argument]);
    const isMain = schema.required.includes(argument) || argument in args;
    return { argument, input, isMain, label: html("label", {}, argument, input) };
  });
  const labels = (main) => inputs.filter(({ isMain }) => isMain === main).map(({ label }) => label);
  const [main, optional] = [labels(true), labels(false)];
  const read = () => {
    const given = inputs.map(({ argument, input }) => [argument, input.read()]);
    return { name, args: Object.fromEntries(given.filter(([, value]) => value !== undefined)) };
  };
  // A description marks its arguments with backticks.
  const words = description.split("`").map((part, at) => (at % 2 ? html("code", {}, part) : part));
  const remove = removeButton(`Remove ${name}`, menu);
  return html(
    "div",
    { className: "item card", role: "group", ariaLabel: name, read },
    html("div", { className: "heading" }, html("h3", {}, name), remove),
    html("p", {}, ...words),
    ...main,
    optional.length > 0 &&
      html("details", { open: !main.length }, html("summary", {}, "Optional"), ...optional),
  );
}
