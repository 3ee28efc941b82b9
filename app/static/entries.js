// How a catalog's entry is shown, wherever it appears. An entry has the form of an upload.

import { html, span } from "./dom.js";

const LONGEST_VALUE = 120; // characters, so that a description leaves room for the other attributes

const asText = (value) => (Array.isArray(value) ? value.join(", ") : String(value));

/** An item that is spelled in codes has its title as an attribute. */
const titleKey = (attributes) => ["title", "name"].find((key) => key in attributes);

/** What a request calls it. */
export const nameOf = ({ id, text }) => id ?? text;

/** What a person calls it. */
export const titleOf = ({ text = "", attributes = {} }) =>
  titleKey(attributes) ? asText(attributes[titleKey(attributes)]) : text;

export function describeEntry(entry) {
  const { id, text, tokens, token_ids, attributes = {} } = entry;
  const title = titleKey(attributes);
  const spelling = text || tokens?.join("") || token_ids?.join(" ");
  const content = html("bdi", { className: "text" }, spelling);
  const others = Object.entries(attributes).filter(([name]) => name !== title);
  return span(
    "entry",
    id !== undefined && html("bdi", { className: "id" }, String(id)),
    title ? html("bdi", { className: "title" }, titleOf(entry)) : content,
    span("attributes", ...others.map(describeAttribute), title && content),
  );
}

function describeAttribute([name, value]) {
  const title = asText(value) || "(empty)";
  const letters = [...title];
  const shown = letters.slice(0, LONGEST_VALUE).join("") + (letters[LONGEST_VALUE] ? "…" : "");
  return span("attribute", html("bdi", {}, name), " ", html("bdi", { title }, shown));
}

/** The mark of a result or an output that nothing unexplored could have beaten. */
export const provenMark = (isProven) => isProven && span("proven", "proven");
