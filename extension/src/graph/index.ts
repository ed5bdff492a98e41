/** The graph widget's entry point: it wires the view to the kernel, and to the screen's grid. */
import type { AnyModel, RenderProps } from "@anywidget/types";

import { type Command, COMMAND_EVENT, GRID_STATE_EVENT, type GridState } from "../commands";
import { element } from "../dom";
import { listen } from "../listen";
import type { GraphNode, GraphTraits } from "../protocol";
import { Bar } from "./bar";
import { bindKeys, bindMouse } from "./input";
import { stateOf } from "./state";
import { GraphView } from "./view";
import { Viewport } from "./viewport";

const HELP = "The model's dataflow. Arrow keys select, Space folds, and X opens a repeat.";

function render({ model, el, signal }: RenderProps<GraphTraits>): void {
  // The last two classes keep MathJax away from dollar signs.
  const root = el.appendChild(element("div", "wb-graph tex2jax_ignore mathjax_ignore"));
  // The layout depends on the space, and the grid is found through the page.
  let resized: (() => void) | undefined;
  const observer = new ResizeObserver(() => {
    if (!root.clientWidth) return;
    if (resized) resized();
    else resized = start(root, model, signal);
  });
  observer.observe(root);
  signal.addEventListener("abort", () => observer.disconnect());
}

/** Returns what is to be called when the size changes. */
function start(root: HTMLElement, model: AnyModel<GraphTraits>, signal: AbortSignal): () => void {
  const screen = root.closest(".wb-layout") ?? root;
  const toGrid = (detail: Command) =>
    screen.querySelector(".wb-grid")?.dispatchEvent(new CustomEvent(COMMAND_EVENT, { detail }));
  const [viewport, state] = [new Viewport(), stateOf(screen)];
  const [legend, note] = [element("div", "wb-graph-legend"), element("div", "wb-graph-note")];
  const status = Object.assign(element("div", "wb-graph-status"), { ariaLive: "polite" });
  const view = new GraphView(state, { viewport, legend, status, toGrid });
  const bar = new Bar(view, viewport, legend);
  root.append(bar.node, note, element("div", "wb-graph-area", viewport.node), status);
  viewport.node.ariaLabel = HELP;
  bindMouse(view, viewport);
  bindKeys(view, viewport);

  let nodes = "";

  /** The traits change together, so the first of their events does it all. */
  function receive(): void {
    const [isNew, isRecoloured] = [
      nodes !== model.get("nodes"),
      view.colourings !== model.get("colourings"),
    ];
    if (isNew) view.nodes = JSON.parse((nodes = model.get("nodes"))) as GraphNode[];
    view.colourings = model.get("colourings");
    note.textContent = model.get("note");
    bar.update();
    if (isNew) view.reset();
    else if (isRecoloured) view.recolour();
  }

  function followGrid(event: Event): void {
    if (!state.follow((event as CustomEvent<GridState>).detail)) return view.mark();
    view.redraw();
    view.showRevealed();
  }

  screen.addEventListener(GRID_STATE_EVENT, followGrid, { signal });
  toGrid({ report: true });
  for (const trait of ["nodes", "colourings", "note"] satisfies (keyof GraphTraits)[])
    listen(model, `change:${trait}`, receive, signal);
  receive();
  view.showRevealed();
  if (screen.querySelector(".wb-tab-bar :focus")) root.scrollIntoView({ block: "nearest" });
  let drawnFor = viewport.space;
  return () => {
    // A status line that grows by a line should not fold anything.
    const { width, height } = viewport.space;
    const isOther = Math.hypot(width - drawnFor.width, height - drawnFor.height) > 60;
    if (!isOther) return view.refit();
    [drawnFor, viewport.isMoved] = [viewport.space, false];
    view.reset();
  };
}

// sharedBundle.ts calls this `render` for each view.
export default { initialize: () => ({ render }) };
