/** The grid widget's entry point: it wires the view to the kernel. */
import type { RenderProps } from "@anywidget/types";

import { listen } from "../listen";
import { bindClipboard } from "./clipboard";
import { Editing } from "./editing";
import { Kernel } from "./kernel";
import { bindKeys } from "./keys";
import { isEditable, type KernelMessage, type Traits } from "./protocol";
import { bindVerbs } from "./verbs";
import { GridView, type ViewEvents } from "./view";

function render({ model, el, signal }: RenderProps<Traits>): void {
  const kernel = new Kernel(model, {
    busy: (busy) => (view.root.ariaBusy = String(busy)),
    selected: (keys) => {
      view.showSelection(keys);
      kernel.select(view.selected, false);
    },
  });
  const events: ViewEvents = {
    selected: (keys, byUser) => kernel.select(keys, byUser),
    opened: (key, column) => isEditable(column) && editing.begin(key, column),
    dropped: (keys, place) => void kernel.perform("move", { keys, ...place }),
    accepted: (key) => editing.acceptOffer(key),
    badgeClicked: () => void kernel.perform("findings", {}),
    scrolled: () => editing.follow(),
  };
  const view = new GridView(el, model.get("headers"), events, signal);
  const editing = new Editing(view, kernel, () => model.get("kinds"), model.get("editable"));
  const verbs = bindVerbs(view, editing, kernel, signal);

  function receive(message: KernelMessage): void {
    switch (message.type) {
      case "rows":
        view.tree.patch(message.changed, message.order);
        view.draw();
        return editing.follow();
      case "select":
        if (message.source === kernel.view) return;
        view.showSelection(message.keys);
        // An older selection of this view's may still be on its way, and must not be the last.
        if (message.source === null && view.hasFocus) kernel.select(view.selected, false);
        return;
      case "reply":
        return kernel.replied(message.id, message);
      case "add":
      case "kinds":
        // Every view hears this; it is meant for the one whose button was pressed.
        if (el.closest(".wb-screen")?.matches(":focus-within, :hover")) verbs[message.type]();
    }
  }

  function filter(): void {
    view.tree.filter = model.get("filter");
    if (view.tree.root) view.draw();
  }

  function stale(): void {
    view.root.classList.toggle("wb-stale", model.get("stale"));
  }

  listen(model, "change:stale", stale, signal);
  listen(model, "msg:custom", receive, signal);
  listen(model, "change:filter", filter, signal);
  listen(model, "change:figures", () => view.showFigures(model.get("figures")), signal);
  bindKeys(view, editing, verbs, signal);
  bindClipboard(view, editing, kernel, signal);
  // A toolbar button acts on the selection that the kernel knows.
  view.root.addEventListener("focusout", (event) => {
    if (!view.root.contains(event.relatedTarget as Node | null)) kernel.flush();
  });
  view.showFigures(model.get("figures"));
  signal.addEventListener("abort", () => kernel.dispose());
  stale();
  filter();
  kernel.hello();
}

// A library: borrower.ts calls this for each view.
export default { initialize: () => ({ render }) };
