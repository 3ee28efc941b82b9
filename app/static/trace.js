// From a response's trace, which lists nodes step by step, to a tree.

/**
 * A node is a trace's node with `parent` resolved, and with `step`, `children` and `kind` (kept,
 * finished or pruned). `rank` is the best output through it; `ends[rank]` is where that ends.
 */
export function growTree({ trace, outputs }, label) {
  const root = { kind: "root", token: label, step: 0, children: [], rank: 0 };
  let beams = [root];
  let size = 0;
  trace.forEach((found, index) => {
    const attach = (kind) =>
      found[kind].map((fields) => {
        const parent = beams[fields.parent];
        const node = { ...fields, kind, parent, step: index + 1, children: [], rank: Infinity };
        parent.children.push(node);
        return node;
      });
    for (const { beam, reason } of found.ended) beams[beam].reason = reason;
    const [kept, finished] = ["kept", "finished", "pruned"].map(attach);
    size += kept.length + finished.length;
    beams = kept;
  });

  const ends = outputs.map(({ token_ids }, rank) => {
    const end = follow(root, token_ids);
    end.output = rank;
    for (const node of pathTo(end)) node.rank = Math.min(node.rank, rank);
    return end;
  });
  return { root, ends, size };
}

export function pathTo(node) {
  const path = [];
  for (; node; node = node.parent) path.push(node);
  return path.reverse();
}

/** Samples and diverse groups can hold the same tokens twice, so every match is followed. */
function follow(root, ids) {
  let nodes = [root];
  for (const id of ids) {
    const children = nodes.flatMap((node) => node.children);
    nodes = children.filter((node) => node.id === id && node.kind !== "pruned");
  }
  const free = nodes.filter(({ output }) => output === undefined);
  return free.find(({ kind }) => kind === "finished") ?? free[0];
}
