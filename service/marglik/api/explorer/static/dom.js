// DOM helpers. They insert all text as text nodes, so that it is never parsed as markup.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const createNote = (text, className = "quiet") => createElement("p", { className }, text);

export function createTable(headings, rows) {
  const createRow = (tag, cells) => createElement("tr", {}, ...cells.map((cell) => createElement(tag, {}, cell)));
  const head = createElement("thead", {}, createRow("th", headings));
  const body = createElement("tbody", {}, ...rows.map((cells) => createRow("td", cells)));
  return createElement("div", { className: "scroll" }, createElement("table", {}, head, body));
}

export function createTiles(pairs) {
  const createTile = ([name, value]) =>
    createElement("div", {}, createElement("dt", {}, name), createElement("dd", {}, value));
  return createElement("dl", { className: "tiles" }, ...pairs.map(createTile));
}

/** Replaces the options of `select`, and selects `preferred` if present. `blank` labels an empty option. */
export function setOptions(select, values, { blank, preferred = select.value } = {}) {
  const options = values.map((value) => new Option(value, value));
  select.replaceChildren(...(blank ? [new Option(blank, "")] : []), ...options);
  if (values.includes(preferred)) select.value = preferred;
}
