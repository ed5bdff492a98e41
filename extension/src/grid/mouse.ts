/** What the mouse does in the grid, apart from dragging. */
import type { GridView } from "./view";

const TWISTY = ".wb-open, .wb-closed";

export interface MouseEvents {
  opened(key: string, column: string): void;
  /** The button beside a row's message was clicked. */
  offerAccepted(key: string): void;
  badgeClicked(): void;
  twistyClicked(key: string): void;
  /** The mark that shows and hides a row's operations was clicked. */
  functionClicked(key: string): void;
}

function hit({ target }: MouseEvent) {
  const on = (selector: string) => (target as Element).closest<HTMLElement>(selector);
  const attribute = (name: string) => on(`[${name}]`)?.getAttribute(name) ?? undefined;
  return { on, key: attribute("row-id"), column: attribute("col-id") };
}

export function bindMouse(view: GridView, events: MouseEvents, signal: AbortSignal): void {
  function onMouseDown(event: MouseEvent): void {
    const { on, key, column } = hit(event);
    if (key) {
      view.column = column ?? view.column;
      if (event.ctrlKey || event.metaKey) view.toggleSelected(key);
      else if (!(view.selected.includes(key) && on(".ag-drag-handle")))
        view.moveTo(key, event.shiftKey);
    }
    // A click beside the cells, or on a cell that is then redrawn, would focus the notebook.
    setTimeout(() => {
      if (view.isTyping || view.hasFocus) return;
      if (key) view.focus();
      else view.body.focus({ preventScroll: true });
    });
  }

  function onClick(event: MouseEvent): void {
    const { on, key, column } = hit(event);
    const inside = on(".wb-badge")?.dataset.reveals;
    if (column && on(".wb-ranks .ag-header-cell-comp-wrapper")) view.rankBy(column);
    else if (!key) return;
    else if (on(TWISTY)) events.twistyClicked(key);
    else if (on(".wb-function")) events.functionClicked(key);
    else if (inside) view.jumpTo(inside);
    else if (on(".wb-badge")) events.badgeClicked();
    // The second click of a double one would land on the next offer.
    else if (on(".wb-offer") && event.detail < 2) events.offerAccepted(key);
  }

  function onDoubleClick(event: MouseEvent): void {
    const { on, key, column } = hit(event);
    if (key && column && !on(`${TWISTY}, .wb-function, .wb-offer, .wb-badge`))
      events.opened(key, column);
  }

  view.body.addEventListener("mousedown", onMouseDown, { capture: true, signal });
  view.body.addEventListener("click", onClick, { signal });
  view.body.addEventListener("dblclick", onDoubleClick, { signal });
}
