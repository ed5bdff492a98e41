/** The tab bar. Its index is linked to a stack of pages in the browser, so it needs no kernel. */
import type { RenderProps } from "@anywidget/types";

import { element } from "./dom";
import { listen } from "./listen";
import type { TabBarTraits } from "./protocol";

const MOVES: Partial<Record<string, number>> = { ArrowLeft: -1, ArrowRight: 1 };

function render({ model, el, signal }: RenderProps<TabBarTraits>): void {
  const tabs = model.get("labels").map((_, index) => {
    const tab = Object.assign(element("button"), { role: "tab" });
    tab.addEventListener("click", () => {
      model.set("index", index);
      model.save_changes();
    });
    return tab;
  });
  const bar = el.appendChild(element("div", "wb-tab-bar", ...tabs));
  bar.role = "tablist";
  bar.addEventListener("keydown", (event) => {
    const move = MOVES[event.key];
    if (!move) return;
    const shown = tabs.filter((tab) => !tab.hidden);
    const next = shown.at((shown.findIndex((tab) => tab === event.target) + move) % shown.length);
    event.preventDefault();
    next?.focus();
    next?.click();
  });

  function draw(): void {
    tabs.forEach((tab, index) => {
      const [label, isOpen] = [model.get("labels")[index] ?? "", index === model.get("index")];
      if (tab.textContent !== label) tab.textContent = label;
      Object.assign(tab, {
        hidden: !label,
        ariaSelected: String(isOpen),
        tabIndex: isOpen ? 0 : -1,
      });
    });
  }

  listen(model, "change:labels", draw, signal);
  listen(model, "change:index", draw, signal);
  draw();
}

export default { render };
