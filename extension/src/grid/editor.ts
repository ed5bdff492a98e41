/**
 * The text box that opens over a cell, with its completions and the reason for a refusal.
 * It lies outside AG Grid's rows, so that a patch from the kernel never disturbs the typing.
 */
import { element, offerButton, randomId } from "../dom";
import type { Completer, Completion } from "./completion";

export type Outcome = { how: "enter" | "blur" | "offer"; text: string } | { how: "cancel" };

export interface EditorOptions {
  label: string;
  text: string;
  selectAll: boolean;
  message?: string;
  /** The label of a button that offers another way to make a refused edit. */
  offer?: string;
  note?: string;
  minWidth: number;
  complete: Completer;
  done: (outcome: Outcome) => void;
}

/** A text box for one edit. It calls `done` once, and then removes itself. */
export class Editor {
  private readonly input = element("input");
  private readonly list = element("ul", "wb-completions");
  private readonly node: HTMLElement;
  private completions: Completion[] = [];
  private chosen = -1;
  private closed = false;

  constructor(
    private readonly host: HTMLElement,
    private readonly options: EditorOptions,
  ) {
    const { input, list } = this;
    const message = element("div", "wb-editor-message", options.message ?? "");
    message.role = "alert";
    const note = element("div", "wb-note", options.note ?? "");
    this.node = host.appendChild(element("div", "wb-editor", input, note, message, list));
    if (options.offer) {
      const offer = offerButton(options.offer);
      offer.addEventListener("click", () => this.close({ how: "offer", text: input.value }));
      message.after(offer);
    }
    list.id = randomId();
    list.role = "listbox";
    Object.assign(input, { role: "combobox", ariaLabel: options.label, spellcheck: false });
    input.ariaInvalid = String(!!options.message);
    input.setAttribute("aria-controls", list.id);
    input.value = options.text;
    input.addEventListener("input", () => this.suggest());
    input.addEventListener("pointerdown", () => this.showCompletions([]));
    input.addEventListener("keydown", (event) => this.keydown(event));
    input.addEventListener("blur", () => {
      // Switching to another window, say to look an option up, does not commit the edit.
      if (document.hasFocus()) this.close({ how: "blur", text: input.value });
    });
    this.node.addEventListener("mousedown", (event) => {
      if (event.target !== input) event.preventDefault();
    });
  }

  /** Places the editor over a cell or, if that has scrolled away, at the nearest edge. */
  cover(cell: DOMRect): void {
    const host = this.host.getBoundingClientRect();
    const left = Math.max(cell.left - host.left, 0);
    const width = Math.min(Math.max(cell.width, this.options.minWidth), host.width - left);
    const top = Math.min(Math.max(cell.top - host.top, 0), host.height - this.input.offsetHeight);
    Object.assign(this.node.style, { left: `${left}px`, top: `${top}px`, width: `${width}px` });
  }

  focus(): void {
    this.input.focus({ preventScroll: true });
    if (this.options.selectAll) this.input.select();
    if (!this.options.selectAll || !this.input.value) this.suggest();
  }

  close(outcome: Outcome): void {
    if (this.closed) return;
    this.closed = true;
    this.options.done(outcome);
    this.node.remove();
  }

  private keydown(event: KeyboardEvent): void {
    if (event.isComposing) return;
    const count = this.completions.length;
    const chosen = this.completions[this.chosen];
    if (event.key === "Escape") {
      this.close({ how: "cancel" });
    } else if (event.key === "Enter") {
      this.acceptAndCommit(chosen);
    } else if (event.key === "." && (event.ctrlKey || event.metaKey) && this.options.offer) {
      this.close({ how: "offer", text: this.input.value });
    } else if (event.key === "Tab") {
      const completion = chosen ?? this.completions[0];
      if (completion && this.completed(completion) !== this.input.value) this.accept(completion);
      else this.close({ how: "enter", text: this.input.value });
    } else if (event.key === "ArrowDown" && count) {
      this.choose((this.chosen + 1) % count);
    } else if (event.key === "ArrowUp" && count) {
      this.choose((Math.max(this.chosen, 0) + count - 1) % count);
    } else {
      // The completions no longer apply once the caret moves.
      if (/^(Arrow|Home|End)/.test(event.key)) this.showCompletions([]);
      return;
    }
    event.preventDefault();
  }

  /** Accepts a completion and commits, unless it is an option's name and still needs a value. */
  private acceptAndCommit(completion: Completion | undefined): void {
    if (completion) this.accept(completion);
    if (!completion?.insert.endsWith("=")) this.close({ how: "enter", text: this.input.value });
  }

  private get caret(): number {
    return this.input.selectionStart ?? this.input.value.length;
  }

  private completed({ start, insert }: Completion): string {
    return this.input.value.slice(0, start) + insert + this.input.value.slice(this.caret);
  }

  private accept({ start, insert }: Completion): void {
    this.input.setRangeText(insert, start, this.caret, "end");
    this.suggest();
  }

  private suggest(): void {
    const { value } = this.input;
    this.showCompletions(this.options.complete(value.slice(0, this.caret), value));
  }

  private showCompletions(completions: Completion[]): void {
    this.completions = completions;
    const items = this.completions.map((completion, index) => {
      const item = element("li", "", completion.label, element("span", "", completion.detail));
      Object.assign(item, { role: "option", id: `${this.list.id}-${index}` });
      item.addEventListener("click", () => this.acceptAndCommit(completion));
      return item;
    });
    this.list.replaceChildren(...items);
    this.input.ariaExpanded = String(items.length > 0);
    this.choose(this.completions[0]?.preselected ? 0 : -1);
  }

  private choose(index: number): void {
    this.chosen = index;
    [...this.list.children].forEach((item, at) => (item.ariaSelected = String(at === index)));
    const item = this.list.children[index];
    item?.scrollIntoView({ block: "nearest" });
    this.input.setAttribute("aria-activedescendant", item?.id ?? "");
  }
}
