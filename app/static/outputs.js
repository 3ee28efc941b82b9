// The list of outputs: live beams while a request runs, then its outputs or its ranked labels.

import { byId, decimal, html, once, span } from "./dom.js";

const [columns, list, verdict] = ["columns", "outputs", "verdict"].map(byId);
const BEAM_COLUMNS = ["Beam", "Log-probability so far"];
const [LEAST_RETRY, RETRY_FACTOR] = [64, 4]; // the tokens that a cut-off request is offered

function show(headings, rows, role, ...notes) {
  columns.replaceChildren(...headings.map((heading) => span("", heading)));
  list.replaceChildren(...rows);
  Object.assign(list, { role, ariaLabel: role && "Output to light in the tree" });
  verdict.replaceChildren(...notes.filter(Boolean).flatMap((note) => [note, " "]).slice(0, -1));
}

export const clearOutputs = (message) => show([], [], null, message);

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
          sum !== undefined && span("score", decimal(sum, 3)),
        ),
      ),
    );
    show(BEAM_COLUMNS, rows, null, "Text in colour can still change; the rest is settled.");
  };
}

/** The beams of a request that ended early stay, but are no longer live. */
export function freezeBeams() {
  for (const row of list.children) row.classList.remove("live");
  const left = list.children.length ? "These beams were left unfinished." : "There is no answer.";
  verdict.textContent = left;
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
      entry != null && entry !== text.trim() && span("tag", `entry ${JSON.stringify(entry)}`),
      finish_reason === "length" && span("tag", "cut off"),
      rank < proven && span("tag proven", "proven"),
      span("score", decimal(score, 3)),
    );
  });
  const notes = [warning, explainProof(proven, outputs.length), ...explainCuts(outputs, onRetry)];
  show(["Output", "Score"], rows, "radiogroup", ...notes);
  columns.lastChild.title = "log-probability / length ^ length penalty";
}

export function showRanking({ results, proven, mass: [least, most], warning }) {
  const rows = results.map(({ entry, probability, logprob }, rank) => {
    const label = typeof entry === "string" ? entry : JSON.stringify(entry);
    return html(
      "div",
      { className: "output", title: `Log-probability ${decimal(logprob, 3)}` },
      span("rank", String(rank + 1)),
      span("text", label),
      rank >= proven && span("tag", "not proven"),
      html("meter", { value: probability, ariaLabel: `Probability of ${label}` }),
      span("score", percent(probability)),
    );
  });
  const isExact = percent(least) === percent(most);
  const mass = isExact ? percent(most) : `${percent(least)} to ${percent(most)}`;
  const notes = [
    warning,
    `Each bar is ${isExact ? "" : "a lower bound on "}a share among the labels.`,
    `Together they have ${mass} of the model's probability; if that is small, it would rather`,
    "write something else.",
  ];
  show(["Label", "Probability"], rows, null, ...notes);
}

const percent = (share) => (share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`);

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
