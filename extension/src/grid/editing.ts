/** Typing in cells: from the first key, through the kernel's answer, to mending a refusal. */
import { type Completer, completeKinds, completeOptions } from "./completion";
import { Editor, type Outcome } from "./editor";
import type { Kernel } from "./kernel";
import { type Cells, type Column, isEditable, type Kind } from "./protocol";
import { cellText, type Line } from "./tree";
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
    const { view } = this;
    const key = view.tree.beginNewRow(view.tree.placeBelow(view.active));
    view.draw();
    view.moveTo(key);
    this.begin(key, "module");
  }

  discard(key: string): void {
    this.view.tree.discardDraft(key);
    this.view.draw();
  }

  private completer({ row, draft }: Line, column: Column): Completer {
    if (column === "module")
      return (before, whole) =>
        before === whole ? completeKinds(this.kinds(), whole, row.rank ?? 0) : [];
    if (column !== "options") return () => [];
    const module = (draft?.cells.module ?? row.module).toLowerCase().split(/[\s(]/)[0];
    const kind = this.kinds().find((k) => k.name === module || k.detail.toLowerCase() === module);
    return (before, whole) => completeOptions(kind?.options ?? row.optionNames, before, whole);
  }

  private finish(key: string, column: Column, outcome: Outcome): void {
    this.editor = this.place = null;
    const line = this.view.tree.line(key);
    const position = this.view.tree.indexOf(key);
    const refused = !!line?.draft?.refusal;
    if (
      line &&
      outcome.how !== "cancel" &&
      (outcome.text !== cellText(line, column) || (refused && outcome.how === "enter"))
    ) {
      void this.commit(line, column, { ...line.draft?.cells, [column]: outcome.text });
    } else if (line?.draft ? refused && outcome.how === "cancel" : line?.place) {
      this.discard(key);
    }
    if (outcome.how !== "blur") this.view.focus(position - 1);
  }

  private async commit({ row: { key }, place }: Line, column: Column, cells: Cells): Promise<void> {
    const { tree } = this.view;
    const draft = { cells };
    tree.drafts.set(key, draft);
    this.view.draw();
    const refusal = await this.kernel.perform("edit", { key, cells, place });
    if (tree.drafts.get(key) !== draft) return;
    if (!refusal) return this.discard(key);

    if (refusal.options !== undefined) cells = { ...cells, options: refusal.options };
    const blamed = isEditable(refusal.column) && refusal.column in cells ? refusal.column : column;
    tree.drafts.set(key, { cells, refusal: { column: blamed, message: refusal.message } });
    this.view.draw();
    // If the user has moved on, the cell stays marked until they come back to it.
    if (this.view.hasFocus && key === this.view.active) this.begin(key, blamed);
  }
}
