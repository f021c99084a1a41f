// Shows a problem beside the field that its pointer names. Fields declare theirs in data-pointer.

import { Problem } from "./api.js";
import { getElement, createElement } from "./dom.js";

export function clearProblems(scope) {
  scope.querySelectorAll(".problem").forEach((message) => message.remove());
  scope.querySelectorAll("[aria-invalid]").forEach((field) => field.removeAttribute("aria-invalid"));
}

/** Runs `task`, and shows its problem within `scope`. A cancellation is not a problem. */
export async function reportProblems(scope, task) {
  clearProblems(scope);
  try {
    await task();
  } catch (error) {
    if (error instanceof Problem) showProblem(error, scope);
    else if (error.name !== "AbortError") throw error;
  }
}

function showProblem(problem, scope) {
  const isAboutKey = problem.code === "unauthorized";
  clearProblems(isAboutKey ? getElement("access") : scope);
  for (const { pointer, detail } of problem.errors) {
    const container = isAboutKey ? getElement("access") : (findField(pointer, scope) ?? scope);
    const text = isAboutKey && detail.includes("Bearer") ? "Enter one of this service's keys." : detail;
    const message = createElement("p", { className: "problem", role: "alert" }, text);
    if (container instanceof HTMLLabelElement) container.after(message);
    else container.append(message);
    if (container instanceof HTMLDetailsElement) container.open = true;
    if (container.matches("label, details")) container.querySelector("input, select, textarea").ariaInvalid = "true";
    if (isAboutKey) getElement("key").focus();
    // Scroll after a button press, but not while the user types.
    else if (document.activeElement.matches("form button")) message.scrollIntoView({ block: "nearest" });
  }
}

/** Returns the field whose data-pointer is the longest prefix of `pointer`. */
function findField(pointer, scope) {
  const candidates = [...scope.querySelectorAll("[data-pointer]")].flatMap((field) =>
    field.dataset.pointer.split(" ").map((fieldPointer) => ({ field, fieldPointer })),
  );
  const matches = candidates.filter(({ fieldPointer }) => `${pointer}/`.startsWith(`${fieldPointer}/`));
  return matches.sort((a, b) => b.fieldPointer.length - a.fieldPointer.length)[0]?.field;
}
