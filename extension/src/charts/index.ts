/** Draws the plotly figures that the kernel sends. Their colours follow the theme through CSS. */
import type { RenderProps } from "@anywidget/types";
import type { Data, Layout, LayoutAxis, PlotlyHTMLElement, Shape } from "plotly.js";
import Plotly from "plotly.js-cartesian-dist-min";

import { element } from "../dom";
import { listen } from "../listen";

interface Traits {
  figures: string[];
  note: string;
  marked: string | null;
}

/** In a chart over all rows, each point's `customdata` is the path of its row. */
interface Figure {
  data: (Data & { x?: string[]; customdata?: string[] })[];
  layout: Partial<Layout>;
}

const LABEL_ROOM = 34;
const CLEAR = "rgba(0,0,0,0)";

function highlight(figure: Figure, path: string | null): Partial<Shape>[] {
  const labels = figure.layout.xaxis?.categoryarray ?? [];
  for (const { x, customdata } of figure.data) {
    const point = path === null ? -1 : (customdata?.indexOf(path) ?? -1);
    if (point >= 0) {
      const at = labels.indexOf(x?.[point]);
      const band = { x0: at - 0.5, x1: at + 0.5, y0: 0, y1: 1, fillcolor: "rgba(128,128,128,0.2)" };
      return [{ ...band, type: "rect", yref: "paper", layer: "below", line: { width: 0 } }];
    }
  }
  return [];
}

/** The axis with no more of its labels than fit. */
function thinned(axis: Partial<LayoutAxis> = {}, width: number): Partial<LayoutAxis> {
  const { tickvals, ticktext } = axis;
  if (!tickvals || !ticktext) return axis;
  const every = Math.ceil((tickvals.length * LABEL_ROOM) / width);
  const kept = (_: unknown, index: number) => index % every === 0;
  return { ...axis, tickvals: tickvals.filter(kept), ticktext: ticktext.filter(kept) };
}

function render({ model, el, signal }: RenderProps<Traits>): void {
  const note = element("div", "wb-note");
  const plots: HTMLElement[] = [];
  const root = element("div", "wb-chart", note);
  el.append(root);

  function trim(count: number): void {
    for (const plot of plots.splice(count)) {
      Plotly.purge(plot);
      plot.remove();
    }
  }

  async function drawOne(json: string, index: number): Promise<void> {
    const figure = JSON.parse(json) as Figure;
    const isNew = !plots[index];
    const plot = (plots[index] ??= root.appendChild(element("div")));
    const layout = {
      ...figure.layout,
      xaxis: thinned(figure.layout.xaxis, root.clientWidth),
      width: root.clientWidth,
      paper_bgcolor: CLEAR,
      plot_bgcolor: CLEAR,
      shapes: highlight(figure, model.get("marked")),
    };
    const drawn: PlotlyHTMLElement = await Plotly.react(plot, figure.data, layout, {
      displayModeBar: false,
      showTips: false,
    });
    if (isNew) {
      drawn.on("plotly_click", ({ points }) => {
        const path = points.map((point) => point.customdata).find((p) => typeof p === "string");
        if (path !== undefined) model.send({ path });
      });
    }
  }

  let frame = 0;
  function draw(): void {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => {
      const figures = model.get("figures");
      note.textContent = model.get("note");
      trim(figures.length);
      if (root.clientWidth > 0) void Promise.all(figures.map(drawOne));
    });
  }

  let width = 0;
  const observer = new ResizeObserver(() => {
    if (root.clientWidth !== width) draw();
    width = root.clientWidth;
  });
  observer.observe(root);
  for (const trait of ["figures", "note", "marked"]) listen(model, `change:${trait}`, draw, signal);
  signal.addEventListener("abort", () => {
    cancelAnimationFrame(frame);
    observer.disconnect();
    trim(0);
  });
}

export default { render };
