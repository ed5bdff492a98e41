/** The menu in which the user shows and hides columns, and ranks the rows by one. */
import { element } from "../dom";
import type { ColumnInfo } from "../protocol";
import { noChoice } from "./columnChoice";
import type { GridView } from "./view";

/** The menu's button, and the menu. */
export function columnMenu(view: GridView): HTMLElement[] {
  const { columns } = view;
  const menu = element("div", "wb-column-menu");
  Object.assign(menu, { popover: "auto", role: "group", ariaLabel: "Columns" });
  const icon = Object.assign(element("i", "fa fa-columns"), { ariaHidden: "true" });
  const opener = element("button", "wb-columns", icon);
  Object.assign(opener, { popoverTargetElement: menu, title: "Choose and rank by columns" });
  const boxes = new Map<string, HTMLInputElement>();

  /** Showing one column can make another give way. */
  function tick(): void {
    for (const [id, box] of boxes) box.checked = columns.shown.includes(id);
  }

  function command(label: string, act: () => void): HTMLElement {
    const button = element("button", "", label);
    button.addEventListener("click", () => {
      menu.hidePopover();
      act();
    });
    return button;
  }

  function entry({ id, title, hint, ranks }: ColumnInfo): HTMLElement[] {
    const box = Object.assign(element("input"), { type: "checkbox", disabled: id === "module" });
    boxes.set(id, box);
    box.addEventListener("change", () => {
      const { shown, widths } = columns.choice;
      view.chooseColumns({ shown: { ...shown, [id]: box.checked }, widths });
      tick();
    });
    const rank = ranks ? command("Rank", () => view.rankBy(id)) : element("span");
    if (ranks) rank.ariaLabel = `Rank by ${title}`;
    return [element("label", "", box, title), element("span", "", hint), rank];
  }

  menu.addEventListener("beforetoggle", (event) => {
    if (event.newState !== "open") return;
    const reset = command("Fit the columns automatically", () => view.chooseColumns(noChoice()));
    reset.className = "wb-reset";
    menu.replaceChildren(element("div", "", ...columns.available.flatMap(entry), reset));
    tick();
    // It opens towards the side of the window that has more room.
    const { top, bottom, right } = opener.getBoundingClientRect();
    const isBelow = innerHeight - bottom > top;
    const [above, below] = isBelow ? [`${bottom}px`, "auto"] : ["auto", `${innerHeight - top}px`];
    menu.style.inset = `${above} ${Math.max(innerWidth - right, 0)}px ${below} auto`;
    menu.style.maxHeight = `${(isBelow ? innerHeight - bottom : top) - 16}px`;
  });
  return [opener, menu];
}
