/** Dragging rows. AG Grid only shows the drag, and the kernel makes the move. */
import type { GridOptions, RowDragEvent } from "ag-grid-community";

import type { Place } from "../protocol";
import type { Line, Tree } from "./tree";

type Side = "above" | "inside" | "below";

/** Where a dragged row would land. `fraction` is how far down the line the pointer is. */
export function dropSide(over: Line | undefined, fraction: number): Side | null {
  if (!over || over.place) return null;
  if (over.row.container && fraction > 0.25 && fraction < 0.75) return "inside";
  return fraction < 0.5 && over.row.depth > 0 ? "above" : "below";
}

/** A row that is dropped on no row goes to the end of the table. */
export function dropPlace(tree: Tree, over: Line | undefined, fraction: number): Place {
  const side = dropSide(over, fraction);
  if (!over || !side) return tree.placeBelow(undefined);
  if (side === "below") return tree.placeBelow(over.row.key);
  return { where: side === "above" ? "before" : "into", anchor: over.row.key };
}

function pointer({ overNode, y }: RowDragEvent<Line>): [over: Line | undefined, fraction: number] {
  return [overNode?.data, (y - (overNode?.rowTop ?? 0)) / (overNode?.rowHeight ?? 1)];
}

/** AG Grid listens for Escape on the document, and a screen keeps its keys from getting there. */
function cancelOnEscape(event: KeyboardEvent): void {
  if (event.key !== "Escape" || event.target === document) return;
  if (!document.querySelector(".ag-dnd-ghost")) return;
  event.stopImmediatePropagation();
  document.dispatchEvent(new KeyboardEvent("keydown", { key: "Escape" }));
}

export function dragOptions(
  tree: Tree,
  drop: (key: string, place: Place) => void,
  signal: AbortSignal,
): GridOptions<Line> {
  window.addEventListener("keydown", cancelOnEscape, { capture: true, signal });
  const hide = ({ api }: RowDragEvent<Line>) => api.setRowDropPositionIndicator(null);
  return {
    rowDragText: ({ rowNode }) => (rowNode?.data as Line | undefined)?.row.path ?? "",
    onRowDragMove: (event) =>
      event.api.setRowDropPositionIndicator({
        row: event.overNode,
        dropIndicatorPosition: dropSide(...pointer(event)) ?? "none",
      }),
    onRowDragLeave: hide,
    onRowDragCancel: hide,
    onRowDragEnd: (event) => {
      hide(event);
      const key = event.node.id;
      if (key && key !== event.overNode?.id) drop(key, dropPlace(tree, ...pointer(event)));
    },
  };
}
