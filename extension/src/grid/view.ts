/** The part of the grid that talks to AG Grid. */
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
import type { ColumnSet, Place } from "../protocol";
import { describeTree } from "./aria";
import { COLUMN_IDS, COLUMNS, rowHeight } from "./columns";
import { dragOptions } from "./drag";
import { ROW_HEIGHT } from "./layout";
import { THEME } from "./theme";
import { type Line, Tree } from "./tree";
import { canvasMeasure, fitWidths } from "./widths";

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
const TWISTY = ".wb-open, .wb-closed";
const SCROLLBAR = 16;
const MIN_ROWS = 9;

export interface ViewEvents {
  selected(keys: string[], byUser: boolean): void;
  opened(key: string, column: string): void;
  dropped(keys: string[], place: Place): void;
  /** The button beside a row's message was clicked. */
  offerAccepted(key: string): void;
  badgeClicked(): void;
  scrolled(): void;
}

/** Draws a `Tree` with AG Grid, and keeps the selection, the focus and the column widths. */
export class GridView {
  readonly tree = new Tree();
  readonly root: HTMLElement;
  /** The first is the active row, which the inspector shows. */
  selected: string[] = [];
  private readonly body = element("div", "wb-grid-body");
  private readonly api: GridApi<Line>;
  private readonly draggedWidths = new Map<string, number>();
  /** The rows, width and column set that the widths were last fitted to. */
  private lastFit: unknown[] = [];
  column = "module";
  private columnSet: ColumnSet = "shapes";
  private columns = COLUMN_IDS;
  /** Where a selection that is extended with Shift began. */
  private anchor: string | undefined;

  constructor(
    host: HTMLElement,
    private readonly headers: Record<string, string>,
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
        columnDefs: COLUMNS.map((column) => ({
          ...column,
          headerName: headers[column.colId ?? ""] ?? column.headerName,
        })),
        getRowId: ({ data }) => data.row.key,
        getRowHeight: ({ data }) => rowHeight(data, this.body.clientWidth),
        rowClassRules: {
          "wb-problem": ({ data }) => !!data?.row.problem || data?.row.verdict?.tone === "fail",
          "wb-feeds": ({ data }) => data?.row.link === "feeds",
          "wb-fed": ({ data }) => data?.row.link === "fed",
          "wb-passed": ({ data }) => data?.row.verdict?.tone === "pass",
        },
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
          if (node.id && !isOn(event, `${TWISTY}, .wb-offer, .wb-badge`))
            events.opened(node.id, column.getColId());
        },
        onCellClicked: ({ node, event }) => {
          if (node.id && isOn(event, TWISTY)) this.toggle(node.id);
          if (isOn(event, ".wb-badge")) events.badgeClicked();
          // The second click of a double one would land on the next offer.
          const isFirst = (event as MouseEvent).detail < 2;
          if (node.id && isFirst && isOn(event, ".wb-offer")) events.offerAccepted(node.id);
        },
        onGridSizeChanged: ({ api }) => {
          api.resetRowHeights();
          this.resize();
        },
        onColumnResized: ({ source, column, finished }) => {
          if (source !== "uiColumnResized" || !column || !finished) return;
          this.draggedWidths.set(column.getColId(), column.getActualWidth());
          this.lastFit = [];
          this.resize();
        },
        onBodyScroll: () => events.scrolled(),
        ...dragOptions(this.tree, drop),
      },
      { modules: MODULES },
    );
    describeTree(this.body, this.tree, signal);
    this.resize();
    this.body.tabIndex = -1; // It keeps the focus while no row is shown.
    this.body.addEventListener("mousedown", (event) => this.onMouseDown(event), {
      capture: true,
      signal,
    });
    signal.addEventListener("abort", () => this.api.destroy());
  }

  get active(): string | undefined {
    return this.selected[0];
  }

  get hasFocus(): boolean {
    return this.body.contains(document.activeElement);
  }

  draw(): void {
    const [hadFocus, position] = [this.hasFocus, this.tree.indexOf(this.active)];
    const before = this.tree.lines;
    this.tree.refresh();
    this.show(before, this.tree.lines);
    this.api.flushAllAnimationFrames();
    this.resize();
    // A key must never act on a row that cannot be seen.
    const chosen = new Set(this.selected);
    const shown = new Set(this.tree.lines.map(({ row }) => row.key).filter((k) => chosen.has(k)));
    this.select(
      this.selected.filter((key) => shown.has(key)),
      false,
    );
    if (hadFocus) this.focus(position);
  }

  /** Updates rows in place where it can. Replacing 10,000 rows takes longer than the edit. */
  private show(before: Line[], lines: Line[]): void {
    const height = (line?: Line) => rowHeight(line, this.body.clientWidth);
    const changed = lines.flatMap((line, at) => (line === before[at] ? [] : [{ line, at }]));
    const keepsItsPlace = ({ line, at }: { line: Line; at: number }) =>
      line.row.key === before[at]?.row.key && height(line) === height(before[at]);
    if (lines.length && lines.length === before.length && changed.every(keepsItsPlace)) {
      for (const { line } of changed) this.api.getRowNode(line.row.key)?.updateData(line);
    } else {
      this.api.setGridOption("rowData", lines);
      this.api.resetRowHeights();
    }
  }

  toggle(key: string): void {
    this.tree.toggle(key);
    this.draw();
  }

  /** Shows a selection that was made elsewhere, such as in a chart. */
  showSelection(keys: string[]): void {
    if (keys.join() === this.selected.join()) return;
    this.selected = keys;
    this.anchor = keys[0];
    for (const key of keys) this.tree.reveal(key);
    this.draw();
    if (this.active) this.showCell(this.active, this.column);
  }

  showColumnSet(columnSet: ColumnSet): void {
    const hadFocus = this.hasFocus;
    this.columnSet = columnSet;
    this.resize();
    if (hadFocus) this.focus();
  }

  selectAll(): void {
    const { tree } = this;
    const keys = tree.lines.flatMap(({ row }) => (tree.matches(row) ? [row.key] : []));
    this.select([...keys.filter((key) => key === this.active), ...keys], true);
    this.anchor = this.active;
    this.focus();
  }

  /** Makes a row the active one. With `extend`, it selects all rows from the anchor to that one. */
  moveTo(key: string, extend = false): void {
    const [from, to] = [this.tree.indexOf(this.anchor), this.tree.indexOf(key)];
    if (!extend || from < 0) this.anchor = key;
    const range =
      extend && from >= 0 ? this.tree.lines.slice(Math.min(from, to), Math.max(from, to) + 1) : [];
    this.select([key, ...range.map(({ row }) => row.key)], true);
  }

  /** Moves the focus by some rows and columns, stopping at the edges. */
  step(rows: number, columns: number, extend: boolean): void {
    const within = <T>(items: T[], at: number) =>
      items[Math.min(Math.max(at, 0), items.length - 1)];
    const ids = this.columns;
    this.column = within(ids, ids.indexOf(this.column) + columns) ?? this.column;
    const line = within(this.tree.lines, this.tree.indexOf(this.active) + rows);
    if (line && rows) this.moveTo(line.row.key, extend);
    this.focus();
  }

  /** Focuses the active row or, if there is none, the row at `fallback`. */
  focus(fallback = 0): boolean {
    const { lines } = this.tree;
    const line = this.tree.line(this.active) ?? lines[Math.max(fallback, 0)] ?? lines.at(-1);
    if (!line) {
      this.body.focus({ preventScroll: true });
      return true;
    }
    if (!this.active) this.select([(this.anchor = line.row.key)], false);
    this.showCell(line.row.key, this.column);
    this.api.setFocusedCell(lines.indexOf(line), this.column);
    return true;
  }

  showCell(key: string, column: string): void {
    this.column = column;
    const index = this.tree.indexOf(key);
    if (index < 0) return;
    this.api.ensureIndexVisible(index);
    this.api.ensureColumnVisible(column);
    this.api.flushAllAnimationFrames();
  }

  cellBox(key: string, column: string): DOMRect | undefined {
    const selector = `[row-id="${CSS.escape(key)}"] [col-id="${column}"]`;
    return this.body.querySelector(selector)?.getBoundingClientRect();
  }

  private onMouseDown(event: MouseEvent): void {
    const target = event.target as Element;
    const key = target.closest("[row-id]")?.getAttribute("row-id");
    if (key) {
      this.column = target.closest("[col-id]")?.getAttribute("col-id") ?? this.column;
      const others = this.selected.filter((other) => other !== key);
      const wasSelected = others.length < this.selected.length;
      if (event.ctrlKey || event.metaKey) {
        this.select(wasSelected && others.length ? others : [key, ...others], true);
      } else if (!(wasSelected && target.closest(".ag-drag-handle"))) {
        this.moveTo(key, event.shiftKey);
      }
    }
    // A click beside the cells, or on a cell that is then redrawn, would focus the notebook.
    setTimeout(() => {
      if (this.root.contains(document.activeElement)) return;
      if (key) this.focus();
      else this.body.focus({ preventScroll: true });
    });
  }

  private select(keys: string[], byUser: boolean): void {
    const unique = [...new Set(keys)];
    const changed = unique.join() !== this.selected.join();
    this.selected = unique;
    this.api.deselectAll();
    const nodes = unique.flatMap((key) => this.api.getRowNode(key) ?? []);
    this.api.setNodesSelected({ nodes, newValue: true });
    if (changed) this.events.selected(unique, byUser);
  }

  private resize(): void {
    const { body, tree } = this;
    body.style.setProperty("--wb-rows", String(Math.max(tree.rows.length + 2, MIN_ROWS)));
    const scrolls = (tree.lines.length + 1) * ROW_HEIGHT > body.clientHeight;
    const width = body.clientWidth - (scrolls ? SCROLLBAR : 0);
    const [last, inputs] = [this.lastFit, [tree.rows, width, this.columnSet]];
    this.lastFit = inputs;
    if (inputs.every((input, at) => input === last[at])) return;
    const measure = canvasMeasure(`12px ${getComputedStyle(body).fontFamily}`);
    const only = Object.keys(this.headers);
    const widths = fitWidths(
      tree.rows,
      only.length ? only : this.columnSet,
      width,
      measure,
      this.draggedWidths,
    );
    if (!widths.length) return;
    this.columns = COLUMN_IDS.filter((id) => widths.some(({ key }) => key === id));
    if (!this.columns.includes(this.column)) this.column = this.columns.at(-1) ?? "options";
    const state = COLUMN_IDS.map((colId) => ({ colId, hide: !this.columns.includes(colId) }));
    this.api.applyColumnState({ state });
    this.api.setColumnWidths(widths);
    this.root.classList.toggle("wb-all-columns", this.columns.length === COLUMN_IDS.length);
  }
}

function isOn(event: Event | null | undefined, selector: string): boolean {
  return event?.target instanceof Element && !!event.target.closest(selector);
}
