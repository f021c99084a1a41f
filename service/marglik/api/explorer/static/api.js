// Calls to the public API, and the history of successful requests.

import { getElement } from "./dom.js";

export class Problem extends Error {
  constructor({ code, detail, errors }) {
    super(detail);
    this.code = code;
    this.errors = errors?.length ? errors : [{ pointer: "", detail }];
  }
}

export const buildUrl = (path) => new URL(`v1/${path}`, document.baseURI).href;

export const getApiKey = () => getElement("key").value.trim();

/** The last successful request for each path. Dispatches "change" after each update. */
export const requestHistory = Object.assign(new EventTarget(), { requests: new Map() });

export async function sendRequest(method, path, { body, type = "application/json", signal } = {}) {
  if (/[^ -~]/.test(getApiKey()))
    throw new Problem({ code: "unauthorized", detail: "A key has only ASCII characters." });
  const headers = { "Content-Type": type, ...(getApiKey() && { Authorization: `Bearer ${getApiKey()}` }) };
  const response = await fetch(buildUrl(path), { method, body, headers, signal }).catch((error) => {
    throw signal?.aborted ? error : new Problem({ detail: "The service did not answer. Is it running?" });
  });
  if (response.ok) return response;
  const isProblem = response.headers.get("Content-Type") === "application/problem+json";
  throw new Problem(isProblem ? await response.json() : { detail: `The response had the status ${response.status}.` });
}

/** Returns the parsed reply, or a plot's SVG as a Blob. */
export async function postOperation(path, request, signal) {
  const response = await sendRequest("POST", path, { body: JSON.stringify(request), signal });
  const content = await (path.startsWith("plots/") ? response.blob() : response.json());
  signal?.throwIfAborted();
  requestHistory.requests.set(path, request);
  requestHistory.dispatchEvent(new Event("change"));
  return content;
}
