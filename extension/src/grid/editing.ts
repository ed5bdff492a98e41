/** Editing a cell, from the first key to the kernel's reply and the correction of refused text. */
import type { Column, KindInfo, Place } from "../protocol";
import { type Completer, completeKinds, completeOptions } from "./completion";
import { Editor, type Outcome } from "./editor";
import { inputRanks } from "./inputRanks";
import type { KernelConnection } from "./kernel";
import { isEditable } from "./layout";
import { Palette } from "./palette";
import { isOperation } from "./rows";
import { isSelectable } from "./selection";
import { cellText, type Draft, type Line } from "./tree";
import type { GridView } from "./view";

const MIN_WIDTH = { depth: 220, module: 260, name: 220, options: 380 };
const FIXED_IN_FORWARD = {
  depth: "An operation cannot move, since it is part of its row's forward.",
  name: "An operation is named after torch's function. Type a kind in its module cell to replace it.",
  options: "That is its source. To set options, type a kind with them in its module cell.",
};

/** Opens the cell editor or the palette, sends the result to the kernel, and shows refusals. */
export class Editing {
  private editor: Editor | null = null;
  private palette: Palette | null = null;
  /** By the key of a new row: other selected operations, after which such a row goes too. */
  private readonly alsoAfter = new Map<string, string[]>();
  private moveEditor: (() => void) | null = null;

  constructor(
    private readonly view: GridView,
    private readonly kernel: KernelConnection,
    private readonly kinds: () => KindInfo[],
    private isEnabled: boolean,
  ) {}

  get isOpen(): boolean {
    return this.editor !== null || this.palette !== null;
  }

  /** The selected rows whose text the kernel has refused. */
  get refused(): string[] {
    return this.view.selected.filter((key) => this.view.tree.drafts.get(key)?.refusal);
  }

  /** Opens the editor on a cell. If a key began the edit, `typed` replaces the cell's text. */
  begin(key: string, column: Column, typed?: string): void {
    const line = this.view.tree.line(key);
    if (!line || this.editor || !this.isEnabled) return;
    if (!isSelectable(line)) return void this.view.requireSelection([]);
    if (isOperation(line.row) && column !== "module" && line.draft?.cells[column] === undefined)
      return this.view.refuse(FIXED_IN_FORWARD[column]);
    if (column === "depth" && !this.view.requireOrder()) return;
    const refusal = line.draft?.refusal;
    // Read the selection now, because a click that ends the edit will have changed it.
    const others = this.othersFor(line, column);
    const editor = (this.editor = new Editor(this.view.root, {
      label: column,
      text: typed ?? cellText(line, column),
      selectAll: typed === undefined && column !== "options" && !refusal,
      message: refusal?.message,
      offer: refusal?.alone,
      note: others.length ? `For all ${others.length + 1} selected rows` : undefined,
      minWidth: MIN_WIDTH[column],
      complete: this.completer(line, column),
      done: (outcome) => this.finish(key, column, outcome, others, typed !== undefined),
    }));
    this.view.showCell(key, column);
    this.moveEditor = () => {
      const cell = this.view.cellBox(key, column);
      if (cell) editor.cover(cell);
    };
    this.moveEditor();
    editor.focus();
    // AG Grid draws rows that have just scrolled into view in the next frame.
    requestAnimationFrame(() => this.reposition());
  }

  /** Keeps the editor over its cell. */
  reposition(): void {
    this.moveEditor?.();
  }

  /** Adds a row below the active one. Without a `kind`, it opens the editor to ask for one. */
  addRow(kind?: string): void {
    const { view } = this;
    if (!this.isEnabled || !view.requireOrder()) return;
    const place = view.tree.placeBelow(view.active);
    const key = view.tree.beginNewRow(place);
    const operations = view.selected.filter((each) => isOperation(view.tree.rows.get(each)));
    const others = operations.includes(place.anchor)
      ? operations.filter((each) => each !== place.anchor)
      : [];
    this.alsoAfter.set(key, others);
    view.draw();
    view.moveTo(key);
    const line = view.tree.line(key);
    if (!kind || !line) return this.begin(key, "module");
    view.focus();
    void this.commit(line, "module", { cells: { module: kind }, others }, true);
  }

  chooseKind(): void {
    if (this.isOpen || !this.isEnabled || !this.view.requireOrder()) return;
    const { tree, active } = this.view;
    const place = tree.placeBelow(active);
    const ranks = inputRanks(tree.rows, this.knownPlace(place.anchor, place));
    this.palette = new Palette(this.view.root, this.kinds(), ranks, (outcome) => {
      this.palette = null;
      if (outcome !== "blur") this.view.focus();
      if (typeof outcome === "object") this.addRow(outcome.name);
    });
  }

  /** Repeats a refused edit for its row alone if that is offered, and otherwise fixes the model. */
  acceptOffer(key: string | undefined): void {
    const line = this.view.tree.line(key);
    if (!line?.draft?.refusal?.alone) return void this.kernel.perform("fix", {});
    const { cells, others, refusal } = line.draft;
    void this.commit(line, refusal.column, { cells, others }, false);
  }

  /** Ends all editing, and takes back the text that the kernel has not accepted. */
  disable(): void {
    this.isEnabled = false;
    this.editor?.close({ how: "cancel" });
    this.palette?.close("blur");
    this.view.tree.discardAllDrafts();
    this.view.draw();
  }

  discard(key: string): void {
    this.alsoAfter.delete(key);
    this.view.tree.discardDraft(key);
    this.view.draw();
  }

  /** A module or options apply to all selected rows. A name or a depth applies to one. */
  private othersFor({ row, place, draft }: Line, column: Column): string[] {
    const { selected, tree } = this.view;
    if (place) return this.alsoAfter.get(row.key) ?? [];
    const hasModule = column === "module" || draft?.cells.module !== undefined;
    const isShared = (column === "module" || column === "options") && selected.includes(row.key);
    const others = isShared ? selected.filter((key) => key !== row.key) : [];
    return others.filter((key) => hasModule || !isOperation(tree.rows.get(key)));
  }

  private completer({ row, draft, place }: Line, column: Column): Completer {
    if (column === "module") {
      const ranks = inputRanks(this.view.tree.rows, this.knownPlace(row.key, place));
      return (before, whole) => (before === whole ? completeKinds(this.kinds(), whole, ranks) : []);
    }
    if (column !== "options") return () => [];
    const module = (draft?.cells.module ?? row.module).toLowerCase().split(/[\s(]/)[0];
    const kind = this.kinds().find(
      (k) => k.name === module || k.className.toLowerCase() === module,
    );
    return (before, whole) =>
      completeOptions(kind?.options ?? row.optionNames, before, whole, kind?.inferred);
  }

  /** A row's place. A new row may be anchored to another that the kernel has yet to add. */
  private knownPlace(key: string, place: Place | undefined): Place {
    const anchor = this.view.tree.line(place?.anchor);
    if (anchor?.place) return this.knownPlace(anchor.row.key, anchor.place);
    return place ?? { where: "before", anchor: key };
  }

  private finish(
    key: string,
    column: Column,
    outcome: Outcome,
    others: string[],
    retyped: boolean,
  ): void {
    this.editor = this.moveEditor = null;
    const line = this.view.tree.line(key);
    const position = this.view.tree.indexOf(key);
    const refused = !!line?.draft?.refusal;
    // Unchanged text is still sent if it was refused before, is meant for other rows too, or turns
    // an operation into a module.
    const changes = others.length > 0 || isOperation(line?.row);
    const resend = outcome.how !== "blur" && (refused || (retyped && changes));
    if (line && outcome.how !== "cancel" && (outcome.text !== cellText(line, column) || resend)) {
      const cells = { ...line.draft?.cells, [column]: outcome.text };
      void this.commit(line, column, { cells, others }, outcome.how !== "offer");
    } else if (line?.draft ? refused && outcome.how === "cancel" : line?.place) {
      this.discard(key);
    }
    if (outcome.how !== "blur") this.view.focus(position - 1);
  }

  private async commit(
    { row: { key }, place }: Line,
    column: Column,
    draft: Draft,
    follow: boolean,
  ): Promise<void> {
    const { tree } = this.view;
    tree.drafts.set(key, draft);
    this.view.draw();
    const refusal = await this.kernel.perform("edit", { key, place, follow, ...draft });
    if (tree.drafts.get(key) !== draft) return;
    if (!refusal) return this.discard(key);

    const { message, alone, options } = refusal;
    const cells = options === undefined ? draft.cells : { ...draft.cells, options };
    const faulty = isEditable(refusal.column) && refusal.column in cells ? refusal.column : column;
    tree.drafts.set(key, { ...draft, cells, refusal: { column: faulty, message, alone } });
    this.view.draw();
    // If the user has moved on, the cell stays marked until they come back to it.
    if (this.view.hasFocus && key === this.view.active) this.begin(key, faulty);
  }
}
