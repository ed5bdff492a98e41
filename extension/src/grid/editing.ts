/** Typing in cells: from the first key, through the kernel's answer, to mending a refusal. */
import { type Completer, completeKinds, completeOptions } from "./completion";
import { Editor, type Outcome } from "./editor";
import type { Kernel } from "./kernel";
import { type Cells, type Column, isEditable, type Kind } from "./protocol";
import { cellText, type Line, NEW_ROW } from "./tree";
import type { GridView } from "./view";

const MIN_WIDTH = { depth: 220, module: 260, name: 220, options: 380 };

export class Editing {
  private editor: Editor | null = null;
  private place: (() => void) | null = null;

  constructor(
    private readonly view: GridView,
    private readonly kernel: Kernel,
    private readonly kinds: () => Kind[],
  ) {}

  get isOpen(): boolean {
    return this.editor !== null;
  }

  /** Open the editor on a cell, with `typed` in place of its text if a key began the edit. */
  begin(key: string, column: Column, typed?: string): void {
    const line = this.view.tree.line(key);
    if (!line || this.editor) return;
    const refusal = line.draft?.refusal;
    const editor = (this.editor = new Editor(this.view.root, {
      label: column,
      text: typed ?? cellText(line, column),
      selectAll: typed === undefined && column !== "options" && !refusal,
      message: refusal?.message,
      minWidth: MIN_WIDTH[column],
      complete: this.completer(line, column),
      done: (outcome) => this.finish(key, column, outcome),
    }));
    this.view.showCell(key, column);
    this.place = () => {
      const cell = this.view.cellBox(key, column);
      if (cell) editor.cover(cell);
    };
    this.place();
    editor.focus();
    // AG Grid draws rows that have just scrolled into view in the next frame.
    requestAnimationFrame(() => this.follow());
  }

  /** Keep the editor over its cell. */
  follow(): void {
    this.place?.();
  }

  addRow(): void {
    const { tree } = this.view;
    if (tree.newRowPlace) return;
    tree.beginNewRow(tree.placeBelow(this.view.active));
    this.view.draw();
    this.begin(NEW_ROW, "module");
  }

  discard(key: string): void {
    this.view.tree.discardDraft(key);
    this.view.draw();
  }

  private completer({ row, draft }: Line, column: Column): Completer {
    if (column === "module")
      return (before, whole) => (before === whole ? completeKinds(this.kinds(), whole) : []);
    if (column !== "options") return () => [];
    const module = (draft?.cells.module ?? row.module).toLowerCase().split(/[\s(]/)[0];
    const kind = this.kinds().find((k) => k.name === module || k.detail.toLowerCase() === module);
    return (before, whole) => completeOptions(kind?.options ?? row.optionNames, before, whole);
  }

  private finish(key: string, column: Column, outcome: Outcome): void {
    this.editor = this.place = null;
    const line = this.view.tree.line(key);
    const untouched = !line || outcome.how === "cancel" || outcome.text === cellText(line, column);
    const retry = outcome.how === "enter" && !!line?.draft?.refusal;
    if (outcome.how !== "cancel" && (!untouched || retry)) {
      void this.commit(key, column, { ...line?.draft?.cells, [column]: outcome.text });
    } else if (outcome.how === "cancel" || !line?.draft?.refusal) {
      this.discard(key);
    }
    if (outcome.how !== "blur") this.view.focus();
  }

  private async commit(key: string, column: Column, cells: Cells): Promise<void> {
    const { tree } = this.view;
    const draft = { cells };
    tree.drafts.set(key, draft);
    this.view.draw();
    const place = key === NEW_ROW && tree.newRowPlace;
    const refusal = await (place
      ? this.kernel.perform("add", { ...place, cells })
      : this.kernel.perform("edit", { key, cells }));
    if (tree.drafts.get(key) !== draft) return;
    if (!refusal) return this.discard(key);

    if (refusal.options !== undefined) cells = { ...cells, options: refusal.options };
    const blamed = isEditable(refusal.column) && refusal.column in cells ? refusal.column : column;
    tree.drafts.set(key, { cells, refusal: { column: blamed, message: refusal.message } });
    this.view.draw();
    // If the user has moved on, the cell stays marked until they come back to it.
    if (this.view.hasFocus && (key === NEW_ROW || key === this.view.active))
      this.begin(key, blamed);
  }
}
