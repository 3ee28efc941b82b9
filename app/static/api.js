// Calls the server. Paths are relative, so the page also works behind a proxy's prefix.

export class Refusal extends Error {
  constructor({ message, code, param }) {
    super(message);
    Object.assign(this, { code, param });
  }
}

async function send(path, key, options = {}) {
  const headers = new Headers({ "Content-Type": "application/json" });
  if (key) headers.set("Authorization", `Bearer ${key}`);
  const response = await fetch(path, { ...options, headers }).catch((cause) => {
    throw new Error("The server cannot be reached.", { cause });
  });
  if (response.ok) return response;
  // A proxy's error page is not JSON.
  const body = await response.json().catch(() => null);
  throw new Refusal(body?.error ?? { message: `The server answered ${response.status}.` });
}

export const get = async (path, key, signal) => (await send(path, key, { signal })).json();

export async function rank(request, key, signal) {
  const body = JSON.stringify(request);
  return (await send("rank", key, { method: "POST", body, signal })).json();
}

/** Streams a request: hands each event to `onProgress`, and returns the response. */
export async function generate(request, key, signal, onProgress) {
  const body = JSON.stringify({ ...request, stream: true });
  for await (const line of lines(await send("generate", key, { method: "POST", body, signal }))) {
    if (!line.startsWith("data: {")) continue;
    const event = JSON.parse(line.slice("data: ".length));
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
