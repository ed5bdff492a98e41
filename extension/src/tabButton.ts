/** The button that asks the JupyterLab extension to open this screen in a tab. */
import type { RenderProps } from "@anywidget/types";

import { OPEN_TAB_EVENT } from "./commands";
import { element } from "./dom";
import { listen } from "./listen";
import type { TabTarget } from "./protocol";

const LABEL = "Open in a tab";

function render({ model, el, signal }: RenderProps): void {
  const button = element("button", "jupyter-button", element("i", "fa fa-external-link-alt"));
  Object.assign(el.appendChild(button), {
    title: `${LABEL} beside the notebook`,
    ariaLabel: LABEL,
  });
  // Every view gets the kernel's answer, but only the one that was pressed should act.
  let isWaiting = false;
  button.addEventListener("click", () => {
    isWaiting = true;
    model.send({});
  });
  const open = (detail: TabTarget) => {
    if (isWaiting) el.dispatchEvent(new CustomEvent(OPEN_TAB_EVENT, { detail, bubbles: true }));
    isWaiting = false;
  };
  listen(model, "msg:custom", open, signal);
}

export default { render };
