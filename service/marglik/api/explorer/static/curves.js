// The curves, with their slider and menus.

import { getElement, setOptions } from "./dom.js";
import { clearPlot, drawPlot } from "./figure.js";
import { formatShort } from "./format.js";
import { isRunning, runTask } from "./tasks.js";

const TASK_NAME = "Drawing the curves";
const DESCRIPTION = "Subjects' curves, the typical subject's curve and the population's mean";
const slider = getElement("sd");
let currentRequest; // {data, model, parameters}, and after a fit parameter_covariance
let isSliderMoved = false;
let needsRedraw = false;

export function showCurves(completedRequest, columns, view) {
  currentRequest = completedRequest;
  // The names between the response and the groups. If one is not a covariate after all, the service says so.
  const mean = currentRequest.model.formula
    .replace(/^[^~]*~/, "")
    .replace(/\|[^)]*/g, "")
    .toLowerCase();
  const words = new Set(mean.match(/`[^`]*`|[\p{L}\p{N}._]+/gu)?.map((word) => word.replaceAll("`", "")));
  const covariates = columns.filter((name) => words.has(name.trim().toLowerCase()));
  setOptions(getElement("along"), /\bpk[12]\s*\(/.test(mean) ? [] : covariates, {
    blank: "automatic",
    preferred: view.along,
  });
  setOptions(getElement("by"), covariates, { blank: "none", preferred: view.by });
  const scaleNames = Object.keys(currentRequest.parameters).filter((name) => /^(sd|scale)\(.*\|/.test(name));
  setOptions(getElement("sd-name"), scaleNames);
  getElement("spread").hidden = scaleNames.length === 0;
  resetSlider();
  drawCurves();
}

function resetSlider() {
  const value = currentRequest.parameters[getElement("sd-name").value] ?? 0;
  slider.max = 2 * value || 2;
  slider.value = value;
  showSlider(false);
}

function showSlider(moved) {
  isSliderMoved = moved;
  getElement("sd-value").value = formatShort(slider.valueAsNumber);
  getElement("sd-reset").disabled = !moved;
}

function buildRequest() {
  const { data, model, parameters } = currentRequest;
  // The confidence band is valid only at the estimates, so it is omitted once the slider moves.
  const moved = { data, model, parameters: { ...parameters, [getElement("sd-name").value]: slider.valueAsNumber } };
  const choices = {
    along: getElement("along").value,
    by: getElement("by").value,
    log_scale: getElement("log-scale").checked,
  };
  const selected = Object.entries(choices).filter(([, choice]) => choice);
  return { ...(isSliderMoved ? moved : currentRequest), observed: true, ...Object.fromEntries(selected) };
}

/** Sends one request at a time, for the slider's latest value, so that a drag builds no queue. */
async function drawCurves() {
  needsRedraw = false;
  await runTask(TASK_NAME, getElement("curves"), async (signal, isReplaced) => {
    try {
      await drawPlot(getElement("curves-plot"), "curves", buildRequest(), DESCRIPTION, signal);
    } catch (error) {
      if (!isReplaced()) clearPlot(getElement("curves-plot"));
      if (signal.aborted) needsRedraw = false;
      throw error;
    }
  });
  if (needsRedraw && !isRunning(TASK_NAME)) drawCurves();
}

slider.addEventListener("input", () => {
  showSlider(true);
  needsRedraw = true;
  if (!isRunning(TASK_NAME)) drawCurves();
});
for (const [id, event] of [
  ["sd-reset", "click"],
  ["sd-name", "change"],
]) {
  getElement(id).addEventListener(event, () => {
    resetSlider();
    drawCurves();
  });
}
for (const id of ["along", "by", "log-scale"]) getElement(id).addEventListener("change", drawCurves);
