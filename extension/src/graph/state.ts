/** What the user has chosen in a screen's graph. It outlasts the view, which a tab switch ends. */
import type { GridState } from "../commands";
import type { GraphNode } from "../protocol";

export class GraphState {
  /** Whether it is open, by the key of a row or the id of a repeat. */
  readonly chosen = new Map<string, boolean>();
  selected: string[] = [];
  /** The key of the row that the user last turned to in the grid, which must be seen. */
  revealed: string | undefined;
  colouring = "";
  showsMinor = false;
  private grid: GridState = { folded: [], opened: [], selected: [] };

  /** Takes over what has changed in the grid. Returns whether the diagram may be another now. */
  follow(grid: GridState): boolean {
    const [old, before] = [this.grid, this.summary()];
    const added = (now: string[], then: string[]) => now.filter((key) => !then.includes(key));
    const changes = [
      ...added(old.opened, grid.opened).map((key) => [key, undefined] as const),
      ...[...added(old.folded, grid.folded), ...added(grid.opened, old.opened)].map(
        (key) => [key, true] as const,
      ),
      ...added(grid.folded, old.folded).map((key) => [key, false] as const),
    ];
    for (const [key, isOpen] of changes) {
      if (this.chosen.get(key) === isOpen) continue; // The graph has asked for this itself.
      if (isOpen === undefined) this.chosen.delete(key);
      else this.chosen.set(key, isOpen);
      this.revealed = key;
    }
    if (grid.selected.join() !== this.selected.join()) {
      this.selected = grid.selected;
      this.revealed = grid.selected[0] ?? this.revealed;
    }
    this.grid = grid;
    return this.summary() !== before;
  }

  /** The positions of the revealed row's first call, and of the calls around that. */
  revealedIn(nodes: GraphNode[]): Set<number> {
    const found = new Set<number>();
    let at = nodes.findIndex((node) => node.key === this.revealed && isCall(node));
    for (; at >= 0; at = nodes[at]?.parent ?? -1) found.add(at);
    return found;
  }

  private summary(): string {
    return JSON.stringify([this.revealed, ...this.chosen]);
  }
}

/** The other nodes carry the key of a call that they belong to. */
export function isCall({ type }: GraphNode): boolean {
  return type === "row" || type === "operation" || type === "list";
}

const states = new WeakMap<Element, GraphState>();

export function stateOf(screen: Element): GraphState {
  const state = states.get(screen) ?? new GraphState();
  states.set(screen, state);
  return state;
}
