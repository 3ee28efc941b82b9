// Draws laid-out nodes as SVG. Sets each node's `box` and `edge` elements.

import { decimal, svg } from "./dom.js";

const [MARGIN, TOP, GAP, HEIGHT, PADDING, BADGE] = [16, 44, 24, 20, 6, 26];
const ROOMY_ROWS = 24; // Up to here, rows leave room for the lit path's log-probabilities.
const MARKS = { " ": "·", "\n": "↵", "\t": "⇥", "\r": "␍" };
const ruler = document.createElement("canvas").getContext("2d");

/** A node's text, with its white space made visible, and "…" for an unfinished character. */
export const visible = ({ text, pending }) =>
  text.replace(/[ \n\t\r]/g, (mark) => MARKS[mark]) + (pending.length ? "…" : "");

export function draw(columns, font) {
  ruler.font = font;
  const rows = Math.max(...columns.map((column) => column.at(-1).row + 1));
  const [spacing, pitch] = rows <= ROOMY_ROWS ? ["roomy", 35] : ["tight", 24];
  const steps = svg("g", { class: "steps", "aria-hidden": true });
  const [edges, boxes] = [svg("g"), svg("g")];
  let x = MARGIN;
  columns.forEach((column, step) => {
    steps.append(svg("text", { x: x + PADDING, y: 18 }, step ? String(step) : "prompt"));
    let widest = 0;
    for (const node of column) {
      const width = Math.ceil(ruler.measureText(label(node)).width) + 2 * PADDING;
      Object.assign(node, { x, y: TOP + node.row * pitch + HEIGHT / 2, width });
      boxes.append((node.box = box(node)));
      // Prepended, so that a better sibling's edge lies on top.
      if (node.parent) edges.prepend((node.edge = edge(node)));
      widest = Math.max(widest, width + (node.output === undefined ? 0 : BADGE));
    }
    x += widest + GAP;
  });
  const [width, height] = [x - GAP + MARGIN, TOP + (rows - 1) * pitch + HEIGHT + MARGIN];
  const [viewBox, inRem] = [`0 0 ${width} ${height}`, (pixels) => `${pixels / 16}rem`];
  const size = { viewBox, width: inRem(width), height: inRem(height) }; // It grows with the text.
  const roles = { role: "tree", tabindex: 0, "aria-label": "Tokens; move with the arrow keys" };
  return svg("svg", { ...size, ...roles, class: spacing }, steps, edges, boxes);
}

function label(node) {
  if (node.kind === "root") return node.text;
  return node.reason === "end_token" ? "end" : visible(node);
}

const standing = (node) => `${node.kind} ${node.rank < Infinity ? "returned" : ""}`;

const dimSpaces = (part) => (part.startsWith("·") ? svg("tspan", {}, part) : part);

function box(node) {
  const { x, y, width, output } = node;
  const parts = label(node).split(/(·+)/).map(dimSpaces);
  const text = (name, x, y, ...content) => svg("text", { class: name, x, y }, ...content);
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
    text("token", PADDING, 4, ...parts),
    node.parent && text("logprob", width / 2, -13, decimal(node.logprob, 2)),
    output !== undefined && svg("circle", { cx: width + 14, r: 10 }),
    output !== undefined && text("rank", width + 14, 3.5, String(output + 1)),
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
