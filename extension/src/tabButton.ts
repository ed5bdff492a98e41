/** The button that asks the JupyterLab extension to open this screen in a tab. */
import type { RenderProps } from "@anywidget/types";

import { OPEN_TAB_EVENT } from "./commands";
import { element } from "./dom";
import type { TabButtonTraits } from "./protocol";

const LABEL = "Open in a tab";

function render({ model, el }: RenderProps<TabButtonTraits>): void {
  const button = element("button", "jupyter-button", element("i", "fa fa-external-link-alt"));
  Object.assign(button, { title: `${LABEL} beside the notebook`, ariaLabel: LABEL });
  button.addEventListener("click", () => {
    const detail = model.get("screen");
    el.dispatchEvent(new CustomEvent(OPEN_TAB_EVENT, { detail, bubbles: true }));
  });
  el.append(button);
}

export default { render };
