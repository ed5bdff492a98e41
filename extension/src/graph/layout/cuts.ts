/** What it costs to break a diagram between two boxes. */
import { boxesIn, type Diagram, isBox, type Item } from "../diagram";

/** For each box, the number of frames that a break after it would split. A repeat stays whole. */
export function splitFrames({ items, boxes }: Diagram): number[] {
  const counts = boxes.map(() => 0);
  const visit = (item: Item) => {
    if (isBox(item)) return;
    const cost = item.repeat && !item.repeat.isUnrolled ? Infinity : 1;
    for (const { index } of boxesIn(item).slice(0, -1)) counts[index] = (counts[index] ?? 0) + cost;
    item.items.forEach(visit);
  };
  items.forEach(visit);
  return counts;
}

/** For each box, the number of tensors that a break after it would have to carry over. */
export function carriedTensors({ boxes }: Diagram): number[] {
  const lastUse = new Map(boxes.flatMap((box) => box.sources.map((s) => [s.index, box.index])));
  const changes = boxes.map(() => 0);
  for (const [source, target] of lastUse) {
    changes[source] = (changes[source] ?? 0) + 1;
    changes[target] = (changes[target] ?? 0) - 1;
  }
  let carried = 0;
  return changes.map((change) => (carried += change));
}
