// A request as code to paste. It reads the key from the environment, so it is safe to share.

const shellQuote = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function asCurl(url, request, hasKey) {
  return [
    `curl ${shellQuote(url)}`,
    "-H 'Content-Type: application/json'",
    ...(hasKey ? ['-H "Authorization: Bearer $HORNBEAM_API_KEY"'] : []),
    `-d ${shellQuote(JSON.stringify(request, null, 2))}`,
  ].join(" \\\n  ");
}

export function asPython(url, request, hasKey) {
  const [list, item, number, text] = url.endsWith("/rank")
    ? ["results", "result", "probability", "entry"]
    : ["outputs", "output", "score", "text"];
  const header = `    headers={"Authorization": "Bearer " + os.environ["HORNBEAM_API_KEY"]},\n`;
  return `${hasKey ? "import os\n\n" : ""}import httpx

response = httpx.post(
    ${literal(url)},
${hasKey ? header : ""}    json=${literal(request, "    ")},
    timeout=None,
)
if response.is_error:
    raise SystemExit(response.text)
for ${item} in response.json()["${list}"]:
    print(${item}["${number}"], repr(${item}["${text}"]))
`;
}

/** JSON's strings and numbers are Python's too; only its three constants differ. */
function literal(value, indent) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return JSON.stringify(value);
  const [inner, isList] = [`${indent}    `, Array.isArray(value)];
  const items = Object.entries(value).map(
    ([key, item]) => `${inner}${isList ? "" : `${literal(key)}: `}${literal(item, inner)},\n`,
  );
  const [open, close] = isList ? "[]" : "{}";
  return `${open}\n${items.join("")}${indent}${close}`;
}
