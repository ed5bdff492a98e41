/**
 * The view of a grid or a chart. Their code is large, so one hidden widget carries it for all
 * widgets of a class, and this small module calls that widget's `render`.
 */
import type { Render, RenderProps } from "@anywidget/types";

interface Traits {
  _bundle: string;
}

async function render(props: RenderProps<Traits>): Promise<void> {
  const bundle = await props.host.getWidget<{ render: Render<Traits> }>(props.model.get("_bundle"));
  if (!props.signal.aborted) await bundle.exports.render(props);
}

export default { render };
