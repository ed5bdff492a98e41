/** Creates the AG Grid, with the options that never change. */
import {
  CellStyleModule,
  ClientSideRowModelApiModule,
  ClientSideRowModelModule,
  ColumnApiModule,
  createGrid,
  type GridApi,
  type GridOptions,
  RenderApiModule,
  RowApiModule,
  RowDragModule,
  RowSelectionModule,
  RowStyleModule,
  ScrollApiModule,
} from "ag-grid-community";

import { rowHeight } from "./cells";
import { shownVerdict } from "./marks";
import { isOperation } from "./rows";
import { THEME } from "./theme";
import type { Line } from "./tree";

const MODULES = [
  CellStyleModule,
  ClientSideRowModelApiModule,
  ClientSideRowModelModule,
  ColumnApiModule,
  RenderApiModule,
  RowApiModule,
  RowDragModule,
  RowSelectionModule,
  RowStyleModule,
  ScrollApiModule,
];

export function createAgGrid(body: HTMLElement, handlers: GridOptions<Line>): GridApi<Line> {
  const options: GridOptions<Line> = {
    theme: THEME,
    columnDefs: [],
    getRowId: ({ data }) => data.row.key,
    getRowHeight: ({ data }) => rowHeight(data, body.clientWidth),
    rowClassRules: {
      "wb-problem": ({ data }) => !!data?.row.problem || data?.row.verdict?.tone === "fail",
      "wb-cause": ({ data }) => !!data?.row.measured?.status?.alarm,
      "wb-feeds": ({ data }) => data?.row.link === "feeds",
      "wb-fed": ({ data }) => data?.row.link === "fed",
      "wb-passed": ({ data }) => !!data && shownVerdict(data.row, data.hidden)?.tone === "pass",
      "wb-operation": ({ data }) => isOperation(data?.row),
      "wb-context": ({ data }) => data?.role === "context",
    },
    rowSelection: { mode: "multiRow", checkboxes: false, headerCheckbox: false },
    animateRows: false,
    suppressColumnMoveAnimation: true,
    suppressHeaderFocus: true,
    suppressScrollOnNewData: true,
    suppressColumnVirtualisation: true,
    overlayLoadingTemplate: "<span>Waiting for the kernel…</span>",
    overlayNoRowsTemplate: "<span>No row matches the filter.</span>",
    // Tab leaves the grid, and comes back to where it left.
    tabToNextCell: () => false,
    ...handlers,
  };
  return createGrid(body, options, { modules: MODULES });
}

/** Updates rows in place where it can. Replacing 10,000 rows takes longer than the edit. */
export function showLines(api: GridApi<Line>, before: Line[], lines: Line[], width: number): void {
  const changed = lines.flatMap((line, at) => (line === before[at] ? [] : [{ line, at }]));
  const keepsItsPlace = ({ line, at }: { line: Line; at: number }) =>
    line.row.key === before[at]?.row.key && rowHeight(line, width) === rowHeight(before[at], width);
  if (lines.length && lines.length === before.length && changed.every(keepsItsPlace)) {
    for (const { line } of changed) api.getRowNode(line.row.key)?.updateData(line);
  } else {
    api.setGridOption("rowData", lines);
    api.resetRowHeights();
  }
  api.flushAllAnimationFrames();
}
