/** What the grid and the kernel say to each other. The grid knows nothing of kinds or torch. */

export const EDITABLE = ["depth", "module", "name", "options"] as const;
export type Column = (typeof EDITABLE)[number];
export type Cells = Partial<Record<Column, string>>;

export function isEditable(column: string | null | undefined): column is Column {
  return EDITABLE.some((editable) => editable === column);
}

/** A read-only cell. When it is `absent`, its text says why there is no figure. */
export interface Figure {
  text: string;
  hint: string;
  absent?: boolean;
  alarm?: boolean;
  /** A histogram's heights, from 0 to 1. */
  bars?: number[];
  /** A bar's length, from 0 to 1. */
  level?: number;
}

export interface Row {
  /** Stays with the row when its path changes. */
  key: string;
  path: string;
  depth: number;
  module: string;
  label: string;
  name: string;
  options: string;
  /** For completion, where the module is no kind. */
  optionNames: string[];
  foreign: boolean;
  container: boolean;
  parms?: Figure;
  buffers?: Figure;
  output?: Figure;
  activation?: Figure;
  gradient?: Figure;
  /** How many axes its input has. */
  rank?: number;
  problem?: string | null;
  /** Whether the model was edited after the activation and gradient were measured. */
  stale?: boolean;
}

export interface Kind {
  name: string;
  detail: string;
  options: string[];
  /** How many axes its usual input has. */
  rank: number;
}

export interface Place {
  where: "before" | "after" | "into";
  anchor: string;
}

export interface Gestures {
  /** With a `place`, a row that the model does not have yet is added there under this key. */
  edit: { key: string; cells: Cells; place?: Place };
  remove: { keys: string[] };
  duplicate: { keys: string[] };
  wrap: { keys: string[] };
  indent: { keys: string[] };
  outdent: { keys: string[] };
  shift: { keys: string[]; by: -1 | 1 };
  move: Place & { keys: string[] };
  copy: { keys: string[]; text: string };
  paste: Place & { text: string; onto_root: boolean };
  undo: Record<string, never>;
  redo: Record<string, never>;
  run: Record<string, never>;
}

export interface Refusal {
  message: string;
  column: string | null;
  /** Text to offer in the options cell, when a newly typed module needs some. */
  options?: string;
}

export interface Reply {
  /** The rows to select now. */
  keys: string[];
  refusal: Refusal | null;
}

export type KernelMessage =
  | { type: "rows"; changed: Row[]; order: string[] | null }
  | { type: "select"; keys: string[]; source: string | null }
  | ({ type: "reply"; id: string } & Reply)
  | { type: "add" };

export interface Traits {
  kinds: Kind[];
  filter: string;
}
