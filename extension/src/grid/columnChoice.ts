/** The columns that the user has shown, hidden or resized. The browser remembers them. */
const KEY = "workbench:columns";
const VERSION = 1;

export interface ColumnChoice {
  /** A column that is not listed shows if there is room for it. */
  shown: Record<string, boolean>;
  widths: Record<string, number>;
}

type Stored = ColumnChoice & { version: number };
type Store = Pick<Storage, "getItem" | "setItem">;

export function noChoice(): ColumnChoice {
  return { shown: {}, widths: {} };
}

/** `store` is a function since a page that may not use `localStorage` throws on its very name. */
export function loadChoice(store: () => Store): ColumnChoice {
  try {
    const { version, shown, widths } = JSON.parse(store().getItem(KEY) ?? "{}") as Stored;
    if (version !== VERSION) return noChoice();
    return {
      shown: entriesThat(shown, (value) => typeof value === "boolean"),
      widths: entriesThat(widths, (value) => typeof value === "number" && value > 0),
    };
  } catch {
    return noChoice();
  }
}

export function saveChoice(store: () => Store, choice: ColumnChoice): void {
  try {
    store().setItem(KEY, JSON.stringify({ version: VERSION, ...choice }));
  } catch {
    // The choice still holds for this view.
  }
}

function entriesThat<T>(record: Record<string, T>, isValid: (value: unknown) => boolean) {
  return Object.fromEntries(Object.entries(record).filter(([, value]) => isValid(value)));
}
