// Conversion between the form's fields and a request.

import { Problem } from "./api.js";
import { getElement, createElement, setOptions } from "./dom.js";
import { LINKS } from "./families.js";
import { formatCount } from "./format.js";

const updateLinkOptions = () => setOptions(getElement("link"), LINKS[getElement("family").value], { preferred: null });
const getParameterInputs = () => [...getElement("parameters").querySelectorAll("input")];

export function showTable(table) {
  getElement("table-name").textContent = table ? `${table.name}, ${formatCount(table.rowCount)} rows` : "";
  getElement("columns").replaceChildren(...(table?.columns ?? []).map((name) => createElement("code", {}, name)));
  getElement("delete").hidden = !table?.data.dataset;
}

export function readModel() {
  const model = { formula: getElement("formula").value, family: getElement("family").value };
  return {
    ...model,
    ...(getElement("link").selectedIndex > 0 && { link: getElement("link").value }),
    ...readOtherFields(),
  };
}

function readOtherFields() {
  try {
    const parsed = JSON.parse(getElement("extra").value.trim() || "{}");
    if (parsed?.constructor === Object) return parsed;
  } catch {
    // Refused below.
  }
  const detail = 'Write a JSON object, such as {"missing": "drop"}.';
  throw new Problem({ errors: [{ pointer: "/model", detail }] });
}

export function showModel({ formula, family, ...others }) {
  getElement("formula").value = formula;
  getElement("family").value = family;
  getElement("more").open = Object.keys(others).length > 0;
  getElement("extra").value = getElement("more").open ? JSON.stringify(others) : "";
  updateLinkOptions();
}

/** Shows an input for each parameter that /v1/model lists, and keeps the values already entered. */
export function showParameterFields(parameters) {
  const existing = new Map(getParameterInputs().map((input) => [input.name, input]));
  if (JSON.stringify([...existing.keys()]) === JSON.stringify(parameters.map(({ name }) => name))) return;
  const createField = ({ name, meaning, minimum, maximum }) => {
    const input = existing.get(name) ?? createElement("input", { type: "number", step: "any", name });
    Object.assign(input, { min: minimum ?? "", max: maximum ?? "" });
    return createElement("label", { title: meaning }, createElement("span", {}, name), input);
  };
  getElement("parameters").replaceChildren(...parameters.map(createField));
}

export function showParameters(values) {
  for (const input of getParameterInputs()) input.value = Number(values[input.name].toPrecision(7));
}

/** Returns the entered values. `unbounded` selects the mean's parameters, which have no minimum. */
export function readParameters({ unbounded = false } = {}) {
  const filled = getParameterInputs().filter((input) => input.value !== "" && !(unbounded && input.min));
  return Object.fromEntries(filled.map((input) => [input.name, input.valueAsNumber]));
}

setOptions(getElement("family"), Object.keys(LINKS));
updateLinkOptions();
getElement("family").addEventListener("input", updateLinkOptions);
