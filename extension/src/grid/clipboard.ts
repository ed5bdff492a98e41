/** Copy, cut and paste of rows, as the tab-separated text that spreadsheets use. */
import type { Editing } from "./editing";
import type { Kernel } from "./kernel";
import { EDITABLE, type Row } from "./protocol";
import type { GridView } from "./view";

function cell(value: string | number): string {
  // The apostrophe stops a spreadsheet from taking the text for a formula.
  const text = String(value).replace(/^[=+\-@]/, "'$&");
  return /["\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function asText(rows: Row[]): string {
  const lines = rows.map((row) => EDITABLE.map((column) => cell(row[column])));
  if (rows[0]?.depth === 0) lines.unshift([...EDITABLE]);
  return lines.map((line) => `${line.join("\t")}\n`).join("");
}

export function bindClipboard(
  view: GridView,
  editing: Editing,
  kernel: Kernel,
  signal: AbortSignal,
): void {
  function handle(event: ClipboardEvent): void {
    const { tree, selected: keys } = view;
    if (!view.hasFocus || !event.clipboardData || !keys.length) return;
    event.preventDefault();
    event.stopPropagation();
    if (event.type === "paste") {
      const text = event.clipboardData.getData("text/plain");
      const { column, active } = view;
      if (active && (column === "options" || column === "name") && !/[\t\n]/.test(text.trim())) {
        return editing.begin(active, column, text.trim());
      }
      const onto_root = keys.includes(tree.root?.key ?? "");
      const last = tree.lines.findLast((line) => keys.includes(line.row.key));
      void kernel.perform("paste", { ...tree.placeBelow(last?.row.key), text, onto_root });
      return;
    }
    const text = asText(tree.subtrees(keys));
    event.clipboardData.setData("text/plain", text);
    void kernel.perform("copy", { keys, text });
    if (event.type === "cut") void kernel.perform("remove", { keys });
  }

  // Where nothing is editable, browsers aim these events at the page, not at the focused cell.
  for (const type of ["copy", "cut", "paste"] as const) {
    document.addEventListener(type, handle, { capture: true, signal });
  }
}
