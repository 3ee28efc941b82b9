// The answer of Rank.

import { decimal, html, once, span } from "./dom.js";
import { describeEntry, provenMark } from "./entries.js";
import { panels } from "./panel.js";

const MOST_ROWS = 1000; // More would freeze the page.
const LEAST_PLAIN_SHARE = 1e-6; // A smaller one gets an exponent.
const THREE_DIGITS = { minimumSignificantDigits: 3, maximumSignificantDigits: 3 };

/** With `onAdd`, each row has a button that gives it the row's entry. */
export function showRanking({ results, proven, mass: [least, most], warning }, onAdd) {
  const isExact = least === most && least > 0; // Every legal entry was scored.
  const isShifted = results.some(({ score, logprob }) => score !== logprob);
  const rows = results.slice(0, MOST_ROWS).map((result, rank) => {
    const { probability, logprob, score } = result;
    const entry = entryOf(result);
    const share = isExact ? percent(probability) : `≥\u00a0${percent(probability, "floor")}`;
    return html(
      "div",
      { className: "output" },
      span("rank", String(rank + 1)),
      describeEntry(entry),
      span(
        "figures",
        provenMark(rank < proven),
        html("meter", { value: probability, ariaHidden: true }),
        span("number share", share),
        isShifted && span("number logprob", decimal(logprob, 3)),
        span("number score", decimal(score, 3)),
        onAdd && !Array.isArray(result.entry) && addButton(() => onAdd(entry)),
      ),
    );
  });
  const mass = isExact ? percent(most) : `${percent(least, "floor")} to ${percent(most, "ceil")}`;
  panels.rank.show(
    ["Entry", "Probability", ...(isShifted ? ["Log-prob."] : []), "Score"],
    rows,
    warning ?? `${proven} of ${results.length} proven to be the best.`,
    results.length > MOST_ROWS && `The first ${MOST_ROWS} are shown.`,
    isExact
      ? "A probability is a share among the legal entries."
      : "Not every entry was scored, so each share is a lower bound.",
    `The model gives the legal entries ${mass} of its probability.`,
  );
  panels.rank.element.classList.toggle("adds", Boolean(onAdd));
}

function addButton(action) {
  const title = "Add to the history, and rank again";
  return html("button", { className: "add", title, ariaLabel: title, onclick: once(action) }, "+");
}

/** A result's `entry` is its id, or without one its text or tokens as they were given. */
function entryOf({ entry, text, token_ids, attributes }) {
  if (Array.isArray(entry)) return { text, token_ids, attributes };
  if (entry === text.trim()) return { text: entry, attributes };
  return { id: entry, text: text.trim(), token_ids, attributes };
}

/** To three digits, however small. A bound is rounded away from what it bounds. */
function percent(share, roundingMode) {
  const notation = share > 0 && share < LEAST_PLAIN_SHARE ? "scientific" : "standard";
  const format = { ...THREE_DIGITS, notation, roundingMode };
  return `${(100 * share).toLocaleString("en", format).toLowerCase()}%`;
}
