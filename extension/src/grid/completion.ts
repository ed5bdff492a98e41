/** Completion of kinds and option names, as pure functions of the text before the caret. */
import type { Kind } from "./protocol";

export interface Completion {
  label: string;
  detail: string;
  /** What replaces the text from `start` to the caret. */
  insert: string;
  start: number;
  /** Whether Enter takes it without the user having chosen it. */
  obvious: boolean;
}

export type Completer = (beforeCaret: string, whole: string) => Completion[];

/** Kinds whose name or class name holds the text: exact first, then by prefix, then the rest. */
export function completeKinds(kinds: Kind[], text: string, axes: number): Completion[] {
  const typed = text.trimStart().toLowerCase();
  const rank = ({ name, detail }: Kind): number => {
    const [own, prefix] = [name.toLowerCase(), /^\w+\./.exec(name)?.[0]];
    // A family with a prefix has namesakes of many kinds, so it waits to be asked for.
    if (prefix && !typed.startsWith(prefix.slice(0, 3))) return Infinity;
    const spellings = [own, detail.toLowerCase()];
    if (spellings.includes(typed)) return 0;
    if (own.startsWith(typed)) return 1;
    if (spellings.some((spelling) => spelling.startsWith(typed))) return 2;
    return spellings.some((spelling) => spelling.includes(typed)) ? 3 : Infinity;
  };
  // Of conv1d, conv2d and conv3d, the one that suits the row's input comes first.
  const misfit = (kind: Kind) => Number(/\dd$/.test(kind.name) && kind.rank !== axes);
  return kinds
    .filter((kind) => rank(kind) < Infinity)
    .sort((a, b) => rank(a) - rank(b) || misfit(a) - misfit(b))
    .map((kind) => ({
      label: kind.name,
      detail: kind.detail,
      insert: kind.name,
      start: 0,
      obvious: typed !== "" && rank(kind) < 3,
    }));
}

/**
 * The options that are not yet given, where the caret is at the start of one.
 * The one that is `inferred` is offered only to a user who begins to type it.
 */
export function completeOptions(
  names: string[],
  beforeCaret: string,
  whole: string,
  inferred?: string | null,
): Completion[] {
  // Commas inside quotes and brackets do not start an option.
  const flat = beforeCaret.replace(/'[^']*'|"[^"]*"|\([^()]*\)|\[[^[\]]*\]/g, "0");
  const word = /(?:^|,)\s*([A-Za-z_]\w*)?$/.exec(flat);
  if (!word || /['"([{]/.test(flat)) return [];
  const typed = word[1] ?? "";
  const given = new Set([...whole.matchAll(/(\w+)\s*=/g)].map((match) => match[1]));
  const positional = flat
    .split(",")
    .slice(0, -1)
    .filter((part) => !part.includes("=")).length;
  return names
    .slice(positional)
    .filter((name) => name.startsWith(typed.toLowerCase()) && !given.has(name))
    .filter((name) => typed !== "" || name !== inferred)
    .map((name) => ({
      label: name,
      detail: "",
      insert: `${name}=`,
      start: beforeCaret.length - typed.length,
      obvious: false,
    }));
}
