// From a response's trace, which lists nodes step by step, to a tree.

const UTF8 = new TextEncoder();

/**
 * A node is a trace's node with `parent` resolved, and with `step`, `children` and `kind` (kept,
 * finished or pruned). `rank` is the best output through it; `ends[rank]` is where that ends.
 * `text` has the characters that its token completes, and `pending` the bytes of one that it begins.
 */
export function growTree({ trace, outputs }, label) {
  const root = { kind: "root", text: label, pending: [], step: 0, children: [], rank: 0 };
  let beams = [root];
  let size = 0;
  trace.forEach((found, index) => {
    const attach = (kind) =>
      found[kind].map((fields) => {
        const parent = beams[fields.parent];
        const node = { ...fields, kind, parent, step: index + 1, children: [], rank: Infinity };
        parent.children.push(Object.assign(node, spell(parent.pending, fields.token)));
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

/** A character may take several tokens, whose bytes a trace writes as \xNN. */
function spell(before, token) {
  const parts = token.split(/\\x([89a-f][\da-f])/);
  const own = parts.flatMap((part, at) => (at % 2 ? parseInt(part, 16) : [...UTF8.encode(part)]));
  const bytes = new Uint8Array([...before, ...own]);
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  const text = decoder.decode(bytes, { stream: true });
  const isWhole = decoder.decode() === "";
  return { text, pending: isWhole ? [] : bytes.slice(bytes.findLastIndex((byte) => byte >= 0xc0)) };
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
