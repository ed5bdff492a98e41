/** How each cell looks. */
import type { ColDef, ICellRendererParams } from "ag-grid-community";

import { element, offerButton } from "../dom";
import type { Column, Figure, Figures, Mark } from "./protocol";
import { cellText, type Line } from "./tree";

export const ROW_HEIGHT = 24;
// Generous sizes for a message, whose row needs its height before it is drawn.
const MESSAGE = { character: 6.5, line: 16, mostLines: 6, margins: 40, button: 70 };
export const INDENT = 11;

const LINKS = {
  feeds: { mark: "↘", hint: "It feeds the selected row" },
  fed: { mark: "↳", hint: "The selected row feeds it" },
};

type FigureColumn =
  "parms" | "buffers" | "input" | "output" | "flops" | "memory" | "activation" | "gradient";

/** The columns that each view leaves out, where there is no room for all. */
export const LEFT_OUT: Record<Figures, FigureColumn[]> = {
  shapes: ["activation", "gradient"],
  gradients: ["input", "flops", "memory"],
};

function message(line: Line): string | null | undefined {
  return line.draft?.refusal?.message ?? line.row.problem;
}

function offer({ row, draft }: Line): string | null | undefined {
  return draft?.refusal ? draft.refusal.alone : row.fix;
}

/** A row with something wrong has a strip below its cells that says what. */
export function rowHeight(line: Line | undefined, width: number): number {
  const text = line && message(line);
  if (!text) return ROW_HEIGHT;
  const label = offer(line);
  const button = label ? Math.min(label.length * MESSAGE.character + MESSAGE.button, width / 2) : 0;
  const room = Math.max(width - MESSAGE.margins - button, 1);
  const lines = Math.min(Math.ceil((text.length * MESSAGE.character) / room), MESSAGE.mostLines);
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

/** A name that is a path, as an ONNX node's often is, says most at its end. */
function nameCell(line: Line): HTMLElement {
  const cell = textCell(line, "name");
  if (!line.row.name.includes("/")) return cell;
  cell.replaceChildren(element("bdi", "", ...cell.childNodes));
  cell.classList.add("wb-tail");
  return cell;
}

function depthCell(line: Line): HTMLElement {
  const cell = element("span", "", textCell(line, "depth"));
  const text = message(line);
  if (!text) return cell;
  const strip = cell.appendChild(element("span", "wb-message", element("span", "", text)));
  const label = offer(line);
  if (label) strip.append(offerButton(label));
  return cell;
}

/** A sign whose meaning shows on hover, and is what a screen reader says. */
function sign(className: string, text: string, meaning: string): HTMLElement {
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
  if (row.link) cell.append(sign("wb-link", LINKS[row.link].mark, LINKS[row.link].hint));
  if (fold === "closed" && row.changedInside) {
    cell.append(sign("wb-inside", "", "Rows inside changed"));
  }
  return cell;
}

function markOf(sort: string, { text, hint, tone }: Mark): HTMLElement {
  return sign(`wb-${sort} wb-tone-${tone}`, text, sort === "badge" ? `${text}: ${hint}` : hint);
}

function optionsCell(line: Line): HTMLElement {
  const { badges, verdict } = line.row;
  const marks = (badges ?? []).map((badge) => markOf("badge", badge));
  if (verdict) marks.push(markOf("verdict", verdict));
  return element("span", "wb-options", textCell(line, "options"), ...marks);
}

function figureCell(figure: Figure | undefined): HTMLElement {
  const cell = element("span", "wb-figure");
  if (!figure) return cell;
  cell.title = figure.hint;
  cell.classList.toggle("wb-absent", !!figure.absent);
  cell.classList.toggle("wb-alarm", !!figure.alarm);
  cell.classList.toggle("wb-total", !!figure.total);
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
    cellClassRules: { "wb-changed": ({ data }) => !!data?.row.changed?.includes(id) },
    cellDataType: false,
    minWidth: 30,
    sortable: false,
    suppressMovable: true,
    ...rest,
  };
}

function figures(id: FigureColumn, rest: ColDef<Line> = {}): ColDef<Line> {
  return column(id, ({ row }) => figureCell(row[id]), rest);
}

const COUNT = { cellClass: "wb-count", headerClass: "wb-count" };

export const COLUMNS: ColDef<Line>[] = [
  column("depth", depthCell, {
    rowDrag: ({ data }) => !!data && data.row.depth > 0 && !data.place,
  }),
  column("module", moduleCell),
  column("name", nameCell),
  column("options", optionsCell),
  figures("parms", COUNT),
  figures("buffers", { cellClass: "wb-count wb-last", headerClass: "wb-count wb-last" }),
  figures("input"),
  figures("output"),
  figures("flops", { ...COUNT, headerName: "FLOPs" }),
  figures("memory", COUNT),
  figures("activation"),
  figures("gradient"),
];

export const COLUMN_IDS = COLUMNS.flatMap(({ colId }) => colId ?? []);
