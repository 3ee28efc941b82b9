// The live beams while a request runs, then its ranked outputs.

import { byId, decimal, html } from "./dom.js";

const [list, verdict] = ["outputs", "verdict"].map(byId);
const span = (className, ...children) => html("span", { className }, ...children);

export function clearOutputs() {
  list.replaceChildren();
  verdict.textContent = "";
}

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
    list.replaceChildren(...rows);
    verdict.textContent = "Text in colour can still change; the rest is settled.";
  };
}

export function showOutputs({ outputs, proven, warning }, onChoose) {
  list.replaceChildren();
  outputs.forEach(({ text, score, finish_reason, entry }, rank) => {
    const onchange = () => onChoose(rank);
    const row = html(
      "label",
      { className: "output" },
      html("input", { type: "radio", name: "output", checked: rank === 0, onchange }),
      span("rank", String(rank + 1)),
      span("text", text),
      entry != null && entry !== text.trim() && span("tag", `entry ${JSON.stringify(entry)}`),
      finish_reason === "length" && span("tag", "cut off"),
      rank < proven && span("tag proven", "proven"),
      span("score", decimal(score, 3)),
    );
    list.append(row);
  });
  verdict.textContent = [warning, explain(proven, outputs.length)].filter(Boolean).join(" ");
}

function explain(proven, count) {
  if (proven === null) return "";
  if (proven === 0) return "None proven: a discarded candidate might have scored higher.";
  const them = proven === 1 ? "it" : "them";
  return `${proven} of ${count} proven: nothing the search discarded could have beaten ${them}.`;
}
