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
  /** Whether it counts the rows below too. */
  total?: boolean;
  /** A histogram's heights, from 0 to 1. */
  bars?: number[];
  /** A bar's length, from 0 to 1. */
  level?: number;
}

/** What a check says of a row. */
export interface Mark {
  text: string;
  hint: string;
  tone: "error" | "warning" | "note" | "stale" | "pass" | "fail" | "skip";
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
  input?: Figure;
  output?: Figure;
  flops?: Figure;
  memory?: Figure;
  activation?: Figure;
  gradient?: Figure;
  /** How many axes its input has. */
  rank?: number;
  problem?: string | null;
  /** The label of the edit that mends the problem. */
  fix?: string | null;
  /** Its findings, and how it did in the last gradient or parity check. */
  badges?: Mark[] | null;
  verdict?: Mark | null;
  /** In a graph: whether it feeds the selected row, or is fed by it. */
  link?: "feeds" | "fed" | null;
  /** The columns that the last edit changed, and whether it changed any row below this one. */
  changed?: string[];
  changedInside?: boolean;
}

export interface Kind {
  name: string;
  detail: string;
  family: string;
  help: string;
  options: string[];
  /** An option without one is required. */
  defaults: Record<string, string | undefined>;
  example: string;
  /** The option that a new row takes from its input. */
  inferred: string | null;
  /** How many axes its usual input has. */
  rank: number;
}

export interface Place {
  where: "before" | "after" | "into";
  anchor: string;
}

export interface Gestures {
  /**
   * With a `place`, a row that the model does not have yet is added there under this key.
   * The `others` take the module and the options too. Without `follow`, no further row changes.
   */
  edit: { key: string; cells: Cells; place?: Place; others: string[]; follow: boolean };
  fix: Record<string, never>;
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
  train: Record<string, never>;
  diagnose: Record<string, never>;
  findings: Record<string, never>;
}

export interface Refusal {
  message: string;
  column: string | null;
  /** Text to offer in the options cell, when a newly typed module needs some. */
  options?: string;
  /** The label of an offer to make the edit again without `follow`. */
  alone?: string;
}

export interface Reply {
  /** The rows to select now. */
  keys: string[];
  refusal: Refusal | null;
  /** The source that was asked for. */
  text?: string;
}

export type KernelMessage =
  | { type: "rows"; changed: Row[]; order: string[] | null }
  | { type: "select"; keys: string[]; source: string | null }
  | ({ type: "reply"; id: string } & Reply)
  | { type: "add" | "kinds" };

export type Figures = "shapes" | "gradients";

export interface Traits {
  figures: Figures;
  kinds: Kind[];
  filter: string;
  /** Whether the model changed after the activations and gradients were measured. */
  stale: boolean;
  /** If there are any, the only columns to show, with their titles. */
  headers: Record<string, string>;
  editable: boolean;
}
