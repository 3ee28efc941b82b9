// The answer of Generate: live beams while a request runs, then its outputs.

import { decimal, html, once, span } from "./dom.js";
import { provenMark } from "./entries.js";
import { panels } from "./panel.js";

const panel = panels.generate;
const BEAM_COLUMNS = ["Beam", "Log-probability so far"];
const [LEAST_RETRY, RETRY_FACTOR] = [64, 4]; // the tokens that a cut-off request is offered

/** A handler for one stream's events. */
export function liveBeams() {
  const streams = []; // one under beams; else one for each sample
  return ({ index = 0, delta, beams }) => {
    const settled = (streams[index]?.settled ?? "") + delta;
    streams[index] = { settled, beams: beams.length ? beams : [{ text: "" }] };
    const rows = streams.flatMap(({ settled, beams }) =>
      beams.map(({ text, cumulative_logprob: sum }) =>
        html(
          "div",
          { className: "output live" },
          span("rank"),
          span("text", settled, span("unsettled", text)),
          sum !== undefined && span("number score", decimal(sum, 3)),
        ),
      ),
    );
    panel.show(BEAM_COLUMNS, rows, "Text in colour can still change; the rest is settled.");
  };
}

/** `onRetry` is given a larger `max_tokens`. */
export function showOutputs({ outputs, proven, warning }, onChoose, onRetry) {
  const rows = outputs.map(({ text, score, finish_reason, entry }, rank) => {
    // A click, and not a change: the chosen output may be chosen again after a walk in the tree.
    const onclick = () => onChoose(rank);
    return html(
      "label",
      { className: "output" },
      html("input", { type: "radio", name: "output", checked: rank === 0, onclick }),
      span("rank", String(rank + 1)),
      span("text", text),
      span(
        "figures",
        entry != null && entry !== text.trim() && span("tag", `entry ${JSON.stringify(entry)}`),
        finish_reason === "length" && span("tag", "cut off"),
        provenMark(rank < proven),
        span("number score", decimal(score, 3)),
      ),
    );
  });
  const notes = [warning, explainProof(proven, outputs.length), ...explainCuts(outputs, onRetry)];
  panel.show(["Output", "Score"], rows, ...notes);
  Object.assign(panel.list, { role: "radiogroup", ariaLabel: "Output to light in the tree" });
  panel.columns.lastChild.title = "log-probability / length ^ length penalty";
}

/** Marks the output whose path the tree has lit. Without a rank, none is marked. */
export function markOutput(rank) {
  const { list } = panel;
  list.querySelectorAll("input").forEach((radio, at) => (radio.checked = at === rank));
  if (rank === undefined) return;
  // Only the list scrolls, and only as far as it must.
  const [row, frame] = [list.children[rank], list].map((part) => part.getBoundingClientRect());
  list.scrollBy(0, Math.min(row.top - frame.top, Math.max(0, row.bottom - frame.bottom)));
}

function explainProof(proven, count) {
  if (proven === null) return "";
  if (proven === 0) return "None proven: a discarded candidate might have scored higher.";
  const them = proven === 1 ? "it" : "them";
  return `${proven} of ${count} proven: nothing the search discarded could have beaten ${them}.`;
}

function explainCuts(outputs, onRetry) {
  const cut = outputs.filter(({ finish_reason }) => finish_reason === "length");
  if (!cut.length) return [];
  const tokens = cut[0].token_ids.length;
  const more = Math.max(LEAST_RETRY, RETRY_FACTOR * tokens);
  const retry = { type: "button", className: "link", onclick: once(() => onRetry(more)) };
  return [
    `${cut.length} of ${outputs.length} cut off at ${tokens} tokens. For whole answers, raise`,
    "Max tokens.",
    html("button", retry, `Try ${more}`),
  ];
}
