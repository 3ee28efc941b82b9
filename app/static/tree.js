// The tree's panel: how much is drawn, which path is lit, and which node is described.

import { byId, decimal, html } from "./dom.js";
import { draw, visible } from "./drawing.js";
import { layOut } from "./layout.js";
import { growTree, pathTo } from "./trace.js";

const MANY_NODES = 200; // A larger tree opens with only the outputs' paths.
const INTRODUCTION = `The search will be drawn here. Each column is a step and each box a token; a
  thicker line leads to a likelier token. Choose an output to light its path, and point at a token
  to see its log-probability and what became of it.`;
const CLEARANCE = 24; // pixels beside a node that has been scrolled into view
const DETAILS = {
  outputs: (node) => node.rank < Infinity,
  beams: (node) => node.kind !== "pruned",
  pruned: () => true,
};
// By a node's kind and reason. A kept node has a reason if its beam went no further.
const FATES = {
  kept: {
    finished: "kept, then finished",
    outscored: "kept, then every continuation was pruned",
    no_legal_token: "kept, then no token was legal",
    search_stopped: "kept, then the search stopped",
  },
  finished: {
    end_token: "finished: an end token",
    stop_string: "finished: a stop string",
    entry: "finished: a whole entry",
    length: "finished: no tokens left",
  },
  pruned: {
    outscored: "pruned: better candidates filled the beam",
    merged: "pruned: a better beam spells the same text",
    illegal: "pruned: it stops inside a constraint",
    search_stopped: "pruned: the search stopped here",
  },
};
const [canvas, caption, detail, fit] = ["canvas", "node", "detail", "fit"].map(byId);
let tree, columns, lit, current;

detail.onchange = fit.onchange = () => {
  canvas.classList.toggle("fit", fit.checked);
  if (!tree) return;
  redraw();
  reveal();
};

/** Says why there is no tree. */
export function clearTree(message = INTRODUCTION) {
  tree = undefined;
  canvas.replaceChildren(html("p", {}, message));
  caption.textContent = "";
}

/** `onLight` is given the rank of the output whose path is lit, or undefined for another path. */
export function showTree(response, promptLabel, onLight) {
  tree = { ...growTree(response, promptLabel), onLight };
  lit = tree.ends[0];
  detail.querySelector(`[value=${tree.size > MANY_NODES ? "outputs" : "beams"}]`).checked = true;
  redraw();
  canvas.scrollTo(0, 0);
}

export function lightOutput(rank) {
  if (!tree) return;
  light(tree.ends[rank]);
  reveal();
}

/** Only the panel scrolls: on a narrow screen, the page must stay at the list of outputs. */
function reveal() {
  const [box, frame] = [current.box, canvas].map((element) => element.getBoundingClientRect());
  const isBeside = box.left < frame.left || box.right > frame.right;
  const isAboveOrBelow = box.top < frame.top || box.bottom > frame.bottom;
  canvas.scrollBy(
    isBeside ? box.right + CLEARANCE - frame.right : 0, // The path lies to the left of its end.
    isAboveOrBelow ? box.top - frame.top - frame.height / 2 : 0,
  );
}

/** Puts the cursor on `node`. If that is off the lit path, its best output's path is lit. */
function choose(node) {
  const isOnPath = lit.output !== undefined && pathTo(lit).includes(node);
  light(isOnPath ? lit : (tree.ends[node.output ?? node.rank] ?? node), node);
}

function redraw() {
  const isShown = DETAILS[detail.querySelector(":checked").value];
  columns = layOut(tree.root, isShown);
  const { fontSize, fontFamily } = getComputedStyle(canvas);
  const picture = draw(columns, `${fontSize} ${fontFamily}`);
  const nodeAt = ({ target }) => target.closest(".node")?.node;
  picture.onclick = (event) => nodeAt(event) && choose(nodeAt(event));
  picture.onpointerover = (event) => describe(nodeAt(event) ?? current);
  picture.onpointerleave = () => describe(current);
  picture.onkeydown = move;
  canvas.replaceChildren(picture);
  choose((lit = pathTo(lit).findLast(isShown)));
}

/** Lights the path to `end`, and puts the cursor on `node`, which is on that path. */
function light(end, node = end) {
  for (const element of canvas.querySelectorAll(".lit")) element.classList.remove("lit", "current");
  [lit, current] = [end, node];
  for (const { box, edge } of pathTo(end)) {
    box.classList.add("lit");
    edge?.classList.add("lit");
    edge?.parentNode.append(edge);
  }
  node.box.classList.add("current");
  canvas.firstChild.setAttribute("aria-activedescendant", node.box.id);
  tree.onLight(end.output);
  describe(node);
}

function move(event) {
  const [column, path] = [columns[current.step], pathTo(lit)];
  const next = {
    ArrowLeft: current.parent,
    ArrowRight: path[current.step + 1] ?? current.shown[0],
    ArrowUp: column[column.indexOf(current) - 1],
    ArrowDown: column[column.indexOf(current) + 1],
    Home: tree.root,
    End: lit,
  };
  if (!(event.key in next)) return;
  event.preventDefault();
  choose(next[event.key] ?? current);
  current.box.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function describe(node) {
  const { kind, token, pending, id, logprob, cumulative_logprob: sum, score, reason } = node;
  if (kind === "root") return caption.replaceChildren("The prompt, which every beam shares.");
  const figure = (name, value) => html("span", {}, `${name} `, html("b", {}, value));
  caption.replaceChildren(
    html("code", { title: `Token ${id}: ${token}` }, visible(node)),
    pending.length ? html("span", {}, "part of a character") : "",
    figure("log-probability", decimal(logprob, 3)),
    figure("sum", decimal(sum, 3)),
    score == null ? "" : figure("score", decimal(score, 3)),
    html("span", {}, FATES[kind][reason] ?? kind),
  );
}
