/** Keeps a document's unsaved edits in the browser tab, for a reload that finds the kernel gone. */

/** The kernel's last report. The rest of it is the unsaved edits, which only a kernel reads. */
export interface Draft {
  dirty?: boolean;
  /** Whether the model has weights that no file has. */
  trained?: boolean;
}

const key = (file: string) => `workbench-draft:${file}`;

export const storedDraft = (file: string) =>
  JSON.parse(sessionStorage.getItem(key(file)) ?? "{}") as Draft;

export function dropDraft(file: string): void {
  sessionStorage.removeItem(key(file));
}

export function storeDraft(file: string, draft: Draft): void {
  dropDraft(file);
  try {
    if (draft.dirty || draft.trained) sessionStorage.setItem(key(file), JSON.stringify(draft));
  } catch (error) {
    console.warn(error); // It is over the browser's quota. The page and the kernel still have it.
  }
}
