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

type GestureName = GestureMessage["name"];
type GestureArguments<Name extends GestureName> = (GestureMessage & { name: Name })["arguments"];

export interface KernelEvents {
  /** Reports whether any request is waiting for its reply. */
  busy(busy: boolean): void;
  /** A gesture wants these rows selected, and the user has not selected others since. */
  selected(keys: string[]): void;
}

/** One view's connection to the kernel. */
export class KernelConnection {
  /** Every view of a widget gets every message, so messages name the view that they concern. */
  readonly view = randomId();
  private readonly waiting = new Map<string, (reply: Reply) => void>();
  private unsentSelection: string[] | null = null;
  private selectionTimer?: ReturnType<typeof setTimeout>;
  private idleTimer?: ReturnType<typeof setTimeout>;
  private userSelections = 0;

  constructor(
    private readonly send: (message: GridMessage) => void,
    private readonly events: KernelEvents,
  ) {}

  /** Asks for all rows. This is also what fills the grid after a page reload. */
  hello(): void {
    this.send({ type: "hello" });
  }

  /** Resolves to null once the kernel has carried the gesture out, or else to its refusal. */
  async perform<Name extends GestureName>(
    name: Name,
    args: GestureArguments<Name>,
  ): Promise<RefusalInfo | null> {
    const selections = this.userSelections;
    const gesture = { type: "gesture", id: randomId(), view: this.view, name, arguments: args };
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
    clearTimeout(this.selectionTimer);
    this.selectionTimer = setTimeout(() => this.flushSelection(), SELECTION_DELAY_MS);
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

  private async request(message: GestureMessage | SourceRequest): Promise<Reply> {
    this.flushSelection();
    clearTimeout(this.idleTimer);
    this.send(message);
    this.events.busy(true);
    const reply = await new Promise<Reply>((resolve) => this.waiting.set(message.id, resolve));
    this.waiting.delete(message.id);
    this.events.busy(this.waiting.size > 0);
    // On a large model, the kernel puts some checks off until the user pauses.
    clearTimeout(this.idleTimer);
    this.idleTimer = setTimeout(() => this.send({ type: "idle" }), IDLE_DELAY_MS);
    return reply;
  }
}
