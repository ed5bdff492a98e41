/** The grid's column definitions, and the functions that draw their cells. */
import type { ColDef, ICellRendererParams } from "ag-grid-community";

import { element, offerButton } from "../dom";
import type { Cell, Column, Mark } from "../protocol";
import { INDENT, type ReadOnlyColumn, ROW_HEIGHT } from "./layout";
import { cellText, type Line } from "./tree";

// Estimates of a message's size in pixels. Its row needs a height before the text is laid out.
const MESSAGE = { character: 6.5, line: 16, mostLines: 6, margins: 40, button: 70 };

const LINKS = {
  feeds: { mark: "↘", hint: "This row feeds the selected row" },
  fed: { mark: "↳", hint: "The selected row feeds this row" },
};

function message(line: Line): string | null | undefined {
  return line.draft?.refusal?.message ?? line.row.problem;
}

function offerLabel({ row, draft }: Line): string | null | undefined {
  return draft?.refusal ? draft.refusal.alone : row.fix;
}

/** A row with a problem or a refusal is taller, to show the message below its cells. */
export function rowHeight(line: Line | undefined, width: number): number {
  const text = line && message(line);
  if (!text) return ROW_HEIGHT;
  const label = offerLabel(line);
  const button = label ? Math.min(label.length * MESSAGE.character + MESSAGE.button, width / 2) : 0;
  const textWidth = Math.max(width - MESSAGE.margins - button, 1);
  const lines = Math.min(
    Math.ceil((text.length * MESSAGE.character) / textWidth),
    MESSAGE.mostLines,
  );
  return ROW_HEIGHT + Math.max(lines * MESSAGE.line + 2, ROW_HEIGHT);
}

function textCell(line: Line, column: Column, shown = cellText(line, column)): HTMLElement {
  const typed = line.draft?.cells[column];
  const node = element("span", "wb-text", typed ?? shown);
  node.title = cellText(line, column);
  node.classList.toggle("wb-draft", typed !== undefined);
  node.classList.toggle("wb-refused", line.draft?.refusal?.column === column);
  return node;
}

/** A long name with slashes, as ONNX nodes often have, is cut at its start and not its end. */
function nameCell(line: Line): HTMLElement {
  const cell = textCell(line, "name");
  if (!line.row.name.includes("/")) return cell;
  cell.replaceChildren(element("bdi", "", ...cell.childNodes));
  cell.classList.add("wb-cut-start");
  return cell;
}

function depthCell(line: Line): HTMLElement {
  const cell = element("span", "", textCell(line, "depth"));
  const text = message(line);
  if (!text) return cell;
  const strip = cell.appendChild(element("span", "wb-message", element("span", "", text)));
  const label = offerLabel(line);
  if (label) strip.append(offerButton(label));
  return cell;
}

/** A symbol with a meaning, which shows on hover and is read by screen readers. */
function icon(className: string, text: string, meaning: string): HTMLElement {
  const node = element("span", className, text);
  return Object.assign(node, { role: "img", title: meaning, ariaLabel: meaning });
}

function moduleCell(line: Line): HTMLElement {
  const { row, fold } = line;
  const twisty = element("span", fold ? `wb-twisty wb-${fold}` : "wb-twisty");
  twisty.style.marginLeft = `${row.depth * INDENT}px`;
  const label = textCell(line, "module", row.label);
  label.classList.toggle("wb-foreign", row.foreign);
  const cell = element("span", "wb-module", twisty, label);
  if (row.link) cell.append(icon("wb-link", LINKS[row.link].mark, LINKS[row.link].hint));
  if (fold === "closed" && row.changedInside) {
    cell.append(icon("wb-inside", "", "Rows inside changed"));
  }
  return cell;
}

function markIcon(kind: string, { text, hint, tone }: Mark): HTMLElement {
  return icon(`wb-${kind} wb-tone-${tone}`, text, kind === "badge" ? `${text}: ${hint}` : hint);
}

function optionsCell(line: Line): HTMLElement {
  const { badges, verdict } = line.row;
  const marks = (badges ?? []).map((badge) => markIcon("badge", badge));
  if (verdict) marks.push(markIcon("verdict", verdict));
  return element("span", "wb-options", textCell(line, "options"), ...marks);
}

function readOnlyCell(data: Cell | undefined): HTMLElement {
  const cell = element("span", "wb-figure");
  if (!data) return cell;
  cell.title = data.hint;
  cell.classList.toggle("wb-absent", !!data.absent);
  cell.classList.toggle("wb-alarm", !!data.alarm);
  cell.classList.toggle("wb-total", !!data.total);
  if (data.bars) {
    const bars = cell.appendChild(element("span", "wb-bars"));
    bars.role = "img";
    bars.ariaLabel = data.hint;
    for (const height of data.bars) {
      bars.appendChild(element("i")).style.height = `${height * 100}%`;
    }
  }
  if (data.level !== undefined) {
    cell.appendChild(element("span", "wb-level")).style.width = `${data.level * 100}%`;
  }
  if (data.text) cell.append(element("span", "wb-text", data.text));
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
    cellClassRules: { "wb-changed": ({ data }) => !!data?.row.changed?.includes(id) },
    cellDataType: false,
    minWidth: 30,
    sortable: false,
    suppressMovable: true,
    ...rest,
  };
}

function readOnlyColumn(id: ReadOnlyColumn, rest: ColDef<Line> = {}): ColDef<Line> {
  return column(id, ({ row }) => readOnlyCell(row[id]), rest);
}

const COUNT = { cellClass: "wb-count", headerClass: "wb-count" };

export const COLUMNS: ColDef<Line>[] = [
  column("depth", depthCell, {
    rowDrag: ({ data }) => !!data && data.row.depth > 0 && !data.place,
  }),
  column("module", moduleCell),
  column("name", nameCell),
  column("options", optionsCell),
  readOnlyColumn("parms", COUNT),
  readOnlyColumn("buffers", { cellClass: "wb-count wb-last", headerClass: "wb-count wb-last" }),
  readOnlyColumn("input"),
  readOnlyColumn("output"),
  readOnlyColumn("flops", { ...COUNT, headerName: "FLOPs" }),
  readOnlyColumn("memory", COUNT),
  readOnlyColumn("activation"),
  readOnlyColumn("gradient"),
];

export const COLUMN_IDS = COLUMNS.flatMap(({ colId }) => colId ?? []);
