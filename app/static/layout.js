// Gives each node a row; its step is its column.
//
// A node's best child stays in its row, so the best output reads as the top line. Each other
// child starts a line of its own, in the first row that is clear under all that line's columns.
// Later forks are placed before earlier ones, so no edges cross.

/** The shown nodes by column, top to bottom. Sets `row` and `shown`, its children in order. */
export function layOut(root, isShown) {
  const columns = [];
  const starts = [root];
  while (starts.length) {
    const line = [];
    for (let node = starts.pop(); node; node = node.shown[0]) {
      node.shown = node.children.filter(isShown).sort(bestFirst);
      line.push(node);
      starts.push(...node.shown.slice(1).reverse());
    }
    const row = Math.max(...line.map(({ step }) => (columns[step]?.at(-1).row ?? -1) + 1));
    for (const node of line) {
      node.row = row;
      (columns[node.step] ??= []).push(node);
    }
  }
  return columns;
}

function bestFirst(a, b) {
  if (a.rank !== b.rank) return a.rank - b.rank;
  return (a.kind === "pruned") - (b.kind === "pruned") || b.logprob - a.logprob;
}
