// An input for a value of a given JSON Schema. Each has `read()`, which is undefined while blank.

import { html } from "./dom.js";

export function parseJson(text, name) {
  const refuseRounded = (_, value) => {
    if (typeof value !== "number" || Math.abs(value) <= Number.MAX_SAFE_INTEGER) return value;
    throw new Error("a browser would round a number this large");
  };
  try {
    return JSON.parse(text, refuseRounded);
  } catch (error) {
    throw new Error(`${name} cannot be read as JSON: ${error.message}`);
  }
}

export function field(name, schema, value) {
  const given = (schema.anyOf ?? [schema]).filter(({ type }) => type !== "null");
  // A catalog's entries are a list or a mapping, and share the input for lists.
  const takesMapping = given.map(({ type }) => type).join() === "array,object";
  const options = takesMapping ? given.slice(0, 1) : given;
  const { type, items, enum: choices } = options.length === 1 ? options[0] : {};
  if (choices) return choice(choices, schema.default, value);
  if (type === "boolean") return choice([false, true], schema.default, value);
  const placeholder = String(schema.default ?? "");
  if (type === "integer" || type === "number") {
    const step = type === "integer" ? 1 : "any";
    const input = html("input", { type: "number", step, placeholder, value: value ?? "" });
    return readable(input, (text) => parseJson(String(Number(text)), name));
  }
  if (type === "string") return area(value, placeholder, (text) => text);
  if ((items?.anyOf ?? [items]).some((item) => item?.type === "string")) {
    const isPlain = value?.every?.((item) => typeof item === "string");
    const text = isPlain ? value.join("\n") : JSON.stringify(value);
    const isJson = (text) => text.startsWith("[") || (takesMapping && /^\{\s*"/.test(text));
    return area(text, "one a line, or a JSON array", (text) =>
      isJson(text) ? parseJson(text, name) : text.split("\n").filter((line) => line.trim()),
    );
  }
  const hint = placeholder || `JSON ${type ?? "value"}`;
  return area(JSON.stringify(value, null, 1), hint, (text) => parseJson(text, name));
}

function choice(values, preset, value) {
  const blank = new Option(preset === undefined ? "" : `${preset} (default)`, "");
  const options = values.map((one) => new Option(one, JSON.stringify(one), false, one === value));
  return readable(html("select", {}, blank, ...options), JSON.parse);
}

function area(value = "", placeholder, parse) {
  const properties = { className: "code", rows: 2, spellcheck: false, placeholder, value };
  return readable(html("textarea", properties), parse);
}

function readable(input, parse) {
  input.read = () => (input.value === "" ? undefined : parse(input.value));
  return input;
}
