/** Keeps a document's unsaved edits in the browser tab, for a reload that finds the kernel gone. */
import type { DocumentState } from "../protocol";

const key = (file: string) => `workbench-draft:${file}`;

export const storedDraft = (file: string) =>
  JSON.parse(sessionStorage.getItem(key(file)) ?? "{}") as DocumentState;

export function dropDraft(file: string): void {
  sessionStorage.removeItem(key(file));
}

export function storeDraft(file: string, draft: DocumentState): void {
  dropDraft(file);
  try {
    if (draft.dirty || draft.trained) sessionStorage.setItem(key(file), JSON.stringify(draft));
  } catch (error) {
    console.warn(error); // It is over the browser's quota. The page and the kernel still have it.
  }
}
