/** The view of a widget whose code is in a library widget, which all of its class share. */
import type { Render, RenderProps } from "@anywidget/types";

interface Traits {
  library: string;
}

async function render(props: RenderProps<Traits>): Promise<void> {
  const library = await props.host.getWidget<{ render: Render<Traits> }>(
    props.model.get("library"),
  );
  if (!props.signal.aborted) await library.exports.render(props);
}

export default { render };
