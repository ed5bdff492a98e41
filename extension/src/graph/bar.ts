/** The controls above the graph. */
import { element } from "../dom";
import { ZOOM_STEP } from "./input";
import type { GraphView } from "./view";
import type { Viewport } from "./viewport";

export class Bar {
  readonly node: HTMLElement;
  private readonly menu = element("select");

  constructor(
    private readonly view: GraphView,
    viewport: Viewport,
    legend: HTMLElement,
  ) {
    const { state } = view;
    this.menu.addEventListener("change", () => {
      state.colouring = this.menu.value;
      view.recolour();
    });
    const minor = Object.assign(element("input"), { type: "checkbox", checked: state.showsMinor });
    minor.addEventListener("change", () => {
      state.showsMinor = minor.checked;
      view.redraw();
    });
    const details = element("label", "", minor, "Reshapes and masks");
    details.title = "Also draw reshapes, rows that pass their input on, and side computations";
    const toggleFullScreen = () =>
      document.fullscreenElement
        ? document.exitFullscreen()
        : this.node.parentElement?.requestFullscreen();
    this.node = element(
      "div",
      "wb-graph-bar",
      element("label", "", "Colour by", this.menu),
      legend,
      element(
        "div",
        "wb-graph-tools",
        details,
        button("search-minus", "Zoom out (-)", () => viewport.zoomBy(1 / ZOOM_STEP)),
        button("search-plus", "Zoom in (+)", () => viewport.zoomBy(ZOOM_STEP)),
        button("compress-arrows-alt", "Fit (0)", () => view.fit()),
        button("expand", "Full screen", toggleFullScreen),
        button("download", "Export as SVG", () => view.save()),
      ),
    );
  }

  /** Replacing the options would close the menu, and a run sends new values all the time. */
  update(): void {
    const names = this.view.colourings.map(({ name }) => name);
    if (this.menu.length === names.length + 1) return;
    this.menu.replaceChildren(
      new Option("Kind of layer", ""),
      ...names.map((name) => new Option(name, name)),
    );
    this.menu.value = this.view.state.colouring;
  }
}

function button(icon: string, label: string, act: () => unknown): HTMLButtonElement {
  const node = element("button", "jupyter-button", element("i", `fa fa-${icon}`));
  node.addEventListener("click", act);
  return Object.assign(node, { title: label, ariaLabel: label });
}
