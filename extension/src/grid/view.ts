/** Draws the tree with AG Grid, and keeps the selection and the focus in step with it. */
import type { GridApi } from "ag-grid-community";

import { GRID_STATE_EVENT, type GridState } from "../commands";
import { element } from "../dom";
import type { ColumnInfo, Place } from "../protocol";
import { createAgGrid, showLines } from "./agGrid";
import { describeTree } from "./aria";
import type { ColumnChoice } from "./columnChoice";
import { Columns } from "./columns";
import { dragOptions } from "./drag";
import { ROW_HEIGHT } from "./layout";
import { nextRanking } from "./ranking";
import { isSelectable, Selection } from "./selection";
import { type Line, Tree } from "./tree";

const SCROLLBAR = 16;
const MIN_ROWS = 9;

export interface ViewEvents {
  selected(keys: string[], byUser: boolean): void;
  dropped(keys: string[], place: Place): void;
  scrolled(): void;
  /** The rows, the columns or the size may have changed. */
  drawn(): void;
  /** The view has refused a gesture, for this reason. */
  refused(reason: string): void;
  filtered(before: string, now: string): void;
}

/** One view of the rows. Its filter, folds, ranking and selection need no kernel. */
export class GridView {
  readonly tree = new Tree();
  readonly root: HTMLElement;
  readonly body = element("div", "wb-grid-body");
  readonly columns: Columns;
  /** The id of the column that has the focus. */
  column = "module";
  private readonly selection = new Selection(this.tree);
  private readonly api: GridApi<Line>;
  private reported = "";
  private announced = "";
  private height = 0;

  constructor(
    host: HTMLElement,
    columns: ColumnInfo[],
    private readonly events: ViewEvents,
    signal: AbortSignal,
  ) {
    this.root = host.appendChild(element("div", "wb-grid", this.body));
    const drop = (key: string, place: Place) =>
      events.dropped(this.selected.includes(key) ? this.selected : [key], place);
    this.api = createAgGrid(this.body, {
      focusGridInnerElement: () => this.focus(),
      onGridSizeChanged: ({ api }) => {
        api.resetRowHeights();
        this.keepingFocus(() => this.resize());
        this.keepActiveInSight();
      },
      onColumnResized: ({ source, column, finished }) => {
        if (source !== "uiColumnResized" || !column || !finished) return;
        const { shown, widths } = this.columns.choice;
        const id = column.getColId();
        const width = column.getActualWidth();
        this.chooseColumns({ shown: { ...shown, [id]: true }, widths: { ...widths, [id]: width } });
      },
      onBodyScroll: () => events.scrolled(),
      ...dragOptions(this.tree, drop, signal),
    });
    this.columns = new Columns(this.api, this.tree, columns);
    describeTree(this.body, this.tree, signal);
    this.body.style.setProperty("--wb-rows", String(MIN_ROWS));
    this.body.tabIndex = -1; // It keeps the focus while no row is shown.
    signal.addEventListener("abort", () => this.api.destroy());
  }

  get selected(): string[] {
    return this.selection.keys;
  }

  get active(): string | undefined {
    return this.selection.cursor;
  }

  get hasFocus(): boolean {
    return this.body.contains(document.activeElement);
  }

  get isTyping(): boolean {
    return this.root.querySelector(".wb-editor, .wb-palette") !== null;
  }

  draw(): void {
    this.keepingFocus(() => {
      const before = this.tree.lines;
      this.tree.refresh();
      showLines(this.api, before, this.tree.lines, this.body.clientWidth);
      this.selection.prune();
      this.showSelected(false);
      this.resize();
    });
  }

  toggle(key: string): void {
    this.tree.toggle(key);
    this.draw();
  }

  setFilter(text: string): void {
    this.events.filtered(this.tree.filter, text);
    this.tree.filter = text;
    if (!this.tree.filter) this.selection.set(this.selected);
    this.redrawAround(this.tree.filter ? undefined : this.active);
  }

  /** Goes on to the column's next ranking or, without a column, back to the model's order. */
  rankBy(id?: string): void {
    const column = this.columns.available.find((each) => each.id === id);
    this.tree.ranking = column ? nextRanking(this.tree.ranking, column) : null;
    if (!this.tree.ranking) this.selection.set(this.selected);
    if (this.hasFocus) this.body.focus({ preventScroll: true });
    this.redrawAround(this.tree.ranking ? undefined : this.active);
  }

  showGroup(group: string): void {
    this.columns.group = group;
    this.keepingFocus(() => this.resize());
  }

  /** These groups' figures are from before the last change. */
  fadeGroups(groups: string[]): void {
    if (groups.join() === this.columns.staleGroups.join()) return;
    this.columns.staleGroups = groups;
    this.keepingFocus(() => this.resize());
  }

  refuse(reason: string): void {
    this.events.refused(reason);
  }

  /** Tells the rest of the screen of the folds and the selection, if they have changed. */
  announce(isAsked = false): void {
    const { tree, selected } = this;
    const opened = tree.rows.all.filter((row) => row.operations === "unfolded");
    const detail: GridState = {
      folded: tree.foldedKeys,
      opened: opened.map((r) => r.key),
      selected,
    };
    const [before, now] = [this.announced, JSON.stringify(detail)];
    this.announced = now;
    if (isAsked || now !== before)
      this.root.dispatchEvent(new CustomEvent(GRID_STATE_EVENT, { detail, bubbles: true }));
  }

  chooseColumns(choice: ColumnChoice): void {
    this.columns.choose(choice);
    this.keepingFocus(() => this.resize());
  }

  /** Whether the rows are in the model's order. If not, it tells the user that they must be. */
  requireOrder(): boolean {
    if (this.tree.ranking)
      this.events.refused("Show the tree first. That needs the model's order.");
    return !this.tree.ranking;
  }

  /** Whether there are rows to act on. If not, it tells the user why. */
  requireSelection(keys = this.selected): boolean {
    const onContext = "That row only holds the matches. Clear the filter to change it.";
    if (!keys.length) this.events.refused(this.active ? onContext : "Select a row first.");
    return keys.length > 0;
  }

  /** Shows a selection that the kernel made, such as for a click in a chart. */
  showSelection(keys: string[]): void {
    this.selection.set(keys);
    this.reported = keys.join();
    this.draw();
    if (this.active) this.showCell(this.active, this.column);
  }

  /** Selects and reveals rows at the user's request. */
  jumpTo(...keys: string[]): void {
    this.showSelection(keys);
    this.events.selected(this.selected, true);
  }

  selectAll(): void {
    // Only a module and options can be typed for several rows.
    if (this.column !== "options") this.column = "module";
    this.selection.selectMatches();
    this.showSelected(true);
    this.focus();
  }

  moveTo(key: string, extend = false): void {
    this.selection.moveTo(key, extend);
    this.showSelected(true);
  }

  toggleSelected(key: string): void {
    this.selection.toggle(key);
    this.showSelected(true);
  }

  /** Moves the focus by some rows and columns, stopping at the edges. */
  step(rows: number, columns: number, extend: boolean): void {
    const within = <T>(items: T[], at: number) =>
      items[Math.min(Math.max(at, 0), items.length - 1)];
    const ids = this.columns.shown;
    this.column = within(ids, ids.indexOf(this.column) + columns) ?? this.column;
    const line = within(this.tree.lines, this.tree.indexOf(this.active) + rows);
    if (line && rows) this.moveTo(line.row.key, extend);
    this.focus();
  }

  /** Focuses the active row or, if there is none, the first from `fallback` on. */
  focus(fallback = 0): boolean {
    const { lines } = this.tree;
    const line =
      this.tree.line(this.active) ??
      lines.slice(Math.max(fallback, 0)).find(isSelectable) ??
      lines.at(-1);
    if (!line) {
      this.body.focus({ preventScroll: true });
      return true;
    }
    if (!this.active) {
      this.selection.moveTo(line.row.key);
      this.showSelected(false);
    }
    this.showCell(line.row.key, this.column);
    this.api.setFocusedCell(lines.indexOf(line), this.column);
    return true;
  }

  /** Takes the keys without scrolling or selecting a row, as after a click on a button. */
  focusInPlace(): void {
    const index = this.tree.indexOf(this.active);
    const isDrawn = index >= 0 && this.cellBox(this.active ?? "", this.column);
    if (isDrawn) this.api.setFocusedCell(index, this.column);
    else this.body.focus({ preventScroll: true });
  }

  showCell(key: string, column: string): void {
    this.column = this.shownColumn(column);
    const index = this.tree.indexOf(key);
    if (index < 0 || !this.columns.shown.length) return;
    this.api.ensureIndexVisible(index);
    this.api.ensureColumnVisible(this.column);
    this.api.flushAllAnimationFrames();
  }

  cellBox(key: string, column: string): DOMRect | undefined {
    const selector = `[row-id="${CSS.escape(key)}"] [col-id="${this.shownColumn(column)}"]`;
    return this.body.querySelector(selector)?.getBoundingClientRect();
  }

  private shownColumn(id: string): string {
    return this.columns.shown.includes(id) ? id : "module";
  }

  /** Draws other rows than before, scrolled to the given one or else to the top. */
  private redrawAround(key: string | undefined): void {
    if (!this.tree.rows.root) return;
    this.draw();
    const { lines } = this.tree;
    if (lines.length) this.api.ensureIndexVisible(Math.max(this.tree.indexOf(key), 0));
  }

  /** Focusing scrolls, so it is done only if the change has moved or replaced the focused cell. */
  private keepingFocus(change: () => void): void {
    const [focused, hadFocus] = [document.activeElement, this.hasFocus];
    const [active, position] = [this.active, this.tree.indexOf(this.active)];
    const chosen = new Set(this.selected);
    const first = this.tree.lines.findIndex(({ row }) => chosen.has(row.key));
    change();
    const hasMoved = this.active !== active || this.tree.indexOf(active) !== position;
    if (hadFocus && focused !== this.body && (hasMoved || document.activeElement !== focused)) {
      this.focus(first < 0 ? position : first);
    }
  }

  /** The grid gives up rows, as when the graph opens, but not the one that the user is on. */
  private keepActiveInSight(): void {
    const lost = this.height - this.body.clientHeight;
    this.height = this.body.clientHeight;
    const node = this.api.getRowNode(this.active ?? "");
    const [at, { top, bottom }] = [node?.rowTop ?? -1, this.api.getVerticalPixelRange()];
    if (node && lost > 0 && at >= top && at < bottom + lost) this.api.ensureNodeVisible(node);
  }

  private showSelected(byUser: boolean): void {
    const { selected, reported } = this;
    this.api.deselectAll();
    const nodes = selected.flatMap((key) => this.api.getRowNode(key) ?? []);
    this.api.setNodesSelected({ nodes, newValue: true });
    this.reported = selected.join();
    if (this.reported !== reported) this.events.selected(selected, byUser);
    this.announce();
  }

  private resize(): void {
    const { body, tree } = this;
    body.style.setProperty("--wb-rows", String(Math.max(tree.rows.all.length + 2, MIN_ROWS)));
    // The columns stay as they are while a filter or a fold makes the scroll bar come and go.
    const scrolls = (tree.rows.all.length + 1) * ROW_HEIGHT > body.clientHeight;
    this.columns.fit(body, body.clientWidth - (scrolls ? SCROLLBAR : 0));
    this.column = this.shownColumn(this.column);
    this.events.drawn();
  }
}
