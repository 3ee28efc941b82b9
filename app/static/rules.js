// The filters and caps of a ranking: a row for each, made from one of the catalog's attributes.

import { entriesOf } from "./api.js";
import { byId, edited, html, removeButton, span } from "./dom.js";

const SAMPLED_ENTRIES = 500; // that hold the typed text, and whose values are suggested
// By the attribute's kind. Text has an order for the sake of dates.
const OPERATORS = {
  number: { $lte: "≤", $lt: "<", $eq: "=", $ne: "≠", $gt: ">", $gte: "≥" },
  string: { $eq: "is", $ne: "is not", $gte: "from", $lte: "up to" },
  list: { $eq: "has", $ne: "lacks" },
  boolean: { $eq: "is" },
};
const PARSERS = { number: Number, cap: Number, boolean: JSON.parse };
const [list, menu] = ["rules", "attributes"].map(byId);
let catalog, suggesting;
let answered = []; // the results of the last ranking

byId("add-filter").onclick = () => add({ kind: catalog.attributes[menu.value] });
byId("add-cap").onclick = () => add({ kind: "cap", text: "2" });

export function offerAttributes(description) {
  const [names, chosen] = [Object.keys(description?.attributes ?? {}), menu.value];
  catalog = description;
  menu.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

export function suggestValuesOf(results) {
  answered = results.slice(0, SAMPLED_ENTRIES);
}

export const saveRules = () => [...list.children].map((element) => element.save());

export const restoreRules = (saved) => list.replaceChildren(...saved.map(row));

/** The fields `filter` and `max_per`, as far as there are rows for them. */
export function readRules() {
  const [conditions, caps] = [[], new Map()];
  for (const { attribute, kind, operator, text } of saveRules()) {
    const value = (PARSERS[kind] ?? String)(text);
    if (kind === "cap") caps.set(attribute, Math.min(value, caps.get(attribute) ?? value));
    else conditions.push({ [attribute]: operator === "$eq" ? value : { [operator]: value } });
  }
  return {
    ...(conditions.length && { filter: conditions[1] ? { $and: conditions } : conditions[0] }),
    ...(caps.size && { max_per: Object.fromEntries(caps) }),
  };
}

function add(rule) {
  list.append(row({ attribute: menu.value, ...rule }));
  list.lastChild.querySelector(".value").focus();
  edited();
}

function row({ attribute, kind, operator, text }) {
  const operators = Object.entries(OPERATORS[kind] ?? {});
  const options = operators.map(([name, words]) => new Option(words, name));
  const test = html("select", { ariaLabel: `Test of ${attribute}` }, ...options);
  const name = `${kind === "cap" ? "Cap" : "Filter"} on ${attribute}`;
  const input = valueInput(kind, attribute);
  Object.assign(input, { className: "value", ariaLabel: name, required: true });
  test.value = operator ?? test.value;
  input.value = text ?? input.value;
  const save = () => ({ attribute, kind, operator: test.value, text: input.value });
  const label = html("bdi", {}, attribute);
  const parts = kind === "cap" ? ["At most", input, "for each", label] : [label, test, input];
  const remove = removeButton(`Remove ${name}`, menu);
  return html("div", { className: "item row", save }, span("row", ...parts), remove);
}

function valueInput(kind, attribute) {
  if (kind === "boolean") return html("select", {}, new Option("true"), new Option("false"));
  if (kind === "number") return html("input", { type: "number", step: "any" });
  if (kind === "cap") return html("input", { type: "number", min: 1 });
  const suggest = ({ target }) => suggestValues(attribute, target.value);
  const input = html("input", { onfocus: suggest, oninput: suggest });
  input.setAttribute("list", "values");
  return input;
}

async function suggestValues(attribute, search) {
  suggesting?.abort();
  const { signal } = (suggesting = new AbortController());
  // Without suggestions the value can still be typed, and a run reports what is wrong.
  const asked = catalog && entriesOf(catalog.name, { search, limit: SAMPLED_ENTRIES }, signal);
  const page = await asked?.catch(() => undefined);
  if (signal.aborted) return;
  const entries = [...answered, ...(page?.entries ?? [])];
  const values = entries.flatMap(({ attributes }) => attributes?.[attribute] ?? []);
  byId("values").replaceChildren(...[...new Set(values)].sort().map((one) => new Option(one, one)));
}
