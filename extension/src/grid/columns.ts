/** Keeps AG Grid's columns as the width, the chosen group, the ranking and the user call for. */
import type { ColDef, GridApi, ICellRendererParams } from "ag-grid-community";

import type { ColumnInfo, RowRecord } from "../protocol";
import { type CellContext, drawCell } from "./cells";
import { type ColumnChoice, loadChoice, noChoice, saveChoice } from "./columnChoice";
import { isEditable } from "./layout";
import type { Ranking } from "./ranking";
import { isOperation } from "./rows";
import { isSelectable } from "./selection";
import { canvasMeasure, type Measure, textMeasurer, type TextWidths } from "./textWidths";
import type { Line, Tree } from "./tree";
import { fitWidths } from "./widths";

export class Columns {
  group = "";
  staleGroups: string[] = [];
  /** The ids of the columns on show, from left to right. */
  shown: string[] = [];
  /** The columns in which any row has a cell. */
  available: ColumnInfo[] = [];
  choice: ColumnChoice;
  /** A listing has few columns and other titles, so a choice made for models does not suit it. */
  private readonly isRemembered: boolean;
  private measurer?: { isFlat: boolean; measure: Measure; of: (rows: RowRecord[]) => TextWidths };
  /** What the widths were last fitted to, and what the definitions were last made for. */
  private fitted: unknown[] = [];
  private defined = "";

  constructor(
    private readonly api: GridApi<Line>,
    private readonly tree: Tree,
    private readonly all: ColumnInfo[],
  ) {
    this.isRemembered = all.some(({ group }) => group);
    this.choice = this.isRemembered ? loadChoice(() => localStorage) : noChoice();
  }

  /** The next `fit` follows the new choice. */
  choose(choice: ColumnChoice): void {
    this.choice = choice;
    if (this.isRemembered) saveChoice(() => localStorage, choice);
  }

  fit(body: HTMLElement, width: number): void {
    const { tree, group, choice, staleGroups, fitted: last } = this;
    const inputs = [tree.rows.all, tree.ranking, width, group, choice, staleGroups];
    if (width <= 0 || !tree.rows.root || inputs.every((input, at) => input === last[at])) return;
    this.fitted = inputs;
    const [rankedBy, isFlat] = [tree.ranking?.column.id, !!tree.ranking];
    if (this.measurer?.isFlat !== isFlat) {
      const measure = canvasMeasure(`12px ${getComputedStyle(body).fontFamily}`);
      this.measurer = { isFlat, measure, of: textMeasurer(this.all, measure, isFlat) };
    }
    const [text, { measure }] = [this.measurer.of(tree.rows.all), this.measurer];
    const widths = fitWidths({ columns: this.all, text, measure, width, group, choice, rankedBy });
    this.available = this.all.filter(({ id }) => text.widest.has(id));
    this.shown = [...widths.keys()];
    const stale = this.all.filter((c) => staleGroups.includes(c.group ?? "")).map(({ id }) => id);
    this.define({ columns: this.shown, rankedBy, stale }, tree.ranking);
    this.api.setColumnWidths([...widths].map(([key, newWidth]) => ({ key, newWidth })));
  }

  private define(context: CellContext, ranking: Ranking | null): void {
    const summary = JSON.stringify([context, ranking?.largestFirst]);
    if (summary === this.defined) return;
    this.defined = summary;
    const shown = this.all.filter(({ id }) => context.columns.includes(id));
    this.api.setGridOption(
      "columnDefs",
      shown.map((column) => definition(column, context, ranking)),
    );
    this.api.redrawRows();
  }
}

function title({ id, title }: ColumnInfo, ranking: Ranking | null): string {
  if (ranking?.column.id === id) return `${title} ${ranking.largestFirst ? "↓" : "↑"}`;
  return ranking && id === "name" ? "path" : title;
}

function isDraggable(line: Line): boolean {
  return line.row.depth > 0 && !line.place && !isOperation(line.row) && isSelectable(line);
}

function definition(
  column: ColumnInfo,
  context: CellContext,
  ranking: Ranking | null,
): ColDef<Line> {
  const { id } = column;
  const isFirst = id === context.columns[0];
  const classes = Object.entries({
    "wb-first": isFirst,
    "wb-last": id === context.columns.findLast(isEditable),
    "wb-count": column.look === "count",
    "wb-measured": column.measured,
    "wb-faded": context.stale.includes(id),
    "wb-ranks": column.ranks,
    "wb-ranked": id === context.rankedBy,
  }).flatMap(([name, applies]) => (applies ? [name] : []));
  return {
    colId: id,
    headerName: title(column, ranking),
    headerClass: classes,
    cellClass: classes,
    // AG Grid redraws a cell when its value changes, and any part of the line may show in it.
    valueGetter: ({ data }) => data,
    cellRenderer: ({ data }: ICellRendererParams<Line>) => data && drawCell(data, id, context),
    cellClassRules: { "wb-changed": ({ data }) => !!data?.row.changed?.includes(id) },
    rowDrag: isFirst && !ranking && (({ data }) => !!data && isDraggable(data)),
    cellDataType: false,
    minWidth: 30,
    sortable: false,
    suppressMovable: true,
  };
}
