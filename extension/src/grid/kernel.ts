import type { AnyModel } from "@anywidget/types";

import type { Source } from "../commands";
import { randomId } from "../dom";
import type { Gestures, Refusal, Reply, Traits } from "./protocol";

const SELECTION_DELAY_MS = 100;
const REST_MS = 5000;

export interface KernelEvents {
  /** Whether any gesture is waiting for its answer. */
  busy(busy: boolean): void;
  /** A gesture wants these rows selected, and the user has not moved on since making it. */
  selected(keys: string[]): void;
}

/** One view's line to the kernel. */
export class Kernel {
  /** Messages go to every view, so each says which one it is for, or from. */
  readonly view = randomId();
  private readonly waiting = new Map<string, (reply: Reply) => void>();
  private selection: string[] | null = null;
  private timer = 0;
  private rest = 0;
  private moves = 0;

  constructor(
    private readonly model: AnyModel<Traits>,
    private readonly events: KernelEvents,
  ) {}

  /** Ask for all rows. This is also what fills the grid after a page reload. */
  hello(): void {
    this.model.send({ type: "hello" });
  }

  /** Resolves once the kernel has carried the gesture out, or with its reason for refusing. */
  async perform<Name extends keyof Gestures>(
    name: Name,
    args: Gestures[Name],
  ): Promise<Refusal | null> {
    const moves = this.moves;
    const { keys, refusal } = await this.request({ type: "gesture", name, arguments: args });
    if (keys.length && moves === this.moves) this.events.selected(keys);
    return refusal;
  }

  async source(what: Source): Promise<string> {
    const { text, refusal } = await this.request({ type: "ask", what });
    if (refusal) throw new Error(refusal.message);
    return text ?? "";
  }

  private async request(message: object): Promise<Reply> {
    this.flush();
    const id = randomId();
    clearTimeout(this.rest);
    this.model.send({ ...message, view: this.view, id });
    this.events.busy(true);
    const reply = await new Promise<Reply>((resolve) => this.waiting.set(id, resolve));
    this.waiting.delete(id);
    this.events.busy(this.waiting.size > 0);
    // The kernel may have left a check of a large model for when the user is not waiting.
    clearTimeout(this.rest);
    this.rest = setTimeout(() => this.model.send({ type: "idle" }), REST_MS);
    return reply;
  }

  dispose(): void {
    [this.timer, this.rest].forEach(clearTimeout);
  }

  replied(id: string, reply: Reply): void {
    this.waiting.get(id)?.(reply);
  }

  /** Held back briefly, so that a held arrow key does not have every row's charts drawn. */
  select(keys: string[], byUser: boolean): void {
    this.moves += Number(byUser);
    this.selection = keys;
    clearTimeout(this.timer);
    this.timer = setTimeout(() => this.flush(), SELECTION_DELAY_MS);
  }

  flush(): void {
    if (this.selection) this.model.send({ type: "select", view: this.view, keys: this.selection });
    this.selection = null;
  }
}
