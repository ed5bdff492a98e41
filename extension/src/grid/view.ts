/** The tree drawn by AG Grid, with its selection and focus. */
import {
  CellStyleModule,
  ClientSideRowModelApiModule,
  ClientSideRowModelModule,
  ColumnApiModule,
  createGrid,
  type GridApi,
  RenderApiModule,
  RowApiModule,
  RowDragModule,
  RowSelectionModule,
  RowStyleModule,
  ScrollApiModule,
} from "ag-grid-community";

import { element } from "../dom";
import { COLUMNS, ROW_HEIGHT, rowHeight } from "./columns";
import { dragOptions } from "./drag";
import type { Place } from "./protocol";
import { THEME } from "./theme";
import { type Line, NEW_ROW, Tree } from "./tree";
import { fittedWidths } from "./widths";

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
const SCROLLBAR = 16;
const ROWS_IN_VIEW = { least: 9, most: 16 };

export interface ViewEvents {
  selected(keys: string[]): void;
  opened(key: string, column: string): void;
  dropped(keys: string[], place: Place): void;
  scrolled(): void;
}

export class GridView {
  readonly tree = new Tree();
  readonly root: HTMLElement;
  /** The first is the active row, which the inspector shows. */
  selected: string[] = [];
  private readonly body = element("div", "wb-grid-body");
  private readonly api: GridApi<Line>;
  private readonly chosenWidths = new Map<string, number>();
  private column = "module";
  /** Where a selection that is extended with Shift began. */
  private anchor: string | undefined;
  /** The key press or click that is moving the focus. */
  private cause: KeyboardEvent | MouseEvent | null = null;

  constructor(
    host: HTMLElement,
    private readonly events: ViewEvents,
    signal: AbortSignal,
  ) {
    this.root = host.appendChild(element("div", "wb-grid", this.body));
    const drop = (key: string, place: Place) =>
      events.dropped(this.selected.includes(key) ? this.selected : [key], place);
    this.api = createGrid<Line>(
      this.body,
      {
        theme: THEME,
        columnDefs: COLUMNS,
        getRowId: ({ data }) => data.row.key,
        getRowHeight: ({ data }) => rowHeight(data),
        rowClassRules: { "wb-problem": ({ data }) => !!data?.row.problem },
        rowSelection: { mode: "multiRow", checkboxes: false, headerCheckbox: false },
        animateRows: false,
        suppressHeaderFocus: true,
        suppressScrollOnNewData: true,
        suppressColumnVirtualisation: true,
        overlayLoadingTemplate: "<span>Waiting for the kernel…</span>",
        overlayNoRowsTemplate: "<span>No row matches the filter.</span>",
        // Tab leaves the grid, and comes back to where it left.
        tabToNextCell: () => false,
        focusGridInnerElement: () => this.focus(),
        onCellDoubleClicked: ({ node, column, event }) => {
          if (node.id && !onTwisty(event)) events.opened(node.id, column.getColId());
        },
        onCellClicked: ({ node, event }) => {
          if (node.id && onTwisty(event)) this.toggle(node.id);
        },
        onGridSizeChanged: () => this.resize(),
        onColumnResized: ({ source, column, finished }) => {
          if (source !== "uiColumnResized" || !column || !finished) return;
          this.chosenWidths.set(column.getColId(), column.getActualWidth());
          this.resize();
        },
        onBodyScroll: () => events.scrolled(),
        ...dragOptions(this.tree, drop),
      },
      { modules: MODULES },
    );
    this.resize();
    for (const type of ["keydown", "mousedown"] as const) {
      this.body.addEventListener(type, (event) => (this.cause = event), { capture: true, signal });
    }
    // AG Grid's own event for this comes a moment later, too late for the next key.
    this.body.addEventListener("focusin", () => this.focusMoved(), { signal });
    signal.addEventListener("abort", () => this.api.destroy());
  }

  get active(): string | undefined {
    return this.selected[0];
  }

  get hasFocus(): boolean {
    return this.body.contains(document.activeElement);
  }

  get focusedCell(): { key: string; column: string } | null {
    const cell = this.hasFocus ? document.activeElement?.closest("[col-id]") : null;
    const key = cell?.closest("[row-id]")?.getAttribute("row-id");
    const column = cell?.getAttribute("col-id");
    return key && column ? { key, column } : null;
  }

  draw(): void {
    const [hadFocus, position] = [this.hasFocus, this.tree.indexOf(this.active)];
    this.cause = null;
    this.tree.refresh();
    this.api.setGridOption("rowData", this.tree.lines);
    this.api.resetRowHeights();
    this.api.flushAllAnimationFrames();
    this.resize();
    this.markSelection();
    if (hadFocus) this.focus(position);
  }

  toggle(key: string): void {
    this.tree.toggle(key);
    this.draw();
  }

  /** Take over a selection that was made elsewhere, such as in a chart. */
  showSelection(keys: string[]): void {
    if (keys.join() === this.selected.join()) return;
    this.selected = keys;
    this.anchor = keys[0];
    for (const key of keys) this.tree.reveal(key);
    this.draw();
    if (this.active) this.showCell(this.active, this.column);
  }

  selectAll(): void {
    const others = this.tree.lines.map(({ row }) => row.key);
    this.select([...this.selected.slice(0, 1), ...others]);
  }

  /** Focus the active row or, if that is gone, the row at `fallback`. */
  focus(fallback = 0): boolean {
    const found = this.tree.indexOf(this.active);
    const index = found >= 0 ? found : Math.min(Math.max(fallback, 0), this.tree.lines.length - 1);
    if (index < 0) return false;
    this.cause = null;
    this.api.ensureIndexVisible(index);
    this.api.setFocusedCell(index, this.column);
    const key = this.tree.lines[index]?.row.key;
    if (!this.selected.length && key && key !== NEW_ROW) this.select([key]);
    return true;
  }

  showCell(key: string, column: string): void {
    this.column = column;
    const index = this.tree.indexOf(key);
    if (index >= 0) this.api.ensureIndexVisible(index);
  }

  cellBox(key: string, column: string): DOMRect | undefined {
    const selector = `[row-id="${CSS.escape(key)}"] [col-id="${column}"]`;
    return this.body.querySelector(selector)?.getBoundingClientRect();
  }

  private focusMoved(): void {
    const [cell, cause] = [this.focusedCell, this.cause];
    if (!cell || !cause) return;
    const { key } = cell;
    this.column = cell.column;
    if (key === NEW_ROW) return;
    const byMouse = cause instanceof MouseEvent;
    const onHandle = byMouse && (cause.target as Element).closest(".ag-drag-handle");
    if (cause.shiftKey && this.tree.indexOf(this.anchor) >= 0) {
      const ends = [this.tree.indexOf(this.anchor), this.tree.indexOf(key)];
      const range = this.tree.lines.slice(Math.min(...ends), Math.max(...ends) + 1);
      return this.select([key, ...range.map(({ row }) => row.key)]);
    }
    this.anchor = key;
    const adds = byMouse && (cause.ctrlKey || cause.metaKey);
    this.select(
      adds || (onHandle && this.selected.includes(key)) ? [key, ...this.selected] : [key],
    );
  }

  private select(keys: string[]): void {
    const unique = [...new Set(keys)].filter((key) => key !== NEW_ROW);
    if (unique.join() === this.selected.join()) return;
    this.selected = unique;
    this.markSelection();
    this.events.selected(unique);
  }

  private markSelection(): void {
    this.api.deselectAll();
    const nodes = this.selected.flatMap((key) => this.api.getRowNode(key) ?? []);
    this.api.setNodesSelected({ nodes, newValue: true });
  }

  private resize(): void {
    const rows = Math.min(
      Math.max(this.tree.rows.length + 2, ROWS_IN_VIEW.least),
      ROWS_IN_VIEW.most,
    );
    this.body.style.height = `${(rows + 1) * ROW_HEIGHT + 2}px`;
    const room = this.body.clientWidth - (this.tree.lines.length > rows ? SCROLLBAR : 0);
    const font = `12px ${getComputedStyle(this.body).fontFamily}`;
    this.api.setColumnWidths(fittedWidths(this.tree.rows, room, font, this.chosenWidths));
  }
}

function onTwisty(event: Event | null | undefined): boolean {
  return event?.target instanceof Element && event.target.matches(".wb-open, .wb-closed");
}
