/** Draws the plotly figures that the kernel sends. Their colours follow the theme through CSS. */
import type { RenderProps } from "@anywidget/types";

import { element } from "../dom";
import { listen } from "../listen";
import type { ChartClick, ChartTraits } from "../protocol";
import { Frame } from "./frame";

function render({ model, el, signal }: RenderProps<ChartTraits>): void {
  const note = element("div", "wb-note");
  // The last two classes keep MathJax away from dollar signs.
  const root = el.appendChild(element("div", "wb-chart tex2jax_ignore mathjax_ignore", note));
  const frames: Frame[] = [];

  function keepFrames(count: number): void {
    for (const frame of frames.splice(count)) frame.remove();
  }

  function draw(): void {
    const figures = model.get("figures");
    note.textContent = model.get("note");
    keepFrames(figures.length);
    figures.forEach((json, index) => {
      const frame = (frames[index] ??= new Frame((path) =>
        model.send({ path } satisfies ChartClick),
      ));
      if (!frame.node.parentNode) root.append(frame.node);
      frame.show(json, { marked: model.get("marked"), cursor: model.get("cursor") });
    });
    // ipywidgets has no way to give a slider's handle a name for screen readers.
    requestAnimationFrame(() => {
      const handle = root.closest(".wb-screen")?.querySelector(".wb-steps .noUi-handle");
      handle?.setAttribute("aria-label", "Step");
    });
  }

  for (const trait of ["figures", "note", "marked", "cursor"] satisfies (keyof ChartTraits)[])
    listen(model, `change:${trait}`, draw, signal);
  signal.addEventListener("abort", () => keepFrames(0));
  draw();
}

// sharedBundle.ts calls this `render` for each view.
export default { initialize: () => ({ render }) };
