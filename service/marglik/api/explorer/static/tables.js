// The sources of tables. Each is {name, columns, rowCount, data}, with `data` as the API takes it.

import { Problem, sendRequest } from "./api.js";

/** An example is sent inline in each request, so that opening the page stores nothing. */
export async function fetchExampleTable(name, signal) {
  const csv = await (await fetch(new URL(`tables/${name}`, import.meta.url), { signal })).text();
  const [header, ...rows] = csv.trim().split(/\r?\n/);
  return { name, columns: header.split(","), rowCount: rows.length, data: { csv } };
}

export async function uploadTable(file, signal) {
  try {
    const response = await sendRequest("POST", "datasets", { body: file, type: "application/octet-stream", signal });
    const { id, columns, n_rows } = await response.json();
    return { name: file.name, columns, rowCount: n_rows, data: { dataset: id } };
  } catch (error) {
    // The body was the file, so every error belongs to the data field.
    if (error instanceof Problem) error.errors.forEach((fieldError) => (fieldError.pointer = "/data"));
    throw error;
  }
}

export const deleteTable = (table, signal) => sendRequest("DELETE", `datasets/${table.data.dataset}`, { signal });

/** Calls back with a file that is chosen in the input, or dropped anywhere on the page. */
export function onFile(input, callback) {
  const setDragging = (isDragging) => document.body.classList.toggle("dragging", isDragging);
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  input.addEventListener("change", () => {
    if (input.files.length) callback(input.files[0]);
    input.value = ""; // so that the same file can be chosen again, after it is corrected
  });
  document.addEventListener("dragover", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    setDragging(true);
  });
  document.addEventListener("dragleave", () => setDragging(false));
  document.addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    setDragging(false);
    callback(event.dataTransfer.files[0]);
  });
}
