// How a catalog's entry is shown, wherever it appears.

import { html, span } from "./dom.js";

const LONGEST_VALUE = 120; // characters, so that a description leaves room for the other attributes

const asText = (value) => (Array.isArray(value) ? value.join(", ") : String(value));
const isTitle = (name) => name === "title" || name === "name";

/** An entry's id, text and attributes, as far as it has them. It has the form of an upload. */
export function describeEntry({ id, text, tokens, token_ids, attributes = {} }) {
  const content = text || tokens?.join("") || token_ids?.join(" ") || "";
  const titleFirst = Object.entries(attributes).sort(([a], [b]) => isTitle(b) - isTitle(a));
  return span(
    "entry",
    id !== undefined && html("bdi", { className: "id" }, String(id)),
    html("bdi", { className: "text" }, content),
    span("attributes", ...titleFirst.map(describeAttribute)),
  );
}

function describeAttribute([name, value]) {
  const title = asText(value);
  const letters = [...title];
  const shown = letters.slice(0, LONGEST_VALUE).join("") + (letters[LONGEST_VALUE] ? "…" : "");
  return span("attribute", html("bdi", {}, name), " ", html("bdi", { title }, shown));
}

/** What a person would call it. An item that is spelled in codes has its title as an attribute. */
export const titleOf = ({ text = "", attributes = {} }) =>
  asText(attributes[Object.keys(attributes).find(isTitle)] ?? text);

/** The mark of a result or an output that nothing unexplored could have beaten. */
export const provenMark = (isProven) => span("mark", isProven && span("proven", "proven"));
