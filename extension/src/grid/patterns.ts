/** Patterns of paths, such as `*.mlp.up_proj` and `*:relu`, as workbench/rows/patterns.py has them. */
const OPERATION = /:[^.:]+$/;
const WILDCARD = /(\*+|\?|\[!?[\w-]+\])/;

export function namesOperation(text: string): boolean {
  return OPERATION.test(text);
}

function compile(pattern: string, star: string): RegExp {
  const parts = pattern.split(WILDCARD).map((part, at, all) => {
    if (at % 2 === 0) return part.replace(/[^\w]/g, (character) => `\\${character}`);
    if (part.startsWith("*")) return part.length > 1 || (at === 1 && !all[0]) ? ".*" : star;
    return part === "?" ? "[^.]" : part.replace("!", "^");
  });
  return new RegExp(`^${parts.join("")}${namesOperation(pattern) ? "(_\\d+)?" : ""}$`, "is");
}

/** The paths that a pattern stands for. Text without a wildcard stands for none. */
export function matching(pattern: string, paths: string[]): Set<string> {
  try {
    for (const star of WILDCARD.test(pattern) ? ["[^.]*", ".*"] : []) {
      const expression = compile(pattern, star);
      const found = paths.filter((path) => path && expression.test(path));
      if (found.length) return new Set(found);
    }
  } catch {
    // A range such as [9-0] matches nothing.
  }
  return new Set();
}
