/** Completion of kinds and option names, and the search for kinds, as pure functions of text. */
import type { KindInfo } from "../protocol";

export interface Completion {
  label: string;
  detail: string;
  /** What replaces the text from `start` to the caret. */
  insert: string;
  start: number;
  /** Whether Enter accepts it even if the user has not highlighted it. */
  preselected: boolean;
}

export type Completer = (beforeCaret: string, whole: string) => Completion[];

/** A sort key by which, of conv1d, conv2d and conv3d, the one that suits the input comes first. */
function misfit(inputRanks: number[]): (kind: KindInfo) => number {
  return ({ ranks }) => {
    const at = ranks.length ? inputRanks.findIndex((each) => ranks.includes(each)) : 0;
    return at < 0 ? inputRanks.length : at;
  };
}

/**
 * The kinds whose name or class name contains the text: exact matches, prefixes, then others.
 * `inputRanks` has the numbers of dimensions that the row may get, the likeliest first.
 */
export function completeKinds(kinds: KindInfo[], text: string, inputRanks: number[]): Completion[] {
  const typed = text.trimStart().toLowerCase();
  const rank = ({ name, className }: KindInfo): number => {
    const [own, prefix] = [name.toLowerCase(), /^\w+\./.exec(name)?.[0]];
    // Prefixed kinds, such as onnx.relu, repeat common names, so they match only by their prefix.
    if (prefix && !typed.startsWith(prefix.slice(0, 3))) return Infinity;
    const spellings = [own, className.toLowerCase()];
    if (spellings.includes(typed)) return 0;
    if (own.startsWith(typed)) return 1;
    if (spellings.some((spelling) => spelling.startsWith(typed))) return 2;
    return spellings.some((spelling) => spelling.includes(typed)) ? 3 : Infinity;
  };
  const wrongRank = misfit(inputRanks);
  return kinds
    .filter((kind) => rank(kind) < Infinity)
    .sort((a, b) => rank(a) - rank(b) || wrongRank(a) - wrongRank(b))
    .map((kind) => ({
      label: kind.name,
      detail: kind.className,
      insert: kind.name,
      start: 0,
      preselected: typed !== "" && rank(kind) < 3,
    }));
}

/**
 * The options that are not yet given, if the caret is where an option's name can be.
 * The `inferred` option is offered only once the user begins to type it.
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
      preselected: false,
    }));
}

/** The palette's search, grouped by family. Matches in a name come before those in other text. */
export function searchKinds(kinds: KindInfo[], text: string, inputRanks: number[]): KindInfo[][] {
  const words = text.toLowerCase().split(/\s+/).filter(Boolean);
  const rank = ({ name, className, family, options, help }: KindInfo): number => {
    if (words.length === 1 && [name, className.toLowerCase()].includes(words[0] ?? "")) return 0;
    const texts = [`${name} ${className}`, `${name} ${className} ${family}`];
    texts.push(`${texts[1]} ${options.join(" ")} ${help}`);
    const at = texts.findIndex((each) => words.every((word) => each.toLowerCase().includes(word)));
    return at < 0 ? Infinity : at + 1;
  };
  const found = kinds.filter((kind) => rank(kind) < Infinity);
  const wrongRank = misfit(inputRanks);
  found.sort(
    (a, b) => rank(a) - rank(b) || a.family.localeCompare(b.family) || wrongRank(a) - wrongRank(b),
  );
  const families = new Set(found.map(({ family }) => family));
  return [...families].map((family) => found.filter((kind) => kind.family === family));
}
