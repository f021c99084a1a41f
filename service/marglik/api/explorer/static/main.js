// The handlers for user actions.

import { Problem, postOperation } from "./api.js";
import { clearRequestHistory } from "./copy.js";
import { getElement, createElement } from "./dom.js";
import { EXAMPLES } from "./examples.js";
import * as form from "./form.js";
import { hideResults, markStale, showResults } from "./results.js";
import { deleteTable, fetchExampleTable, onFile, uploadTable } from "./tables.js";
import { cancelTask, cancelAllTasks, isRunning, runTask } from "./tasks.js";

const DEBOUNCE_MILLISECONDS = 350;
let table;
let debounceTimer;
let repeatLastAction; // called when an API key is entered

/** Cancels every running task, and starts `task`. */
function startAction(name, task) {
  clearTimeout(debounceTimer);
  cancelAllTasks();
  repeatLastAction = () => startAction(name, task);
  return runTask(name, getElement("request"), task);
}

function selectTable(next, example) {
  table = next;
  form.showTable(table);
  form.showParameterFields([]);
  hideResults();
  getElement("about").textContent = example?.about ?? "";
  for (const button of getElement("examples").children)
    button.ariaPressed = String(button.textContent === example?.name);
}

/** Asks which parameters the model has, and shows their fields. */
async function describeModel(signal) {
  if (!table) throw new Problem({ errors: [{ pointer: "/data", detail: "Drop a file, or choose an example." }] });
  const modelRequest = { data: table.data, model: form.readModel() };
  const reply = await postOperation("model", modelRequest, signal);
  form.showParameterFields(reply.parameters);
  return { modelRequest, isLinear: "link" in reply.model };
}

async function evaluateModel(signal, { parameters, view } = {}) {
  const { modelRequest, isLinear } = await describeModel(signal);
  if (parameters) form.showParameters(parameters);
  const request = { ...modelRequest, parameters: form.readParameters() };
  const reply = await postOperation("likelihood", request, signal);
  clearRequestHistory({ except: "likelihood" });
  showResults(request, reply, { columns: table.columns, isLinear, view });
}

async function fitModel(signal, { view } = {}) {
  const { modelRequest, isLinear } = await describeModel(signal);
  // The service finds its own start for all but the parameters of a nonlinear mean.
  const reply = await postOperation(
    "fit",
    isLinear ? modelRequest : { ...modelRequest, start: form.readParameters({ unbounded: true }) },
    signal,
  );
  const { parameters, parameter_covariance } = reply;
  form.showParameters(parameters);
  clearRequestHistory({ except: "fit" });
  showResults({ ...modelRequest, parameters, parameter_covariance }, reply, { columns: table.columns, isLinear, view });
}

const openExample = (example) =>
  startAction("Opening the example", async (signal) => {
    selectTable(await fetchExampleTable(example.file, signal), example);
    form.showModel(example.model);
    await (example.parameters ? evaluateModel : fitModel)(signal, example);
  });

const uploadFile = (file) =>
  startAction("Uploading", async (signal) => {
    selectTable(await uploadTable(file, signal));
    const isExampleFormula = EXAMPLES.some(({ model }) => model.formula === getElement("formula").value);
    if (isExampleFormula) form.showModel({ formula: "", family: "binomial" });
    getElement("formula").focus();
    if (getElement("formula").value) await describeModel(signal);
  });

const removeTable = () =>
  startAction("Deleting", async (signal) => {
    await deleteTable(table, signal);
    selectTable(undefined);
  });

function onEdit({ target }) {
  if (target === getElement("key") || target === getElement("file")) return;
  markStale();
  ["Fitting", "Evaluating"].forEach(cancelTask); // their results would not match the edited form
  if (getElement("parameters").contains(target) || isRunning("Uploading")) return;
  clearTimeout(debounceTimer);
  if (getElement("formula").value.trim())
    debounceTimer = setTimeout(() => startAction("Reading the formula", describeModel), DEBOUNCE_MILLISECONDS);
}

const createExampleButton = (example) =>
  createElement("button", { type: "button", onclick: () => openExample(example) }, example.name);
getElement("examples").append(...EXAMPLES.map(createExampleButton));
onFile(getElement("file"), uploadFile);
getElement("delete").addEventListener("click", removeTable);
getElement("fit").addEventListener("click", () => startAction("Fitting", fitModel));
getElement("request").addEventListener("input", onEdit);
getElement("request").addEventListener("submit", (event) => {
  event.preventDefault();
  startAction("Evaluating", evaluateModel);
});
getElement("key").addEventListener(
  "change",
  () => getElement("access").querySelector(".problem") && repeatLastAction?.(),
);
getElement("key").addEventListener("keydown", (event) => {
  if (event.key !== "Enter") return;
  event.preventDefault(); // Enter would submit the form
  getElement("key").blur();
});
openExample(EXAMPLES[0]);
