/** Unfolding rows into their operations. The kernel lists them, and knows which are on show. */
import type { RowRecord } from "../protocol";
import type { KernelConnection } from "./kernel";
import { namesOperation } from "./patterns";
import { isOperation, type Rows } from "./rows";
import type { GridView } from "./view";

const NONE = "Only a row with a forward of its own has operations, once the model has an input.";

/** How many of the rows that can have operations show them, or null if there is no such row. */
export function unfoldedShare(rows: Rows): "none" | "some" | "all" | null {
  const has = (state: RowRecord["operations"]) => rows.all.some((row) => row.operations === state);
  if (has("unfolded")) return has("folded") ? "some" : "all";
  return has("folded") ? "none" : null;
}

export class Unfolding {
  constructor(
    private readonly view: GridView,
    private readonly kernel: KernelConnection,
  ) {}

  /** Folds or unfolds a row. One that has no children has only its operations to show. */
  toggleRow(key: string): void {
    if (this.view.tree.rows.hasOnlyOperations(key)) void this.toggleOperations([key]);
    else this.view.toggle(key);
  }

  /** Folds or unfolds rows for another part of the screen, such as the graph. */
  setFolded(keys: string[], isFolded: boolean): void {
    const { tree } = this.view;
    const owners = keys.filter((key) => tree.rows.hasOnlyOperations(key));
    for (const key of keys) if (!owners.includes(key)) tree.setFolded(key, isFolded);
    this.view.draw();
    if (owners.length) void this.kernel.perform("operations", { owners, show: !isFolded });
  }

  /** An operation stands for its owner. All of the rows go the way of the first. */
  async toggleOperations(keys: string[]): Promise<void> {
    const { tree } = this.view;
    const ownerOf = (key: string) =>
      isOperation(tree.rows.get(key)) ? [...tree.rows.ancestors(key)][0] : tree.rows.get(key);
    const rows = keys.flatMap((key) => ownerOf(key) ?? []).filter((row) => row.operations);
    const [first, owners] = [rows[0], rows.map(({ key }) => key)];
    if (!first) return this.view.refuse(NONE);
    const show = first.operations === "folded";
    if (!show && this.view.selected.some((key) => isOperation(tree.rows.get(key))))
      this.view.moveTo(first.key);
    if ((await this.kernel.perform("operations", { owners, show })) || !show) return;
    for (const key of owners) tree.showOperations(key);
    this.view.draw();
  }

  toggleAll(): void {
    const share = unfoldedShare(this.view.tree.rows);
    if (share) void this.kernel.perform("operations", { owners: null, show: share !== "all" });
    else this.view.refuse(NONE);
  }

  /** A filter that asks for operations, as `*:relu` does, must have all of them to search. */
  followFilter(before: string, now: string): void {
    const asks = (text: string) => text.split(/\s+/).some(namesOperation);
    const share = unfoldedShare(this.view.tree.rows);
    if (asks(now) && !asks(before) && share && share !== "all") this.toggleAll();
  }

  /** Selects rows as the user's own choice. Only the kernel can show a hidden operation. */
  select(keys: string[]): void {
    const hidden = keys.find((key) => !this.view.tree.rows.get(key));
    if (hidden) void this.kernel.perform("locate", { key: hidden });
    else this.view.jumpTo(...keys);
  }
}
