/** Copy, cut and paste of rows, as the tab-separated text that spreadsheets use. */
import type { RowRecord } from "../protocol";
import type { Editing } from "./editing";
import type { KernelConnection } from "./kernel";
import { EDITABLE } from "./layout";
import { isOperation } from "./rows";
import type { GridView } from "./view";

function quoted(value: string | number): string {
  // The apostrophe stops a spreadsheet from taking the text for a formula.
  const text = String(value).replace(/^[=+\-@]/, "'$&");
  return /["\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

/**
 * Subtrees as tab-separated lines. All begin at the depth of the first, as they are pasted side by
 * side. A whole table also gets a line of headings.
 */
export function asText(subtrees: RowRecord[][]): string {
  const topOf = (subtree?: RowRecord[]) => subtree?.[0]?.depth ?? 0;
  const rows = subtrees.flatMap((subtree) =>
    subtree.map((row) => ({ ...row, depth: row.depth - topOf(subtree) + topOf(subtrees[0]) })),
  );
  const lines = rows.map((row) => EDITABLE.map((column) => quoted(row[column])));
  if (rows[0]?.depth === 0) lines.unshift([...EDITABLE]);
  return lines.map((line) => `${line.join("\t")}\n`).join("");
}

/** Whether pasted text is the content of one cell, and not one or more rows. */
export function isSingleCell(text: string): boolean {
  return !/[\t\n]/.test(text.trim());
}

export function bindClipboard(
  view: GridView,
  editing: Editing,
  kernel: KernelConnection,
  signal: AbortSignal,
): void {
  function handle(event: ClipboardEvent): void {
    const { tree } = view;
    const keys = view.selected.filter((key) => !isOperation(tree.rows.get(key)));
    if (!view.hasFocus || !event.clipboardData) return;
    event.preventDefault();
    event.stopPropagation();
    if (event.type === "paste") {
      const text = event.clipboardData.getData("text/plain");
      const { column, active } = view;
      if (active && (column === "options" || column === "name") && isSingleCell(text)) {
        return editing.begin(active, column, text.trim());
      }
      if (!view.requireOrder()) return;
      const onto_root = keys.includes(tree.rows.root?.key ?? "");
      const last = tree.lines.findLast((line) => view.selected.includes(line.row.key));
      void kernel.perform("paste", {
        ...tree.placeBelow(last?.row.key ?? active),
        text,
        onto_root,
      });
      return;
    }
    if (!view.requireSelection()) return;
    if (!keys.length) return view.refuse("An operation is no row of the table, so it has no copy.");
    const text = asText(tree.rows.subtrees(keys));
    event.clipboardData.setData("text/plain", text);
    void kernel.perform("copy", { keys, text });
    if (event.type === "cut") void kernel.perform("remove", { keys });
  }

  // Outside a text field, browsers fire these events on the page and not on the focused cell.
  for (const type of ["copy", "cut", "paste"] as const) {
    document.addEventListener(type, handle, { capture: true, signal });
  }
}
