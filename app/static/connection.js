// The server's key and readiness, and where its refusals appear.

import { get } from "./api.js";
import { byId } from "./dom.js";
import { offerProcessors } from "./processors.js";

const [keyField, errorLine] = ["key", "error"].map(byId);
const POLL_MILLISECONDS = 1000;
export let isConnected = false;

export const key = () => keyField.value.trim();

/** Waits for a model that is still loading. */
export async function connect(signal) {
  for (;;) {
    try {
      offerProcessors((await get("processors", key(), signal)).processors);
      byId("model").textContent = (await get("v1/models", key(), signal)).data[0].id;
      isConnected = true;
      return;
    } catch (error) {
      if (error.code !== "unavailable") throw error;
      byId("model").textContent = error.message;
      await new Promise((resume) => setTimeout(resume, POLL_MILLISECONDS));
    }
  }
}

/** Makes a handler whose errors appear in the page. */
export const reporting = (action) => async () => {
  errorLine.textContent = "";
  try {
    await action();
  } catch (error) {
    // The message about the key stands by its field, so that a small screen shows both.
    const needsKey = error.code === "invalid_api_key";
    if (needsKey) document.querySelector("header").after(errorLine);
    else byId("results").prepend(errorLine);
    errorLine.textContent = needsKey ? "Enter a valid API key above." : error.message;
    errorLine.scrollIntoView({ block: "nearest" });
    if (needsKey) keyField.focus();
  }
};
