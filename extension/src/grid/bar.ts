/** The controls above the rows. They are drawn in the browser, so they work while a cell runs. */
import type { Action } from "../commands";
import { element } from "../dom";
import type { GridTraits, RowRecord } from "../protocol";
import type { Actions } from "./actions";
import { columnMenu } from "./columnMenu";
import { unfoldedShare } from "./operations";
import type { GridView } from "./view";

const NOTICE_MS = 4000;

const TOOLS: [action: Action, icon: string, tooltip: string, label?: string][] = [
  ["undo", "undo", "Undo (Ctrl+Z)"],
  ["redo", "redo", "Redo (Ctrl+Shift+Z)"],
  ["add", "plus", "Add a row (Insert or Alt+Enter)", "Row"],
  ["kinds", "th-list", "Find a kind to add (Ctrl+K)"],
  ["duplicate", "clone", "Duplicate (Ctrl+D)"],
  ["outdent", "outdent", "Outdent (Alt+Left)"],
  ["indent", "indent", "Indent (Alt+Right)"],
  ["remove", "trash", "Delete (Delete)"],
];

/** Buttons that go to the first row about which there is something to say, if there is one. */
const JUMPS = [
  {
    name: "problem",
    label: "Problem",
    icon: "exclamation-triangle",
    about: (row: RowRecord) => row.problem,
  },
  {
    name: "largest",
    label: "Largest gradient",
    icon: "caret-up",
    about: ({ gradient }: RowRecord) => gradient?.largest && gradient.hint,
  },
  {
    name: "difference",
    label: "First difference",
    icon: "code-fork",
    about: ({ measured }: RowRecord) => measured?.status?.alarm && measured.status.hint,
  },
];

/** The buttons for editing, the filter, the choice of columns, and a line while rows are ranked. */
export class Bar {
  private readonly tools = new Map<Action, HTMLElement>();
  private readonly filter = element("input");
  private readonly count = element("span", "wb-match-count");
  private readonly groups = element("span", "wb-groups");
  private readonly ranked = element("span", "wb-text");
  private readonly notice = element("div", "wb-grid-notice");
  private readonly jumps;
  private readonly operations: HTMLElement;
  private readonly reshapes: HTMLElement;
  private readonly rankedLine: HTMLElement;
  private noticeTimer?: ReturnType<typeof setTimeout>;

  constructor(
    private readonly view: GridView,
    actions: Actions,
    private readonly trait: <Name extends keyof GridTraits>(name: Name) => GridTraits[Name],
  ) {
    for (const [action, icon, tooltip, label] of trait("editable") ? TOOLS : []) {
      this.tools.set(action, this.button(`wb-${action}`, label, actions[action], icon, tooltip));
    }
    this.jumps = JUMPS.map(({ name, label, icon, about }) => {
      const find = () => view.tree.rows.all.find(about);
      const jump = () => view.jumpTo(find()?.key ?? "");
      return { button: this.button(`wb-jump wb-to-${name}`, label, jump, icon), find, about };
    });
    for (const group of new Set(trait("columns").flatMap((column) => column.group ?? []))) {
      this.groups.append(this.button("", group, () => view.showGroup(group)));
    }
    const unrank = this.button("wb-offer", "Show the tree", () => view.rankBy());
    this.rankedLine = element("div", "wb-ranked-line", this.ranked, unrank);
    const tools = element("span", "wb-tools", ...this.tools.values());
    tools.append(...this.jumps.map(({ button }) => button));
    const all = "Show what each forward computes itself (Ctrl+Shift+Space)";
    this.operations = this.button("wb-operations", "Operations", actions.operations, "", all);
    this.operations.prepend(Object.assign(element("i", "wb-function"), { ariaHidden: "true" }));
    const only = "Also show the operations that only reshape, select or convert";
    this.reshapes = this.button("wb-reshapes", "Reshapes", actions.reshapes, "", only);
    const toggles = element("span", "wb-toggles", this.operations, this.reshapes);
    const choices = element("span", "wb-choices", toggles, this.groups, ...columnMenu(view));
    const bar = element("div", "wb-grid-bar", tools, this.filterBox(), choices);
    this.notice.role = "alert";
    view.root.prepend(bar, this.rankedLine);
    view.root.append(this.notice);
    this.update();
  }

  focusFilter(): void {
    this.filter.focus();
    this.filter.select();
  }

  /** Says for a few seconds why something was not done. */
  say(text: string): void {
    this.notice.textContent = text;
    clearTimeout(this.noticeTimer);
    this.noticeTimer = setTimeout(() => this.notice.replaceChildren(), NOTICE_MS);
  }

  update(): void {
    const { tree, columns } = this.view;
    const { ranking, matchCount } = tree;
    const idle = { undo: !this.trait("can_undo"), redo: !this.trait("can_redo"), remove: false };
    // Dimmed by a class, since a button that is disabled drops the keyboard's focus.
    for (const [action, tool] of this.tools) {
      tool.classList.toggle("wb-idle", idle[action as keyof typeof idle] ?? !!ranking);
    }
    for (const { button, find, about } of this.jumps) {
      const row = find();
      button.hidden = !row;
      button.title = row ? `${row.path || "root"}: ${about(row)}` : "";
    }
    this.count.textContent = tree.filter ? matchCount.toLocaleString() : "";
    this.count.title = `${matchCount} of ${tree.rows.all.length} rows match.`;
    const share = unfoldedShare(tree.rows);
    this.operations.hidden = !share;
    this.operations.ariaPressed = share === "some" ? "mixed" : String(share === "all");
    this.reshapes.hidden = !share || share === "none";
    this.reshapes.ariaPressed = String(this.trait("reshapes"));
    for (const button of this.groups.querySelectorAll("button")) {
      button.hidden = !columns.available.some(({ group }) => group === button.textContent);
      button.ariaPressed = String(button.textContent === columns.group);
    }
    const grouped = columns.available.filter(({ group }) => group);
    this.groups.hidden = grouped.every(({ id }) => columns.shown.includes(id));
    this.rankedLine.hidden = !ranking;
    this.ranked.textContent = `Ranked by ${ranking?.column.title}, not in the model's order.`;
  }

  private filterBox(): HTMLElement {
    const { filter, view } = this;
    Object.assign(filter, { type: "text", placeholder: "Filter…", spellcheck: false });
    filter.title = filter.ariaLabel = "Filter rows (Ctrl+F)";
    filter.addEventListener("input", () => view.setFilter(filter.value));
    filter.addEventListener("keydown", (event) => {
      if (event.isComposing || !["Enter", "Escape", "ArrowDown"].includes(event.key)) return;
      event.preventDefault();
      if (event.key === "Escape") view.setFilter((filter.value = ""));
      view.focus();
    });
    return element("span", "wb-filter", filter, this.count);
  }

  private button(className: string, label = "", act: () => unknown, icon = "", tooltip = "") {
    const button = element("button", className, element("span", "", label));
    if (icon) button.prepend(Object.assign(element("i", `fa fa-${icon}`), { ariaHidden: "true" }));
    if (tooltip) button.title = tooltip;
    if (label) button.ariaLabel = label;
    button.addEventListener("click", (event) => {
      act();
      // A keyboard's user stays on the button, unless that has gone.
      const leaves = event.detail > 0 || !button.offsetParent;
      if (leaves && !this.view.isTyping) this.view.focusInPlace();
    });
    return button;
  }
}
