/** How JupyterLab's commands reach a grid, which is another bundle: as an event on its element. */

export const COMMAND_EVENT = "workbench:command";

export type Verb =
  | "add"
  | "kinds"
  | "duplicate"
  | "wrap"
  | "remove"
  | "indent"
  | "outdent"
  | "up"
  | "down"
  | "fix"
  | "undo"
  | "redo"
  | "run"
  | "train"
  | "diagnose";

/** The edits so far, or the whole model, as Python. */
export type Source = "script" | "python";

export type Command = { verb: Verb } | { source: Source; answer: (text: Promise<string>) => void };
