/** Fits one of the kernel's figures to its place on the page. Nothing here touches the DOM. */
import type { Data, Layout, LayoutAxis, PlotDatum, Shape } from "plotly.js";

import type { ChartMeta, Tiles } from "../protocol";

export interface Figure {
  data: Data[];
  layout: Partial<Layout> & { meta?: ChartMeta };
}

/** The selected row's path, and the slider's step. */
export interface Marks {
  marked: string | null;
  cursor: number | null;
}

/** The size that a figure may take, in pixels. Only an enlarged one is given a height. */
export interface Room {
  width: number;
  height?: number;
}

type Axis = Partial<LayoutAxis>;

/** In pixels: what the y axis takes, and what a slanted label and a character need. */
const [AXIS_WIDTH, SLANTED_WIDTH, CHARACTER_WIDTH] = [70, 26, 6.5];
const TRANSPARENT = "rgba(0,0,0,0)";
const ENLARGED = { font: { size: 13 }, margin: { l: 64, r: 24, t: 40, b: 52 } };
/** The least gap between enlarged subplots, which all have axes. */
const ENLARGED_GAP = 72;

/** The row of a clicked point or, in a chart that is not over rows, the point's own id. */
export function pathAt({ layout }: Figure, point: PlotDatum | undefined): string | undefined {
  const { axis, paths } = layout.meta ?? {};
  if (!axis || !point) return (point as { id?: string } | undefined)?.id;
  return paths?.[layout[`${axis}axis`]?.categoryarray?.indexOf(point[axis]) ?? -1];
}

/** Plotly remembers a hidden trace by its `uid`, and else by its place, which can change. */
export function withIds(data: Data[]): Data[] {
  const seen: string[] = [];
  return data.map((trace) => {
    const name = trace.name ?? "";
    const earlier = seen.filter((other) => other === name).length;
    seen.push(name);
    // It becomes part of a CSS class.
    const letters = [...name].map((letter) => letter.codePointAt(0)).join("-");
    return { ...trace, uid: `t${earlier}-${letters}` };
  });
}

export function fittedLayout({ data, layout }: Figure, room: Room, marks: Marks): Partial<Layout> {
  const isEnlarged = room.height !== undefined;
  const revision = `of ${layout.uirevision ?? ""}`;
  const fitted = {
    ...layout,
    ...(isEnlarged && { ...ENLARGED, title: undefined }),
    ...room,
    uirevision: revision,
    paper_bgcolor: TRANSPARENT,
    plot_bgcolor: TRANSPARENT,
    shapes: [
      ...(layout.shapes ?? []),
      ...highlight(layout, marks),
      ...cursors({ data, layout }, marks),
    ],
  };
  const axes = Object.entries(layout).filter(([name]) => /^[xy]axis/.test(name));
  for (const [name, given] of axes as [string, Axis][]) {
    const rows = name === "xaxis" && layout.meta?.axis === "x" && layout.meta.paths;
    const axis = { ...(rows ? thinTicks(given, rows, room.width) : given) };
    // A range means something else once the axis has turned logarithmic or shows another metric.
    axis.uirevision = `${revision} ${axis.type} ${axis.title?.text}`;
    if (isEnlarged)
      Object.assign(
        axis,
        { nticks: 0, title: { ...axis.title, font: ENLARGED.font } },
        layout.meta?.tiles && { visible: true },
      );
    Object.assign(fitted, { [name]: axis });
  }
  const tiles = layout.meta?.tiles;
  return tiles ? { ...fitted, ...wrapped(tiles, room, fitted.margin) } : fitted;
}

/** As many columns as fit or, when enlarged, as make the tiles largest. */
function wrapped(tiles: Tiles, room: Room, margin: Layout["margin"] = {}): Partial<Layout> {
  const { l = 0, r = 0, t = 0, b = 0 } = margin;
  const least = room.height ? ENLARGED_GAP : 0;
  const [xgap, ygap] = [Math.max(tiles.gaps[0], least), Math.max(tiles.gaps[1], least)];
  const options = Array.from({ length: tiles.count }, (_, at) => {
    const [columns, rows] = [at + 1, Math.ceil(tiles.count / (at + 1))];
    const width = (room.width - l - r + xgap) / columns - xgap;
    const height = room.height
      ? (room.height - t - b + ygap) / rows - ygap
      : (tiles.height ?? width);
    const side = Math.min(width, height);
    return tiles.height
      ? { columns, rows, width, height }
      : { columns, rows, width: side, height: side };
  });
  const fitting = options.filter(
    ({ width, columns }) => width >= tiles.leastWidth || columns === 1,
  );
  const { columns, rows, width, height } = room.height
    ? options.reduce((best, each) => (shortSide(each) > shortSide(best) ? each : best))
    : fitting.reduce((best, each) => (each.rows < best.rows ? each : best));
  const gaps = { xgap: xgap / (width + xgap), ygap: ygap / (height + ygap) };
  return {
    grid: { pattern: "independent", rows, columns, ...gaps },
    width: l + r + columns * (width + xgap) - xgap,
    height: t + b + rows * (height + ygap) - ygap,
  };
}

function shortSide({ width, height }: Required<Room>): number {
  return Math.min(width, height);
}

function highlight({ meta }: Figure["layout"], { marked }: Marks): Partial<Shape>[] {
  const at = marked === null ? -1 : (meta?.paths?.indexOf(marked) ?? -1);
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

function cursors({ data, layout: { meta } }: Figure, { cursor }: Marks): Partial<Shape>[] {
  if (cursor === null || !meta?.overSteps) return [];
  return Array.from({ length: meta.tiles?.count ?? 1 }, (_, at) => {
    const suffix = at ? at + 1 : "";
    const axes = { xref: `x${suffix}`, yref: `y${suffix} domain` } as Partial<Shape>;
    const line = { color: data[0]?.type === "heatmap" ? "#fff" : "#8c8c8c", width: 1.5 };
    return { type: "line", name: "cursor", x0: cursor, x1: cursor, y0: 0, y1: 1, line, ...axes };
  });
}

/** Where there is no room to name each row, names the outermost ones that fit side by side. */
export function thinTicks(axis: Axis, paths: string[], width: number): Axis {
  const { tickvals = [], ticktext = [], categoryarray = [] } = axis;
  const pitch = (width - AXIS_WIDTH) / paths.length;
  if (tickvals.length === paths.length && pitch >= SLANTED_WIDTH) return axis;
  const ticks = (tickvals as string[]).map((value, at) => {
    const [row, text] = [categoryarray.indexOf(value), ticktext[at] ?? ""];
    const half = ((text.length + 2) * CHARACTER_WIDTH) / 2;
    const depth = paths[row]?.split(".").length ?? 0;
    return {
      value,
      text,
      depth,
      left: (row + 0.5) * pitch - half,
      right: (row + 0.5) * pitch + half,
    };
  });
  const kept: typeof ticks = [];
  for (const tick of ticks.sort((a, b) => a.depth - b.depth)) {
    const isClear = kept.every(({ left, right }) => right <= tick.left || tick.right <= left);
    if (isClear && tick.right < pitch * paths.length + 2 * CHARACTER_WIDTH) kept.push(tick);
  }
  const [values, texts] = [kept.map(({ value }) => value), kept.map(({ text }) => text)];
  return { ...axis, tickvals: values, ticktext: texts, tickangle: 0, ticks: "outside", ticklen: 3 };
}
