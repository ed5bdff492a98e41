/** The palette, in which the user searches all kinds and picks one to add. */
import { element, randomId } from "../dom";
import type { KindInfo } from "../protocol";
import { searchKinds } from "./completion";

type Outcome = KindInfo | "cancel" | "blur";

function describe({ name, className, help, options, defaults, example }: KindInfo): Node[] {
  const entries = options.flatMap((option) => [
    element("dt", "", option),
    defaults[option] === undefined
      ? element("dd", "wb-required", "required")
      : element("dd", "", defaults[option]),
  ]);
  return [
    element("p", "", element("b", "", name), " ", element("span", "", className)),
    element("p", "", help),
    entries.length ? element("dl", "", ...entries) : element("p", "", "It has no options."),
    element("p", "", example && "For example: ", element("code", "", example)),
  ];
}

/** A search box, the matching kinds by family, and a description of the highlighted one. */
export class Palette {
  private readonly input = element("input");
  private readonly list = element("div", "wb-palette-list");
  private readonly about = element("div", "wb-palette-about");
  private readonly node = element("div", "wb-palette", this.input, this.list, this.about);
  private shown: [KindInfo, HTMLElement][] = [];
  private chosen = 0;
  private closed = false;

  constructor(
    host: HTMLElement,
    private readonly kinds: KindInfo[],
    private readonly inputRanks: number[],
    private readonly done: (outcome: Outcome) => void,
  ) {
    const { input, list, about, node } = this;
    Object.assign(node, { role: "dialog", ariaLabel: "Add a row" });
    Object.assign(list, { role: "listbox", ariaLabel: "Kinds", id: randomId() });
    Object.assign(about, { role: "status", tabIndex: 0 });
    Object.assign(input, { role: "combobox", ariaLabel: "Search the kinds", ariaExpanded: "true" });
    Object.assign(input, { placeholder: "Search the kinds. Enter adds one.", spellcheck: false });
    input.setAttribute("aria-controls", list.id);
    input.addEventListener("input", () => this.fill());
    node.addEventListener("keydown", (event) => this.keydown(event));
    list.addEventListener("mousedown", (event) => event.preventDefault());
    node.addEventListener("focusout", ({ relatedTarget }) => {
      if (document.hasFocus() && !node.contains(relatedTarget as Node | null)) this.close("blur");
    });
    host.append(node);
    this.fill();
    input.focus({ preventScroll: true });
  }

  private fill(): void {
    this.shown = [];
    const groups = searchKinds(this.kinds, this.input.value, this.inputRanks).map((kinds) => {
      const family = kinds[0]?.family ?? "";
      const title = Object.assign(element("div", "wb-family", family), { ariaHidden: "true" });
      const group = element("div", "", title, ...kinds.map((kind) => this.item(kind)));
      return Object.assign(group, { role: "group", ariaLabel: family });
    });
    this.list.replaceChildren(...groups);
    this.list.scrollTop = 0;
    this.choose(0);
  }

  private item(kind: KindInfo): HTMLElement {
    const item = element("div", "", kind.name, element("span", "", kind.className));
    const index = this.shown.push([kind, item]) - 1;
    Object.assign(item, { role: "option", id: `${this.list.id}-${index}`, ariaSelected: "false" });
    item.addEventListener("pointermove", () => index !== this.chosen && this.choose(index));
    item.addEventListener("click", () => this.close(kind));
    return item;
  }

  private choose(index: number): void {
    this.shown[this.chosen]?.[1].setAttribute("aria-selected", "false");
    this.chosen = index;
    const [kind, item] = this.shown[index] ?? [];
    item?.setAttribute("aria-selected", "true");
    this.input.setAttribute("aria-activedescendant", item?.id ?? "");
    const none =
      "No kind matches. Try fewer words, or type a class's dotted name in a module cell.";
    this.about.replaceChildren(...(kind ? describe(kind) : [none]));
  }

  private keydown(event: KeyboardEvent): void {
    const [count, kind] = [this.shown.length, this.shown[this.chosen]?.[0]];
    if (event.key === "Escape") {
      this.close("cancel");
    } else if (event.key === "Enter" && kind && !event.isComposing) {
      this.close(kind);
    } else if (["ArrowDown", "ArrowUp"].includes(event.key) && count) {
      this.choose((this.chosen + (event.key === "ArrowDown" ? 1 : count - 1)) % count);
      this.shown[this.chosen]?.[1].scrollIntoView({ block: "nearest" });
    } else {
      return;
    }
    event.preventDefault();
  }

  close(outcome: Outcome): void {
    if (this.closed) return;
    this.closed = true;
    this.done(outcome);
    this.node.remove();
  }
}
