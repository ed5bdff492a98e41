/** Adds the ARIA attributes of a tree, which AG Grid's community edition does not support. */
import type { Tree } from "./tree";

export function describeTree(body: HTMLElement, tree: Tree, signal: AbortSignal): void {
  function describe(): void {
    const grid = body.querySelector("[role=grid], [role=treegrid]");
    if (grid) Object.assign(grid, { role: "treegrid", ariaLabel: "The model's rows" });
    for (const row of body.querySelectorAll("[role=row][row-index]")) {
      const line = tree.lines[Number(row.getAttribute("row-index"))];
      row.ariaLevel = line ? String(tree.ranking ? 1 : line.row.depth + 1) : null;
      row.ariaExpanded = line?.fold ? String(line.fold === "open") : null;
    }
  }

  const observer = new MutationObserver(describe);
  observer.observe(body, { childList: true, subtree: true });
  signal.addEventListener("abort", () => observer.disconnect());
}
