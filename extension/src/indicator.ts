/**
 * Shows a background training in a corner of the page while none of its training bars is on show.
 * It needs no view, so it outlasts a cleared output and comes back after a reload.
 */
import type { InitializeProps } from "@anywidget/types";
import type { Kernel } from "@jupyterlab/services";

import { element } from "./dom";
import type { IndicatorTraits } from "./protocol";

const POLL_MS = 500;

/** What JupyterLab's widget manager has beyond the types of anywidget. */
interface Manager {
  kernel?: Kernel.IKernelConnection | null;
}

function initialize({ model, signal }: InitializeProps<IndicatorTraits>): void {
  const { kernel } = model.widget_manager as Manager;
  if (!kernel) return;
  const loop = model.get("loop");
  const text = element("span");
  const stop = element("button", "", "Stop");
  const node = element("aside", "wb-indicator tex2jax_ignore mathjax_ignore", text, stop);
  Object.assign(node, { id: `wb-loop-${loop}`, ariaLabel: "Background training" });
  stop.addEventListener("click", () => model.send({}));

  function draw(): void {
    const bars = [...document.querySelectorAll(`[data-wb-loop="${loop}"]`)];
    text.textContent = model.get("text");
    if (bars.some((bar) => bar.checkVisibility({ visibilityProperty: true }))) node.remove();
    // Each of a kernel's widget managers has its own copy of this widget.
    else if (!document.getElementById(node.id)) corner().append(node);
  }

  function close(): void {
    clearInterval(timer);
    node.remove();
  }

  const timer = setInterval(draw, POLL_MS);
  // A kernel that has gone cannot say that its loop has ended.
  kernel.disposed.connect(close);
  kernel.statusChanged.connect((_, status) => /restarting|dead/.test(status) && close());
  signal.addEventListener("abort", close);
}

function corner(): Element {
  const found = document.querySelector(".wb-indicators");
  return found ?? document.body.appendChild(element("div", "wb-indicators"));
}

export default { initialize };
