/** How each cell looks. */
import type { ColDef, ICellRendererParams } from "ag-grid-community";

import { element } from "../dom";
import type { Column, Figure } from "./protocol";
import { cellText, type Line } from "./tree";

export const ROW_HEIGHT = 24;
const MESSAGE_HEIGHT = 34;
export const INDENT = 11;

type FigureColumn = "parms" | "buffers" | "output" | "activation" | "gradient";

function message(line: Line): string | null | undefined {
  return line.draft?.refusal?.message ?? line.row.problem;
}

/** A row with something wrong has a strip below its cells that says what. */
export function rowHeight(line: Line | undefined): number {
  return ROW_HEIGHT + (line && message(line) ? MESSAGE_HEIGHT : 0);
}

function textCell(line: Line, column: Column, shown = cellText(line, column)): HTMLElement {
  const typed = line.draft?.cells[column];
  const node = element("span", "wb-text", typed ?? shown);
  node.title = cellText(line, column);
  node.classList.toggle("wb-draft", typed !== undefined);
  node.classList.toggle("wb-refused", line.draft?.refusal?.column === column);
  return node;
}

function depthCell(line: Line): HTMLElement {
  const cell = element("span", "wb-depth", textCell(line, "depth"));
  const text = message(line);
  if (text) cell.append(element("span", "wb-message", text));
  return cell;
}

function moduleCell(line: Line): HTMLElement {
  const { row, fold } = line;
  const twisty = element("span", fold ? `wb-twisty wb-${fold}` : "wb-twisty");
  twisty.style.marginLeft = `${row.depth * INDENT}px`;
  const label = textCell(line, "module", row.label);
  label.classList.toggle("wb-foreign", row.foreign);
  return element("span", "wb-module", twisty, label);
}

function figureCell(figure: Figure | undefined, stale: boolean): HTMLElement {
  const cell = element("span", "wb-figure");
  if (!figure) return cell;
  cell.title = figure.hint;
  cell.classList.toggle("wb-absent", !!figure.absent);
  cell.classList.toggle("wb-alarm", !!figure.alarm);
  cell.classList.toggle("wb-stale", stale && !figure.absent);
  if (figure.bars) {
    const bars = cell.appendChild(element("span", "wb-bars"));
    bars.role = "img";
    bars.ariaLabel = figure.hint;
    for (const height of figure.bars) {
      bars.appendChild(element("i")).style.height = `${height * 100}%`;
    }
  }
  if (figure.level !== undefined) {
    cell.appendChild(element("span", "wb-level")).style.width = `${figure.level * 100}%`;
  }
  if (figure.text) cell.append(element("span", "wb-text", figure.text));
  return cell;
}

function column(
  id: string,
  draw: (line: Line) => HTMLElement,
  rest: ColDef<Line> = {},
): ColDef<Line> {
  return {
    colId: id,
    headerName: id,
    // AG Grid redraws a cell when its value changes, and any part of the line may show in it.
    valueGetter: ({ data }) => data,
    cellRenderer: ({ data }: ICellRendererParams<Line>) => data && draw(data),
    cellDataType: false,
    minWidth: 30,
    sortable: false,
    suppressMovable: true,
    ...rest,
  };
}

function figures(id: FigureColumn, rest: ColDef<Line> = {}): ColDef<Line> {
  const measured = id === "activation" || id === "gradient";
  return column(id, ({ row }) => figureCell(row[id], measured && !!row.stale), rest);
}

const COUNT = { cellClass: "wb-count", headerClass: "wb-count" };

export const COLUMNS: ColDef<Line>[] = [
  column("depth", depthCell, {
    rowDrag: ({ data }) => !!data && data.row.depth > 0 && !data.place,
  }),
  column("module", moduleCell),
  column("name", (line) => textCell(line, "name")),
  column("options", (line) => textCell(line, "options")),
  figures("parms", COUNT),
  figures("buffers", COUNT),
  figures("output", { cellClass: "wb-first", headerClass: "wb-first" }),
  figures("activation"),
  figures("gradient"),
];
