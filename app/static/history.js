// A customer's history, and the search of the catalog that it is built with.

import { entriesOf } from "./api.js";
import { byId, edited, html, removeButton } from "./dom.js";
import { describeEntry, titleOf } from "./entries.js";

const MOST_MATCHES = 20;
const [box, matchList, list] = ["find", "matches", "history"].map(byId);
let catalog, searching;
let adding = Promise.resolve(); // Items join in the order typed, however long each search takes.

box.oninput = showMatches;
box.onkeydown = (event) => {
  if (event.key !== "Enter" || event.ctrlKey || event.metaKey || event.isComposing) return;
  event.preventDefault();
  const text = box.value.trim();
  box.value = "";
  if (text) adding = adding.then(() => addFirstMatch(text)).catch(showFailure);
};

export function searchIn(name) {
  catalog = name;
  box.disabled = !name;
  showMatches();
}

export function addToHistory(entry) {
  list.append(item({ id: entry.id ?? entry.text, title: titleOf(entry) }));
  edited();
}

export const saveHistory = () => [...list.children].map((element) => element.saved);

export const restoreHistory = (saved) => list.replaceChildren(...saved.map(item));

function item(saved) {
  const { id, title } = saved;
  const label = describeEntry({ id, text: title === id ? "" : title });
  return html("li", { className: "item row", saved }, label, removeButton(`Remove ${id}`, box));
}

/**
 * Yields the matches so far, after each page. The entry with that very id comes first. The server
 * reads a large catalog a part at a time, so a search ends as soon as nobody wants more of it.
 */
async function* matches(search, signal) {
  const found = new Map(); // by name, so that an id's aliases are offered once
  const add = ({ entries }) => {
    for (const entry of entries) {
      const name = entry.id ?? entry.text;
      if (name !== undefined && !found.has(name)) found.set(name, entry);
    }
    return [...found.values()];
  };
  const [name, query] = [catalog, { search, limit: MOST_MATCHES }];
  if (search) yield add(await entriesOf(name, { id: search }, signal));
  do {
    const page = await entriesOf(name, query, signal);
    yield add(page);
    query.cursor = search && page.next;
  } while (query.cursor && found.size < MOST_MATCHES);
}

async function addFirstMatch(text) {
  for await (const [first] of matches(text)) {
    if (!first) continue;
    addToHistory(first);
    return void showMatches();
  }
  searching?.abort();
  showNote(`No item matches “${text}”.`);
}

async function showMatches() {
  searching?.abort();
  if (!catalog) return showNote("The server has not listed this catalog.");
  const { signal } = (searching = new AbortController());
  const text = box.value.trim();
  let shown = 0;
  matchList.ariaBusy = "true";
  try {
    for await (const found of matches(text, signal)) {
      if (!shown) matchList.replaceChildren(); // Later pages only add, so no button moves.
      matchList.append(...found.slice(shown).map(offer));
      shown = found.length;
    }
    if (!shown) showNote(text ? `No item matches “${text}”.` : "These entries have no ids.");
    matchList.ariaBusy = "false";
  } catch (error) {
    if (!signal.aborted) showFailure(error);
  }
}

const offer = (entry) =>
  html("button", { type: "button", onclick: () => addToHistory(entry) }, describeEntry(entry));

function showNote(text) {
  matchList.replaceChildren(html("p", { className: "hint" }, text));
  matchList.ariaBusy = "false";
}

const showFailure = (error) => showNote(error.message);
