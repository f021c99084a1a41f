// The card that shows each of the page's requests as a code snippet.

import { buildUrl, requestHistory, getApiKey } from "./api.js";
import { getElement, createElement, setOptions } from "./dom.js";
import { LANGUAGES } from "./snippets.js";

let language = "curl";

function showSnippet() {
  const paths = [...requestHistory.requests.keys()].filter((path) => path !== "model").map((path) => `/v1/${path}`);
  setOptions(getElement("copied"), paths);
  if (paths.length === 0) return;
  const path = getElement("copied").value.replace("/v1/", "");
  const file = path.startsWith("plots/") && `${path.replace("plots/", "")}.svg`;
  const call = {
    url: buildUrl(path),
    request: requestHistory.requests.get(path),
    needsKey: Boolean(getApiKey()),
    file,
  };
  const program = LANGUAGES[language](call);
  if (program === getElement("snippet").textContent) return; // unchanged, so keep the "Copied." status
  getElement("snippet").textContent = program;
  getElement("copy-status").textContent = "";
}

async function copySnippet(selectedLanguage) {
  language = selectedLanguage;
  showSnippet();
  try {
    await navigator.clipboard.writeText(getElement("snippet").textContent);
    getElement("copy-status").textContent = "Copied.";
  } catch {
    // Browsers give the clipboard only to HTTPS and localhost.
    getSelection().selectAllChildren(getElement("snippet"));
    getElement("copy-status").textContent = "Selected: copy it with your keyboard.";
  }
}

/** Removes the requests of earlier results, except for the path `except`. */
export function clearRequestHistory({ except }) {
  for (const path of requestHistory.requests.keys()) if (path !== except) requestHistory.requests.delete(path);
  getElement("copied").value = "";
  showSnippet();
}

const createButton = (name) =>
  createElement("button", { type: "button", onclick: () => copySnippet(name) }, `Copy as ${name}`);
getElement("languages").append(...Object.keys(LANGUAGES).map(createButton));
getElement("copied").addEventListener("change", showSnippet);
requestHistory.addEventListener("change", showSnippet);
