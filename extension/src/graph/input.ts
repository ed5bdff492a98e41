/** What the mouse and the keys do in the graph. */
import type { Area, Shape } from "./draw";
import type { GraphView } from "./view";
import type { Viewport } from "./viewport";

export const ZOOM_STEP = 1.3;
const PAN_STEP = 80;

export function bindMouse(view: GraphView, { node }: Viewport): void {
  node.addEventListener("click", (event) => {
    const target = event.target as Element;
    const shape = view.shapes.find((each) => each.node.contains(target));
    if (!shape) return;
    // The first click of two on a button has moved things, so the second is not meant for this.
    if (target.closest(".wb-count")) return event.detail < 2 && view.toggleRepeat(shape);
    if (target.closest(".wb-toggle")) return event.detail < 2 && view.toggleFold(shape);
    if (event.detail < 2) view.select(shape, event.ctrlKey || event.metaKey || event.shiftKey);
    else if (shape === view.cursor) view.toggleFold(shape);
  });
}

export function bindKeys(view: GraphView, viewport: Viewport): void {
  const onCursor = (act: (shape: Shape) => void) => () => view.cursor && act(view.cursor);
  const select = (shape?: Shape) => shape && view.select(shape);
  const step = (by: number) => () =>
    select(view.cursor ? view.shapes[view.shapes.indexOf(view.cursor) + by] : view.shapes[0]);
  const sideways = (sign: number) => () =>
    select(view.cursor ? beside(view.cursor, view.shapes, sign) : view.shapes[0]);
  const actions: Partial<Record<string, () => unknown>> = {
    ArrowDown: step(1),
    ArrowUp: step(-1),
    ArrowLeft: sideways(-1),
    ArrowRight: sideways(1),
    Home: () => select(view.shapes[0]),
    End: () => select(view.shapes.at(-1)),
    "Shift+ArrowDown": () => viewport.panBy(0, -PAN_STEP),
    "Shift+ArrowUp": () => viewport.panBy(0, PAN_STEP),
    "Shift+ArrowLeft": () => viewport.panBy(PAN_STEP, 0),
    "Shift+ArrowRight": () => viewport.panBy(-PAN_STEP, 0),
    " ": onCursor((shape) => view.toggleFold(shape)),
    Enter: onCursor((shape) => view.toggleFold(shape)),
    x: onCursor((shape) => view.toggleRepeat(shape)),
    "+": () => viewport.zoomBy(ZOOM_STEP),
    "=": () => viewport.zoomBy(ZOOM_STEP),
    "-": () => viewport.zoomBy(1 / ZOOM_STEP),
    0: () => view.fit(),
  };
  viewport.node.addEventListener("keydown", (event) => {
    const name = event.shiftKey && event.key.length > 1 ? `Shift+${event.key}` : event.key;
    const action = event.ctrlKey || event.metaKey || event.altKey ? undefined : actions[name];
    if (!action) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  });
}

/** The nearest box that lies wholly on the left (-1) or on the right (1) of a shape. */
function beside({ area }: Shape, shapes: Shape[], sign: number): Shape | undefined {
  const gap = (other: Area) =>
    sign > 0 ? other.x - area.x - area.width : area.x - other.x - other.width;
  const distance = ({ area: other }: Shape) => gap(other) + 2 * Math.abs(other.y - area.y);
  const found = shapes.filter((shape) => !shape.isOpen && gap(shape.area) > -1);
  return found.sort((a, b) => distance(a) - distance(b))[0];
}
