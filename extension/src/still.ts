/** Announces a screen's still picture whenever it changes, whether or not the screen has a view. */
import type { InitializeProps } from "@anywidget/types";

import { listen } from "./listen";
import type { StillTraits } from "./protocol";
import { type Still, STILL_EVENT } from "./stillEvent";

function initialize({ model, signal }: InitializeProps<StillTraits>): void {
  const [screen, manager] = [model.get("screen"), model.widget_manager];
  void manager.get_model(screen).then((widget) => {
    const isLive = () => !signal.aborted && "comm_live" in widget && widget.comm_live === true;

    function announce(): void {
      const html = model.get("text") + model.get("charts");
      const detail: Still = { screen, html, manager, isLive };
      window.dispatchEvent(new CustomEvent(STILL_EVENT, { detail }));
    }

    listen(model, "change:text", announce, signal);
    listen(model, "change:charts", announce, signal);
    signal.addEventListener("abort", announce);
    announce();
  });
}

export default { initialize };
