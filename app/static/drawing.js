// Draws laid-out nodes as SVG. Sets each node's `box` and `edge` elements.

import { decimal, svg } from "./dom.js";

const [MARGIN, RULER, GAP, HEIGHT, PADDING, BADGE] = [16, 44, 24, 20, 6, 26];
const ROOMY_ROWS = 24; // Up to here, rows leave room for the lit path's log-probabilities.
const ruler = document.createElement("canvas").getContext("2d");

/** A token with its white space made visible. */
export const visible = (token) =>
  token.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "⇥").replaceAll("\r", "␍");

export function draw(columns, font) {
  ruler.font = font;
  const rows = Math.max(...columns.map((column) => column.at(-1).row + 1));
  const pitch = rows <= ROOMY_ROWS ? 35 : 24;
  const [steps, edges, boxes] = [svg("g", { class: "steps", "aria-hidden": true }), svg("g"), svg("g")];
  let x = MARGIN;
  columns.forEach((column, step) => {
    steps.append(svg("text", { x: x + PADDING, y: 18 }, step ? String(step) : "prompt"));
    let widest = 0;
    for (const node of column) {
      const width = Math.ceil(ruler.measureText(label(node)).width) + 2 * PADDING;
      Object.assign(node, { x, y: RULER + node.row * pitch + HEIGHT / 2, width });
      boxes.append((node.box = box(node)));
      // Prepended, so that a better sibling's edge lies on top.
      if (node.parent) edges.prepend((node.edge = edge(node)));
      widest = Math.max(widest, width + (node.output === undefined ? 0 : BADGE));
    }
    x += widest + GAP;
  });
  const [width, height] = [x - GAP + MARGIN, RULER + (rows - 1) * pitch + HEIGHT + MARGIN];
  const size = { width, height, viewBox: `0 0 ${width} ${height}` };
  const roles = { role: "tree", tabindex: 0, "aria-label": "Tokens; move with the arrow keys" };
  return svg("svg", { ...size, ...roles, class: rows <= ROOMY_ROWS ? "roomy" : "" }, steps, edges, boxes);
}

function label({ kind, token, reason }) {
  if (kind === "root") return token;
  return reason === "end_token" ? "end" : visible(token);
}

const standing = (node) => `${node.kind} ${node.rank < Infinity ? "returned" : ""}`;

function box(node) {
  const { x, y, width, output } = node;
  const parts = label(node).split(/(·+)/);
  const element = svg(
    "g",
    {
      id: `node-${node.step}-${node.row}`,
      class: `node ${standing(node)} ${node.reason === "end_token" ? "end" : ""}`,
      transform: `translate(${x} ${y})`,
      role: "treeitem",
      "aria-level": node.step + 1,
      "aria-describedby": "node",
    },
    svg("rect", { y: -HEIGHT / 2, width, height: HEIGHT, rx: 5 }),
    svg("text", { class: "token", x: PADDING, y: 4 }, ...parts.map((p, at) => (at % 2 ? svg("tspan", {}, p) : p))),
    node.parent && svg("text", { class: "logprob", x: width / 2, y: -13 }, decimal(node.logprob, 2)),
    output !== undefined && svg("circle", { cx: width + 14, r: 10 }),
    output !== undefined && svg("text", { class: "rank", x: width + 14, y: 3.5 }, String(output + 1)),
  );
  return Object.assign(element, { node });
}

/** Thicker for a likelier token. */
function edge(node) {
  const { parent, x, y } = node;
  const [trunk, bend] = [x - GAP / 2, 7];
  const fork = `H${trunk - bend}q${bend} 0 ${bend} ${bend}V${y - bend}q0 ${bend} ${bend} ${bend}`;
  return svg("path", {
    class: `edge ${standing(node)}`,
    d: `M${parent.x + parent.width} ${parent.y}${y === parent.y ? "" : fork}H${x}`,
    "stroke-width": 1 + 3 * Math.exp(Math.min(node.logprob, 0)),
  });
}
