// What the server offers, and the header's line about it. That line always has one height, so no
// message moves the page under a click.

import { call, key } from "./api.js";
import { byId } from "./dom.js";
import { offerCatalogs } from "./form.js";
import { offerProcessors } from "./processors.js";

const POLL_MILLISECONDS = 1000;
export let isConnected = false;

function say(text, className = "") {
  Object.assign(byId("server"), { textContent: text, title: text, className });
}

/** Waits for a model that is still loading. */
export async function connect(signal) {
  for (;;) {
    try {
      offerProcessors((await call("processors", signal)).processors);
      offerCatalogs((await call("catalogs", signal)).catalogs);
      say((await call("v1/models", signal)).data[0].id);
      isConnected = true;
      return;
    } catch (error) {
      if (error.code !== "unavailable") throw error;
      say(error.message);
      await new Promise((resume) => setTimeout(resume, POLL_MILLISECONDS));
    }
  }
}

export const isAboutKey = (error) => error.code === "invalid_api_key";

export function showTrouble(error) {
  isConnected = false;
  const aboutKey = key() ? "That API key is wrong." : "Enter the API key.";
  say(isAboutKey(error) ? aboutKey : error.message, "trouble");
}
