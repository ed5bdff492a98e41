/** Sends a grid's messages to the kernel, and matches the kernel's replies to them. */
import { randomId } from "../dom";
import type {
  GestureMessage,
  GridMessage,
  RefusalInfo,
  Reply,
  SourceKind,
  SourceRequest,
} from "../protocol";

const SELECTION_DELAY_MS = 100;
const IDLE_DELAY_MS = 5000;
const NO_REPLY = "The connection was lost before the kernel answered.";

type GestureName = GestureMessage["name"];
type GestureArguments<Name extends GestureName> = (GestureMessage & { name: Name })["arguments"];

export interface KernelEvents {
  /** Reports whether any request is waiting for its reply. */
  busy(busy: boolean): void;
  /** A gesture wants these rows selected, and the user has not selected others since. */
  selected(keys: string[]): void;
  /** Reports whether the kernel has yet to see the selection, so that its form is of other rows. */
  behind(isBehind: boolean): void;
  /** A request will get no reply, for this reason. */
  lost(reason: string): void;
}

/** One view's connection to the kernel. */
export class KernelConnection {
  /** Every view of a widget gets every message, so messages name the view that they concern. */
  readonly view = randomId();
  private readonly waiting = new Map<string, (reply: Reply) => void>();
  /** The revision of the rows that this view shows. */
  seen = 0;
  /** The requests that were sent before the last `hello`, and so are answered before it. */
  private beforeHello: string[] = [];
  /** Why the kernel takes no more messages, once it does not. */
  private endedBy: string | null = null;
  /** This view's last selection, until the kernel has acknowledged it. */
  private lastSelection: string | null = null;
  private unsentSelection: string[] | null = null;
  private selectionTimer?: ReturnType<typeof setTimeout>;
  private idleTimer?: ReturnType<typeof setTimeout>;
  private userSelections = 0;

  constructor(
    private readonly transmit: (message: GridMessage) => void,
    private readonly events: KernelEvents,
  ) {}

  /** Asks for all rows, at first and whenever a lost connection has come back. */
  hello(): void {
    this.beforeHello = [...this.waiting.keys()];
    this.send({ type: "hello" });
  }

  /** The kernel has answered `hello`. What it left unanswered before that has been lost. */
  welcomed(): void {
    this.giveUp(this.beforeHello.splice(0), NO_REPLY);
  }

  /** The kernel is gone for good. Every request is refused from now on. */
  end(reason: string): void {
    this.endedBy = reason;
    this.giveUp([...this.waiting.keys()], reason);
  }

  /** Resolves to null once the kernel has carried the gesture out, or else to its refusal. */
  async perform<Name extends GestureName>(
    name: Name,
    args: GestureArguments<Name>,
  ): Promise<RefusalInfo | null> {
    const { userSelections: selections, view, seen } = this;
    const gesture = { type: "gesture", id: randomId(), view, seen, name, arguments: args };
    // The signature ties the arguments to the name, which tsc cannot see inside the function.
    const { keys, refusal } = await this.request(gesture as GestureMessage);
    if (keys.length && selections === this.userSelections) this.events.selected(keys);
    return refusal;
  }

  async source(what: SourceKind): Promise<string> {
    const reply = await this.request({ type: "ask", id: randomId(), view: this.view, what });
    if (reply.refusal) throw new Error(reply.refusal.message);
    return reply.text ?? "";
  }

  receive(reply: Reply): void {
    this.waiting.get(reply.id)?.(reply);
  }

  /** Sends the selection after a short delay, so that holding an arrow key draws no charts. */
  select(keys: string[], byUser: boolean): void {
    this.userSelections += Number(byUser);
    this.unsentSelection = keys;
    this.lastSelection = keys.join();
    this.events.behind(true);
    clearTimeout(this.selectionTimer);
    this.selectionTimer = setTimeout(() => this.flushSelection(), SELECTION_DELAY_MS);
  }

  /** The kernel has sent back a selection that this view made. */
  acknowledged(keys: string[]): void {
    if (keys.join() !== this.lastSelection) return;
    this.lastSelection = null;
    this.events.behind(false);
  }

  /** Sends a selection that came from elsewhere back, if an older one of this view is under way. */
  confirmSelection(keys: string[]): void {
    if (this.lastSelection !== null) this.select(keys, false);
  }

  flushSelection(): void {
    const keys = this.unsentSelection;
    if (keys) this.send({ type: "select", view: this.view, keys });
    this.unsentSelection = null;
  }

  dispose(): void {
    clearTimeout(this.selectionTimer);
    clearTimeout(this.idleTimer);
  }

  private send(message: GridMessage): void {
    if (this.endedBy === null) this.transmit(message);
  }

  private giveUp(ids: string[], message: string): void {
    for (const id of ids.filter((each) => this.waiting.has(each))) {
      this.receive({ type: "reply", id, keys: [], refusal: { message, column: null } });
      if (this.endedBy === null) this.events.lost(message);
    }
  }

  private async request(message: GestureMessage | SourceRequest): Promise<Reply> {
    this.flushSelection();
    clearTimeout(this.idleTimer);
    const answer = new Promise<Reply>((resolve) => this.waiting.set(message.id, resolve));
    this.send(message);
    if (this.endedBy !== null) this.giveUp([message.id], this.endedBy);
    this.events.busy(true);
    const reply = await answer;
    this.waiting.delete(message.id);
    this.events.busy(this.waiting.size > 0);
    // On a large model, the kernel puts some checks off until the user pauses.
    clearTimeout(this.idleTimer);
    this.idleTimer = setTimeout(() => this.send({ type: "idle" }), IDLE_DELAY_MS);
    return reply;
  }
}
