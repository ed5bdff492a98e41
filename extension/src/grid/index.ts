/** The grid widget's entry point: it wires the view to the kernel. */
import type { RenderProps } from "@anywidget/types";

import "../doubleClicks";
import { listen } from "../listen";
import type { GridMessage, GridTraits, KernelMessage } from "../protocol";
import { bindActions } from "./actions";
import { bindClipboard } from "./clipboard";
import { Editing } from "./editing";
import { KernelConnection } from "./kernel";
import { bindKeys } from "./keys";
import { isEditable } from "./layout";
import { GridView, type ViewEvents } from "./view";

function render({ model, el, signal }: RenderProps<GridTraits>): void {
  const send = (message: GridMessage) => model.send(message);
  const kernel = new KernelConnection(send, {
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
    offerAccepted: (key) => editing.acceptOffer(key),
    badgeClicked: () => void kernel.perform("findings", {}),
    scrolled: () => editing.reposition(),
  };
  const view = new GridView(el, model.get("headers"), events, signal);
  const editing = new Editing(view, kernel, () => model.get("kinds"), model.get("editable"));
  const actions = bindActions(view, editing, kernel, signal);

  function receive(message: KernelMessage): void {
    switch (message.type) {
      case "rows":
        view.tree.patch(message.changed, message.order);
        view.draw();
        return editing.reposition();
      case "select":
        if (message.source === kernel.view) return;
        view.showSelection(message.keys);
        // An older selection from this view may still be on its way, and must not override this.
        if (message.source === null && view.hasFocus) kernel.select(view.selected, false);
        return;
      case "reply":
        return kernel.receive(message);
      case "add":
      case "kinds":
        // Every view gets this message, but only the one whose button was pressed should act.
        if (el.closest(".wb-screen")?.matches(":focus-within, :hover")) actions[message.type]();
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
  listen(model, "change:figures", () => view.showColumnSet(model.get("figures")), signal);
  bindKeys(view, editing, actions, signal);
  bindClipboard(view, editing, kernel, signal);
  // A toolbar button acts on the selection that the kernel knows.
  view.root.addEventListener("focusout", (event) => {
    if (!view.root.contains(event.relatedTarget as Node | null)) kernel.flushSelection();
  });
  view.showColumnSet(model.get("figures"));
  signal.addEventListener("abort", () => kernel.dispose());
  stale();
  filter();
  kernel.hello();
}

// sharedBundle.ts calls this `render` for each view.
export default { initialize: () => ({ render }) };
