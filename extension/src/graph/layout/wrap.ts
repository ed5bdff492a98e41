/** Breaks a long diagram into columns, as a figure on a wide page is. */
import { boxesIn, type Diagram } from "../diagram";
import { type Block, joined, moved, path, type Picture, type Wire, Wiring } from "./block";
import { column } from "./column";
import { carriedTensors, splitFrames } from "./cuts";

const GUTTER = 18;
const LANE = 5;
/** The scales at which a column could fill the height. The first of equally good ones wins. */
const SCALES = [1, 0.92, 0.85, 0.78, 0.7];
/**
 * In pixels of width, the cost of splitting a frame, of carrying another tensor over, of parting an
 * input or an output from its layer, and of each pixel by which a column is too tall.
 */
const COST = { frame: 200, tensor: 500, end: 1000, overflow: 5 };

export interface Size {
  width: number;
  height: number;
}

/** The room that a box takes in one long column, with the frames that begin or end with it. */
interface Extent {
  top: number;
  bottom: number;
  left: number;
  right: number;
}

interface Breaks extends Size {
  /** The last box of each column. */
  ends: number[];
  untidiness: number;
}

export function wrapped(diagram: Diagram, space: Size): Picture {
  const wiring = new Wiring(diagram.boxes);
  const whole = column(diagram.items, wiring);
  if (!whole || whole.height <= space.height) return whole ?? joined([]);
  const [extents, frames] = [extentsOf(whole), splitFrames(diagram)];
  const typeAt = (at: number) => diagram.boxes[at]?.parts[0].call.node.type;
  const strands = (at: number) =>
    typeAt(at) === "input" || typeAt(at) === "parameter" || typeAt(at + 1) === "output";
  const costs = carriedTensors(diagram).map(
    (count, at) =>
      COST.frame * (frames[at] ?? 0) +
      COST.tensor * Math.max(count - 1, 0) +
      (strands(at) ? COST.end : 0),
  );
  const scaleOf = ({ width, height }: Size) =>
    Math.min(space.width / width, space.height / height, 1);
  const merit = (breaks: Breaks) => scaleOf(breaks) - breaks.untidiness / 4000;
  const options = SCALES.map((scale) => bestBreaks(extents, costs, space.height / scale - GUTTER));
  const best = options.reduce((a, b) => (merit(b) > merit(a) ? b : a));
  // What cannot be read whole is panned sideways, at a size that can be read.
  const { ends } = scaleOf(best) < 0.5 ? (options[1] as Breaks) : best;
  const columns = ends.flatMap(
    (end, at) => column(diagram.items, wiring, (ends[at - 1] ?? -1) + 1, end) ?? [],
  );
  return sideBySide(columns);
}

function extentsOf(whole: Block): Extent[] {
  const extents = Array.from({ length: whole.last + 1 }, () => ({
    top: Infinity,
    bottom: 0,
    left: 0,
    right: 0,
  }));
  for (const { item, x, y, width, height } of whole.placed) {
    const inside = boxesIn(item).map(({ index }) => extents[index] as Extent);
    const [first, last] = [inside[0] as Extent, inside.at(-1) as Extent];
    [first.top, last.bottom] = [Math.min(first.top, y), Math.max(last.bottom, y + height)];
    for (const each of inside)
      [each.left, each.right] = [Math.max(each.left, -x), Math.max(each.right, x + width)];
  }
  return extents;
}

/** The narrowest and tidiest way to break the boxes into columns of at most about this height. */
function bestBreaks(extents: Extent[], costs: number[], limit: number): Breaks {
  type Step = Size & { cost: number; start: number };
  const steps: Step[] = [];
  extents.forEach((_, end) => {
    let [top, bottom, left, right] = [Infinity, 0, 0, 0];
    let best: Step = { cost: Infinity, start: 0, width: 0, height: 0 };
    for (let start = end; start >= 0; start--) {
      const each = extents[start] as Extent;
      [top, bottom] = [Math.min(top, each.top), Math.max(bottom, each.bottom)];
      [left, right] = [Math.max(left, each.left), Math.max(right, each.right)];
      const [width, height] = [left + right + GUTTER, bottom - top + 2 * GUTTER];
      const own = width + COST.overflow * Math.max(height - limit, 0);
      if (own > best.cost) break;
      // Of equally wide ways, the one with the most even columns wins.
      const cost =
        own + (height / limit) ** 2 + (steps[start - 1]?.cost ?? 0) + (costs[start - 1] ?? 0);
      if (cost < best.cost) best = { cost, start, width, height };
      if (height > 2 * limit && best.cost < Infinity) break;
    }
    steps.push(best);
  });
  const found: Breaks = { ends: [], width: 0, height: 0, untidiness: 0 };
  for (let end = extents.length - 1; end >= 0; end = (steps[end] as Step).start - 1) {
    const { width, height } = steps[end] as Step;
    found.ends.unshift(end);
    found.width += width;
    found.height = Math.max(found.height, height);
    found.untidiness += costs[end] ?? 0;
  }
  return found;
}

/** A wire leaves a column at its bottom, rises in the gutter, and enters a later one from above. */
function sideBySide(columns: Block[]): Picture {
  const [xs, wires] = [[] as number[], [] as Wire[]];
  let edge = 0;
  for (const { left, right, exits } of columns) {
    xs.push(edge + left);
    edge += left + right + GUTTER + LANE * Math.max(exits.size - 1, 0);
  }
  let overhead = 0;
  columns.forEach(({ exits, right, height }, from) => {
    const x = xs[from] ?? 0;
    [...exits].forEach(([source, exit], lane) => {
      const [below, gutter] = [height + LANE * (lane + 1), x + right + GUTTER / 2 + LANE * lane];
      const targets = columns.flatMap((other, to) =>
        to > from && other.entries.has(source) ? to : [],
      );
      const level = targets.some((to) => to > from + 1) ? 2 + (overhead++ % 8) : lane;
      const above = -14 - LANE * level;
      for (const to of targets) {
        const { entries, box } = columns[to] as Block;
        const [start, end] = [x + exit, (xs[to] ?? 0) + (entries.get(source) ?? 0)];
        const points = path(
          start,
          height,
          start,
          below,
          gutter,
          below,
          gutter,
          above,
          end,
          above,
          end,
          0,
        );
        wires.push({ source, points, target: box });
      }
    });
  });
  return joined(
    columns.map((block, at) => moved(block, xs[at] ?? 0, 0)),
    wires,
  );
}
