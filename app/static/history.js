// A customer's history, and the search of the catalog that it is built with.

import { entriesOf } from "./api.js";
import { byId, edited, html, once, removeButton, span } from "./dom.js";
import { describeEntry, nameOf, titleOf } from "./entries.js";

const [MOST_SHOWN, MOST_READ] = [20, 500]; // Matches beyond those shown may hold an exact title.
const [box, matchList, list] = ["find", "matches", "history"].map(byId);
let catalog, searching;

box.oninput = showMatches;
box.onkeydown = (event) => {
  if (event.key === "ArrowDown") matchList.querySelector("button")?.focus();
  if (event.key !== "Enter" || event.ctrlKey || event.metaKey || event.isComposing) return;
  event.preventDefault();
  const search = box.value.trim();
  box.value = "";
  if (search) addToHistory({ search });
  showMatches();
};
matchList.onkeydown = (event) => {
  const { previousSibling, nextSibling } = event.target;
  const next = { ArrowUp: previousSibling ?? box, ArrowDown: nextSibling ?? event.target };
  next[event.key]?.focus();
  if (event.key in next) event.preventDefault();
};

/** Without a name, the form shows no history. */
export function searchIn(name) {
  catalog = name;
  box.disabled = !name;
  showMatches();
  settleHistory();
}

export const showsHistoryOf = (name) => name === catalog;

export const asItem = (entry) => ({ id: nameOf(entry), title: titleOf(entry) });

/** An item has an `id` and a `title`. Until it is found, it has only the `search` for it. */
export function addToHistory(item) {
  list.append(row(item));
  edited();
  settleHistory();
}

export const saveHistory = () => [...list.children].map(({ item }) => item);

export const restoreHistory = (items) => list.replaceChildren(...items.map(row));

export function readHistory() {
  const items = saveHistory();
  if (!items.length) throw new Error("Search the items, and add one or more to the history.");
  const lost = items.find(({ search }) => search);
  if (lost) throw new Error(`No item has been found for “${lost.search}” in the history.`);
  return items.map(({ id }) => id);
}

/** Resolves once each search in the history has become its best match, or has found none. */
export function settleHistory() {
  const open = [...list.children].filter(({ item }) => catalog && item.search);
  return Promise.all(open.map((element) => (element.settling ??= settle(element))));
}

async function settle(element) {
  const { search } = element.item;
  let [best, failure] = [undefined, "no item matches"];
  try {
    for await (const entry of matches(search)) {
      best = isExact(entry, search) ? entry : (best ?? entry);
      if (isExact(best, search)) break;
    }
  } catch (error) {
    [best, failure] = [undefined, error.message];
  }
  if (!best) element.querySelector(".hint").textContent = failure;
  if (!best || !element.isConnected) return;
  element.replaceWith(row(asItem(best)));
  edited();
}

function row(item) {
  const { search, id = search, title } = item;
  const label = describeEntry({ id, text: title === id ? "" : title });
  if (search) label.append(span("hint", "searching…"));
  return html("li", { className: "item row", item }, label, removeButton(`Remove ${id}`, box));
}

const isExact = (entry, search) =>
  [nameOf(entry), titleOf(entry)].some((each) => `${each}`.toLowerCase() === search.toLowerCase());

/**
 * Yields each id once, beginning with the one that `search` spells. The server reads a large
 * catalog a page at a time, so a search ends as soon as nobody wants more of it.
 */
async function* matches(search, signal) {
  const [name, seen] = [catalog, new Set([undefined])]; // Bare tokens have no name to send.
  const unseen = ({ entries }) =>
    entries.filter((entry) => !seen.has(nameOf(entry)) && seen.add(nameOf(entry)));
  if (search) yield* unseen(await entriesOf(name, { id: search }, signal));
  const query = { search, limit: search ? MOST_READ : MOST_SHOWN + 1 };
  do {
    const page = await entriesOf(name, query, signal);
    yield* unseen(page);
    query.cursor = search && page.next;
  } while (query.cursor && seen.size < MOST_READ);
}

async function showMatches() {
  searching?.abort();
  const { signal } = (searching = new AbortController());
  const search = box.value.trim();
  let [count, note] = [0, search ? `No item matches “${search}”.` : "Search for an item."];
  matchList.replaceChildren();
  matchList.ariaBusy = "true";
  try {
    if (!catalog) throw new Error("The server has not listed this catalog.");
    for await (const entry of matches(search, signal)) {
      if (search && isExact(entry, search)) matchList.prepend(offer(entry));
      else if (count < MOST_SHOWN) matchList.append(offer(entry));
      note = ++count > MOST_SHOWN && "There are more. Add a word to narrow them down.";
    }
  } catch (error) {
    note = error.message;
  }
  if (signal.aborted) return;
  if (note) matchList.append(html("p", { className: "hint" }, note));
  matchList.ariaBusy = "false";
}

function offer(entry) {
  const onclick = once(() => addToHistory(asItem(entry)));
  return html("button", { type: "button", tabIndex: -1, onclick }, describeEntry(entry));
}
