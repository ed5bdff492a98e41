/** Shows pieces of source as plain text, each with a button that copies it. */
import type { RenderProps } from "@anywidget/types";

import { element } from "../dom";
import { listen } from "../listen";
import type { CodeListing, CodeTraits } from "../protocol";

const COPIED_MS = 1500;

/** One listing, with its title and its Copy button. */
class Pane {
  private readonly code = element("pre");
  private readonly call = element("span");
  private readonly note = element("div", "wb-note");
  private readonly button = element("button", "wb-offer", "Copy");
  readonly node: HTMLElement;

  constructor({ title }: CodeListing) {
    const head = element("header", "", element("b", "", title), this.call);
    head.append(this.button);
    this.node = element("section", "", head, this.note, this.code);
    this.node.ariaLabel = title;
    this.code.tabIndex = 0; // So that the keyboard can scroll it.
    this.button.addEventListener("click", () => void this.copy());
  }

  show({ call, code, note }: CodeListing): void {
    this.call.textContent = call;
    if (this.code.textContent !== code) this.code.textContent = code;
    this.note.textContent = note;
    this.code.hidden = this.button.hidden = !code;
  }

  private async copy(): Promise<void> {
    try {
      await navigator.clipboard.writeText(this.code.textContent);
      this.button.textContent = "Copied";
    } catch {
      // A page that is served over plain HTTP has no clipboard to write to.
      getSelection()?.selectAllChildren(this.code);
      this.button.textContent = "Press Ctrl+C";
    }
    setTimeout(() => (this.button.textContent = "Copy"), COPIED_MS);
  }
}

function render({ model, el, signal }: RenderProps<CodeTraits>): void {
  // The last two classes keep MathJax away from dollar signs.
  const root = el.appendChild(element("div", "wb-listings tex2jax_ignore mathjax_ignore"));
  // Panes are reused after an edit, so that they keep their focus and scroll position.
  const panes: Pane[] = [];

  function draw(): void {
    const listings = model.get("listings");
    for (const pane of panes.splice(listings.length)) pane.node.remove();
    listings.forEach((listing, index) => {
      const pane = (panes[index] ??= new Pane(listing));
      if (!pane.node.parentNode) root.append(pane.node);
      pane.show(listing);
    });
  }

  listen(model, "change:listings", draw, signal);
  draw();
}

export default { render };
