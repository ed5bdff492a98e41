/** All kinds by family, to search and to add from. */
import { element, randomId } from "../dom";
import type { Kind } from "./protocol";

type Outcome = Kind | "cancel" | "blur";

/** A match in the name comes before one in the family, the options or the help. */
function search(kinds: Kind[], text: string): Kind[][] {
  const words = text.toLowerCase().split(/\s+/).filter(Boolean);
  const rank = ({ name, detail, family, options, help }: Kind): number => {
    const places = [`${name} ${detail}`, `${name} ${detail} ${family}`];
    places.push(`${places[1]} ${options.join(" ")} ${help}`);
    const at = places.findIndex((place) => words.every((w) => place.toLowerCase().includes(w)));
    if (words.length === 1 && [name, detail.toLowerCase()].includes(words[0] ?? "")) return 0;
    return at < 0 ? Infinity : at + 1;
  };
  const found = kinds.filter((kind) => rank(kind) < Infinity);
  found.sort((a, b) => rank(a) - rank(b) || a.family.localeCompare(b.family));
  const families = new Set(found.map(({ family }) => family));
  return [...families].map((family) => found.filter((kind) => kind.family === family));
}

function describe({ name, detail, help, options, defaults, example }: Kind): Node[] {
  const entries = options.flatMap((option) => [
    element("dt", "", option),
    defaults[option] === undefined
      ? element("dd", "wb-required", "required")
      : element("dd", "", defaults[option]),
  ]);
  return [
    element("p", "", element("b", "", name), " ", element("span", "", detail)),
    element("p", "", help),
    entries.length ? element("dl", "", ...entries) : element("p", "", "It has no options."),
    element("p", "", example && "For example: ", element("code", "", example)),
  ];
}

export class Palette {
  private readonly input = element("input");
  private readonly list = element("div", "wb-palette-list");
  private readonly about = element("div", "wb-palette-about");
  private readonly node = element("div", "wb-palette", this.input, this.list, this.about);
  private shown: [Kind, HTMLElement][] = [];
  private chosen = 0;
  private closed = false;

  constructor(
    host: HTMLElement,
    private readonly kinds: Kind[],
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
    const groups = search(this.kinds, this.input.value).map((kinds) => {
      const family = kinds[0]?.family ?? "";
      const title = Object.assign(element("div", "wb-family", family), { ariaHidden: "true" });
      const group = element("div", "", title, ...kinds.map((kind) => this.item(kind)));
      return Object.assign(group, { role: "group", ariaLabel: family });
    });
    this.list.replaceChildren(...groups);
    this.list.scrollTop = 0;
    this.choose(0);
  }

  private item(kind: Kind): HTMLElement {
    const item = element("div", "", kind.name, element("span", "", kind.detail));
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

  private close(outcome: Outcome): void {
    if (this.closed) return;
    this.closed = true;
    this.done(outcome);
    this.node.remove();
  }
}
