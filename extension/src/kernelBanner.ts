/** Says so when a screen that has no grid, such as a run's dashboard, has lost its kernel. */
import type { RenderProps } from "@anywidget/types";

import { Banner } from "./grid/banner";
import { type LivenessEvents, watchKernel } from "./grid/liveness";
import type { KernelBannerTraits } from "./protocol";

function render({ model, el, signal }: RenderProps<KernelBannerTraits>): void {
  el.hidden = true;
  const banner = new Banner(el, signal);
  const events: LivenessEvents = {
    ended: () => banner.set("ended"),
    disconnected: () => banner.set("disconnected"),
    reconnected: () => banner.set("live"),
  };
  watchKernel(model.widget_manager, model.get("comm_id"), events, signal);
}

export default { render };
