/** Says that a screen has lost its kernel, and keeps all input from it meanwhile. */
import { element } from "../dom";

/** The line above a screen. While it has a text, the screen is inert. */
export class Banner {
  private readonly node = Object.assign(element("div", "wb-banner"), { role: "alert" });
  private state: "live" | "disconnected" | "ended" = "live";

  constructor(
    private readonly grid: HTMLElement,
    signal: AbortSignal,
  ) {
    signal.addEventListener("abort", () => this.node.remove());
  }

  get text(): string {
    if (this.state === "disconnected") return "The connection to the kernel is lost. Waiting…";
    // Any view but a cell's output asks for a new screen by itself.
    if (!this.grid.closest(".jp-OutputArea")) return "The kernel has stopped.";
    return "The kernel that had this model has stopped. To go on, run the cell again.";
  }

  set(state: Banner["state"]): void {
    if (this.state === "ended") return;
    this.state = state;
    this.draw();
  }

  /** A grid is drawn before it is inside its screen, so this is repeated whenever it is resized. */
  draw(): void {
    const screen = this.grid.closest<HTMLElement>(".wb-screen");
    if (!screen || (this.state === "live" && !screen.inert)) return;
    screen.inert = this.state !== "live";
    screen.classList.toggle("wb-ended", this.state === "ended");
    this.node.textContent = this.text;
    if (screen.inert) screen.before(this.node);
    else this.node.remove();
  }
}
