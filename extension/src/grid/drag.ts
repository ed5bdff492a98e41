/** Dragging rows. AG Grid only shows the drag; the kernel makes the move. */
import type { GridOptions, RowDragEvent } from "ag-grid-community";

import type { Place } from "./protocol";
import { type Line, type Tree } from "./tree";

type Side = "above" | "inside" | "below";

function side({ overNode, y }: RowDragEvent<Line>): Side | null {
  const row = overNode?.data?.row;
  if (!row || overNode.data?.place) return null;
  const fraction = (y - (overNode.rowTop ?? 0)) / (overNode.rowHeight ?? 1);
  if (row.container && fraction > 0.25 && fraction < 0.75) return "inside";
  return fraction < 0.5 && row.depth > 0 ? "above" : "below";
}

export function dragOptions(
  tree: Tree,
  drop: (key: string, place: Place) => void,
): GridOptions<Line> {
  const hide = ({ api }: RowDragEvent<Line>) => api.setRowDropPositionIndicator(null);
  return {
    rowDragText: ({ rowNode }) => (rowNode?.data as Line | undefined)?.row.path ?? "",
    onRowDragMove: (event) =>
      event.api.setRowDropPositionIndicator({
        row: event.overNode,
        dropIndicatorPosition: side(event) ?? "none",
      }),
    onRowDragLeave: hide,
    onRowDragCancel: hide,
    onRowDragEnd: (event) => {
      hide(event);
      const [key, anchor] = [event.node.id, event.overNode?.id];
      if (key === undefined || key === anchor) return;
      const at = side(event);
      if (at === null || anchor === undefined) drop(key, tree.placeBelow(undefined));
      else if (at === "below") drop(key, tree.placeBelow(anchor));
      else drop(key, { where: at === "above" ? "before" : "into", anchor });
    },
  };
}
