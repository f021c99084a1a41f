// Code snippets that send a request. Each reads the API key from the environment, so no snippet contains it.
// `call` is {url, request, needsKey, file}; a plot's reply is saved to `file`.

const KEY = "MARGLIK_API_KEY";

/** Formats one field on each line, with the table last since it may be long. */
function formatRequest({ data, ...others }, write, indent) {
  const fields = Object.entries({ ...others, data }).map(([name, value]) => `${indent}"${name}": ${write(value)}`);
  return `{\n${fields.join(",\n")}\n}`;
}

/** JSON strings are valid in Python; `keywords` translates true, false and null. */
function formatLiteral(value, keywords = { true: "true", false: "false", null: "null" }) {
  const write = (item) => formatLiteral(item, keywords);
  if (value === null || typeof value === "boolean") return keywords[value];
  if (Array.isArray(value)) return `[${value.map(write).join(", ")}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value)
    .map(([name, item]) => `${write(name)}: ${write(item)}`)
    .join(", ")}}`;
}

const joinLines = (...parts) => `${parts.filter((part) => typeof part === "string").join("\n")}\n`;

// A shell expands nothing in a here-document whose delimiter is quoted, and no line of JSON can equal that delimiter.
const buildCurlSnippet = ({ url, request, needsKey, file }) =>
  joinLines(
    `curl --silent --show-error --fail-with-body '${url.replaceAll("'", "%27")}' \\`,
    needsKey && `  --header "Authorization: Bearer $${KEY}" \\`,
    file && `  --output ${file} \\`,
    `  --header 'Content-Type: application/json' --data-binary @- <<'REQUEST'`,
    formatRequest(request, formatLiteral, "  "),
    "REQUEST",
  );

const buildPythonSnippet = ({ url, request, needsKey, file }) =>
  joinLines(
    needsKey && "import os",
    file && "from pathlib import Path",
    "import httpx",
    "",
    `request = ${formatRequest(request, (value) => formatLiteral(value, { true: "True", false: "False", null: "None" }), "    ")}`,
    needsKey && `headers = {"Authorization": "Bearer " + os.environ["${KEY}"]}`,
    `reply = httpx.post(${JSON.stringify(url)}, json=request, ${needsKey ? "headers=headers, " : ""}timeout=None)`,
    "if reply.is_error:",
    "    raise RuntimeError(reply.text)",
    file ? `Path("${file}").write_bytes(reply.content)` : "print(reply.json())",
  );

// The JSON is embedded in a raw string whose closing delimiter does not occur in the text.
// It is escaped to ASCII, which R reads identically in every locale.
function buildRSnippet({ url, request, needsKey, file }) {
  const escapeCharacter = (letter) => `\\u${letter.charCodeAt(0).toString(16).padStart(4, "0")}`;
  const json = formatRequest(request, formatLiteral, "  ").replace(/[^\n -~]/g, escapeCharacter);
  let dashes = "-";
  while (json.includes(`)${dashes}"`)) dashes += "-";
  return joinLines(
    "library(httr2)",
    "",
    `body <- r"${dashes}(${json})${dashes}"`,
    `reply <- request(${JSON.stringify(url)}) |>`,
    needsKey && `  req_auth_bearer_token(Sys.getenv("${KEY}")) |>`,
    '  req_body_raw(body, "application/json") |>',
    "  req_error(body = function(problem) resp_body_string(problem)) |>",
    "  req_perform()",
    file ? `writeBin(resp_body_raw(reply), "${file}")` : "str(resp_body_json(reply, simplifyVector = TRUE))",
  );
}

export const LANGUAGES = { curl: buildCurlSnippet, Python: buildPythonSnippet, R: buildRSnippet };
