/** Draws the plotly figures that the kernel sends. Their colours follow the theme through CSS. */
import type { RenderProps } from "@anywidget/types";
import type { Data, Layout, LayoutAxis, PlotDatum, PlotlyHTMLElement, Shape } from "plotly.js";
import Plotly from "plotly.js-cartesian-dist-min";

import { element } from "../dom";
import { listen } from "../listen";
import type { ChartClick, ChartTraits, RowAxis } from "../protocol";

interface Figure {
  data: Data[];
  layout: Partial<Layout> & { meta?: RowAxis };
}

/** The width that one tick label needs, in pixels. */
const TICK_WIDTH = 34;
const TRANSPARENT = "rgba(0,0,0,0)";

function highlight({ layout: { meta } }: Figure, path: string | null): Partial<Shape>[] {
  const at = path === null ? -1 : (meta?.paths.indexOf(path) ?? -1);
  if (at < 0) return [];
  const [from, to, type] = [at - 0.5, at + 0.5, "rect" as const];
  if (meta?.axis === "y") {
    return [
      { type, x0: 0, x1: 1, xref: "paper", y0: from, y1: to, line: { width: 1, color: "#fff" } },
    ];
  }
  const style = { fillcolor: "rgba(128,128,128,0.2)", line: { width: 0 } };
  return [{ type, x0: from, x1: to, y0: 0, y1: 1, yref: "paper", layer: "below", ...style }];
}

function pathAt({ layout }: Figure, point: PlotDatum | undefined): string | undefined {
  if (!layout.meta || !point) return undefined;
  const { axis, paths } = layout.meta;
  return paths[layout[`${axis}axis`]?.categoryarray?.indexOf(point[axis]) ?? -1];
}

/** Drops tick labels evenly until the rest fit the width. */
function thinTicks(axis: Partial<LayoutAxis> = {}, width: number): Partial<LayoutAxis> {
  const { tickvals, ticktext } = axis;
  if (!tickvals || !ticktext) return axis;
  const every = Math.ceil((tickvals.length * TICK_WIDTH) / width);
  const kept = (_: unknown, index: number) => index % every === 0;
  return { ...axis, tickvals: tickvals.filter(kept), ticktext: ticktext.filter(kept) };
}

function render({ model, el, signal }: RenderProps<ChartTraits>): void {
  const note = element("div", "wb-note");
  const plots: HTMLElement[] = [];
  const shown: Figure[] = [];
  const root = element("div", "wb-chart", note);
  el.append(root);

  function keepPlots(count: number): void {
    for (const plot of plots.splice(count)) {
      Plotly.purge(plot);
      plot.remove();
    }
  }

  async function drawOne(json: string, index: number): Promise<void> {
    const figure = (shown[index] = JSON.parse(json) as Figure);
    const isNew = !plots[index];
    const plot = (plots[index] ??= root.appendChild(element("div")));
    const layout = {
      ...figure.layout,
      xaxis: thinTicks(figure.layout.xaxis, plot.clientWidth),
      width: plot.clientWidth,
      paper_bgcolor: TRANSPARENT,
      plot_bgcolor: TRANSPARENT,
      shapes: [...(figure.layout.shapes ?? []), ...highlight(figure, model.get("marked"))],
    };
    const drawn: PlotlyHTMLElement = await Plotly.react(plot, figure.data, layout, {
      displayModeBar: false,
      showTips: false,
    });
    if (isNew) {
      drawn.on("plotly_click", ({ points }) => {
        const path = pathAt(shown[index] ?? figure, points[0]);
        if (path !== undefined) model.send({ path } satisfies ChartClick);
      });
    }
  }

  let frame = 0;
  function draw(): void {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => {
      const figures = model.get("figures");
      note.textContent = model.get("note");
      keepPlots(figures.length);
      // ipywidgets has no way to give a slider's handle a name for screen readers.
      const handle = root.closest(".wb-screen")?.querySelector(".wb-steps .noUi-handle");
      handle?.setAttribute("aria-label", "Step");
      if (root.clientWidth > 0) void Promise.all(figures.map(drawOne));
    });
  }

  let width = 0;
  const observer = new ResizeObserver(() => {
    if (root.clientWidth !== width) draw();
    width = root.clientWidth;
  });
  observer.observe(root);
  for (const trait of ["figures", "note", "marked"] satisfies (keyof ChartTraits)[])
    listen(model, `change:${trait}`, draw, signal);
  signal.addEventListener("abort", () => {
    cancelAnimationFrame(frame);
    observer.disconnect();
    keepPlots(0);
  });
}

// sharedBundle.ts calls this `render` for each view.
export default { initialize: () => ({ render }) };
