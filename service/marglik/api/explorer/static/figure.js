// A plot on the page. As an image, an SVG can neither run a script nor load anything.

import { postOperation } from "./api.js";
import { createElement } from "./dom.js";

export async function drawPlot(figure, kind, request, description, signal) {
  // Drawn at the width of its container, so that its text is the same size on a phone.
  const width = Math.round(Math.min(Math.max(figure.clientWidth * 0.95, 280), 2000));
  const objectUrl = URL.createObjectURL(await postOperation(`plots/${kind}`, { ...request, width }, signal));
  const image = createElement("img", { src: objectUrl, alt: description });
  await image.decode(); // avoids flicker
  if (signal.aborted) return URL.revokeObjectURL(objectUrl);
  clearPlot(figure);
  figure.append(image, createElement("a", { href: objectUrl, download: `${kind}.svg` }, "Save as SVG"));
}

export function clearPlot(figure) {
  URL.revokeObjectURL(figure.querySelector("img")?.src);
  figure.replaceChildren();
}
