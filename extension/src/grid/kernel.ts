import type { AnyModel } from "@anywidget/types";

import type { Gestures, Refusal, Traits } from "./protocol";

const SELECTION_DELAY_MS = 100;

/** One view's line to the kernel. */
export class Kernel {
  private readonly waiting = new Map<string, (refusal: Refusal | null) => void>();
  private selection: string[] | null = null;
  private timer = 0;

  constructor(private readonly model: AnyModel<Traits>) {}

  /** Ask for all rows. This is also what fills the grid after a page reload. */
  hello(): void {
    this.model.send({ type: "hello" });
  }

  /** Resolves once the kernel has carried the gesture out, or with its reason for refusing. */
  perform<Name extends keyof Gestures>(name: Name, args: Gestures[Name]): Promise<Refusal | null> {
    this.flush();
    // Replies go to every view, so the id must differ between views too.
    const id = Math.random().toString(36).slice(2);
    this.model.send({ type: "gesture", id, name, arguments: args });
    return new Promise((resolve) => this.waiting.set(id, resolve));
  }

  replied(id: string, refusal: Refusal | null): void {
    this.waiting.get(id)?.(refusal);
    this.waiting.delete(id);
  }

  /** Held back briefly, so that a held arrow key does not have every row's charts drawn. */
  select(keys: string[]): void {
    this.selection = keys;
    clearTimeout(this.timer);
    this.timer = setTimeout(() => this.flush(), SELECTION_DELAY_MS);
  }

  flush(): void {
    if (this.selection) this.model.send({ type: "select", keys: this.selection });
    this.selection = null;
  }
}
