// The running tasks. Starting a task cancels the earlier one with the same name.

import { getElement } from "./dom.js";
import { reportProblems } from "./problems.js";

const INDICATOR_DELAY_MILLISECONDS = 400;
const running = new Map();

/** Calls task(signal, isReplaced), with its problems shown in `scope`. Aborting a request cancels its computation. */
export async function runTask(name, scope, task) {
  cancelTask(name);
  const controller = new AbortController();
  const isReplaced = () => running.get(name) !== controller;
  if (running.size === 0) restartDelay();
  running.set(name, controller);
  showRunning();
  try {
    await reportProblems(scope, () => task(controller.signal, isReplaced));
  } finally {
    if (!isReplaced()) running.delete(name);
    showRunning();
  }
}

export const cancelTask = (name) => running.get(name)?.abort();

export const cancelAllTasks = () => running.forEach((controller) => controller.abort());

export const isRunning = (name) => running.has(name);

// The progress indicator appears after a delay, which restarts so that a drag's short requests do not add up to it.
const restartDelay = () =>
  getElement("running").animate({ visibility: ["hidden", "hidden"] }, INDICATOR_DELAY_MILLISECONDS);

function showRunning() {
  const [first] = running.keys();
  getElement("running").hidden = first === undefined;
  getElement("running-label").textContent = first ? `${first}…` : "";
}

getElement("cancel").addEventListener("click", cancelAllTasks);
