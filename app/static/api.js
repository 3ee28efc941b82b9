// Calls the server. Paths are relative, so the page also works behind a proxy's prefix.

import { byId } from "./dom.js";

export class Refusal extends Error {
  constructor({ message, code, param }) {
    super(message);
    Object.assign(this, { code, param });
  }
}

export const key = () => byId("key").value.trim();

async function send(path, signal, request) {
  const fitsHeader = /^[ -\xff]*$/.test(key());
  if (!fitsHeader) throw new Refusal({ code: "invalid_api_key" });
  const headers = { "Content-Type": "application/json" };
  if (key()) headers.Authorization = `Bearer ${key()}`;
  const options = { method: request ? "POST" : "GET", body: JSON.stringify(request) };
  const response = await fetch(path, { ...options, headers, signal }).catch((cause) => {
    throw new Error("The server cannot be reached.", { cause });
  });
  if (response.ok) return response;
  // A proxy's error page is not JSON.
  const body = await response.json().catch(() => null);
  throw new Refusal(body?.error ?? { message: `The server answered ${response.status}.` });
}

/** An id beyond 2^53 would be rounded, so it stays text. The server takes that as the same id. */
const parse = (text) =>
  JSON.parse(text, (_, value, { source = "" } = {}) =>
    /^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? source : value,
  );

/** A GET, or with a `request` a POST. */
export const call = async (path, signal, request) =>
  parse(await (await send(path, signal, request)).text());

export const entriesOf = (catalog, query, signal) =>
  call(`catalogs/${catalog}/entries?${new URLSearchParams(query)}`, signal);

/** Streams a request: hands each event to `onProgress`, and returns the response. */
export async function generate(request, signal, onProgress) {
  for await (const line of lines(await send("generate", signal, { ...request, stream: true }))) {
    if (!line.startsWith("data: {")) continue;
    const event = parse(line.slice("data: ".length));
    if (event.error) throw new Refusal(event.error);
    if (event.outputs) return event;
    onProgress(event);
  }
  throw new Error("The connection closed before the answer was complete.");
}

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (let chunk; !(chunk = await reader.read().catch(() => ({ done: true }))).done; ) {
    const parts = chunk.value.split("\n");
    parts[0] = partial + parts[0];
    partial = parts.pop();
    yield* parts;
  }
}
