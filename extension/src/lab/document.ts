/** A model file as a document. Its kernel reads and writes it, so no weights pass through here. */
import { Dialog, type ISessionContext, showDialog, showErrorMessage } from "@jupyterlab/apputils";
import { PageConfig, PathExt } from "@jupyterlab/coreutils";
import { Context, type DocumentRegistry, DocumentWidget } from "@jupyterlab/docregistry";
import type { IRenderMimeRegistry } from "@jupyterlab/rendermime";
import type { Contents, Kernel } from "@jupyterlab/services";

import { type Draft, dropDraft, storedDraft, storeDraft } from "./drafts";
import { type ModelFile, withoutDeleting } from "./file";
import { request } from "./requests";
import { settings } from "./settings";
import { KernelView } from "./view";

/** What the kernel knows against writing the model over its file. */
interface SaveCheck {
  conflict: boolean;
  /** Why the edited model fails on its input, or empty. */
  problem: string;
}

/** By path: the input and data of a file that has just been made from a template. */
export const choices = new Map<string, object>();

const holdsWeights = (path: string) =>
  [".safetensors", ".onnx"].includes(PathExt.extname(path).toLowerCase());

/** Resolves to the chosen button. Enter and Escape cancel, which ends the save. */
async function confirmOverwriting(title: string, body: string, ...others: Dialog.IButton[]) {
  const overwrite = Dialog.warnButton({ label: "Overwrite", accept: true });
  const buttons = [Dialog.cancelButton(), ...others, overwrite];
  const { button } = await showDialog({ title, body, buttons, defaultButton: 0 });
  // By this name, JupyterLab takes it for the user's choice and not for a failure.
  if (!button.accept) throw Object.assign(new Error("Cancel"), { name: "ModalCancelError" });
  return button;
}

export class ModelDocument extends DocumentWidget<KernelView, ModelFile> {
  private kept: Draft;
  private file: string;
  private isClosing = false;
  private isSaving = false;

  constructor(
    context: DocumentRegistry.IContext<ModelFile>,
    rendermime: Promise<IRenderMimeRegistry>,
    dialogs: ISessionContext.IDialogs,
    private readonly contents: Contents.IManager,
  ) {
    const session = context.sessionContext;
    const opening = (kernel: Kernel.IKernelConnection) => this.opening(kernel);
    super({ context, content: new KernelView({ session, dialogs, rendermime, opening }) });
    this.file = this.onDisk(context.path);
    this.kept = storedDraft(this.file);
    context.model.write = (path) => this.write(path);
    context.pathChanged.connect(() => {
      dropDraft(this.file);
      this.file = this.onDisk(context.path);
      this.keep({});
      this.ask("move", { file: this.file }).catch(console.warn);
    }, this);
    context.disposed.connect(() => dropDraft(this.file));
    context.saveState.connect((_, state) => {
      this.isSaving = state === "started";
      this.markDirty();
    }, this);

    // JupyterLab asks this only before it autosaves or makes a checkpoint unasked. An edit is often
    // an experiment, so the file changes only when the user saves, and looking copies no gigabytes.
    Object.defineProperty(context, "canSave", { value: false });
    context.save = () => this.save();
    context.saveAs = () => withoutDeleting(contents, () => Context.prototype.saveAs.call(context));
    context.revert = () => this.revert();
  }

  override close(): void {
    if (this.isClosing) return;
    this.isClosing = true;
    // Where the file holds weights, JupyterLab's own question covers them.
    void (this.holdsWeights ? Promise.resolve(true) : this.offerWeights({ canCancel: true }))
      .then((goesOn) => goesOn && super.close())
      .catch((error: Error) => showErrorMessage("The weights were not saved", error))
      .finally(() => (this.isClosing = false));
  }

  private opening(kernel: Kernel.IKernelConnection): [string, object] {
    const { path } = this.context;
    kernel.registerCommTarget("workbench.document", (comm) => {
      comm.onMsg = ({ content }) => {
        this.keep(content.data);
        this.markDirty();
      };
    });
    const choice = choices.get(path);
    choices.delete(path);
    const { kept } = this;
    return ["open", { file: this.file, device: settings.device, choice, kept }];
  }

  private keep(news: Draft): void {
    this.kept = { ...this.kept, ...news };
    if (!this.context.isDisposed) storeDraft(this.file, this.kept);
  }

  /** A save goes on after the kernel has written, and until it ends the file must stay put. */
  private markDirty(): void {
    if (this.kept.dirty || !this.isSaving) this.context.model.dirty = !!this.kept.dirty;
  }

  /** The kernel judges conflicts: JupyterLab misses an older file, and a change before a reload. */
  private async save(): Promise<void> {
    // Without a working kernel, the save itself fails and says why.
    const check = await this.ask<SaveCheck>("check_save").catch(() => null);
    const name = `“${this.title.label}”`;
    if (check?.conflict) {
      const since = this.kept.dirty ? "these edits began" : "it was opened";
      const body = `${name} has changed on disk since ${since}. Overwrite it, or revert to it?`;
      const revert = Dialog.createButton({ label: "Revert", accept: true });
      if ((await confirmOverwriting("File Changed", body, revert)) === revert) return this.revert();
      await this.refreshFileInfo(); // Otherwise JupyterLab would ask again.
    }
    if (check?.problem) {
      const body = `The edited model fails on its input. ${check.problem} Overwrite ${name} anyway?`;
      await confirmOverwriting("Save a Broken Model?", body);
    }
    await Context.prototype.save.call(this.context);
  }

  private async revert(): Promise<void> {
    if (!this.holdsWeights) await this.offerWeights({ canCancel: false });
    await this.refreshFileInfo();
    this.keep({ dirty: (this.context.model.dirty = false) });
    await this.ask("revert").catch(console.warn);
  }

  /** For a model without content, JupyterLab's revert only reads the file's time of change. */
  private refreshFileInfo(): Promise<void> {
    return Context.prototype.revert.call(this.context);
  }

  private async write(path: string): Promise<void> {
    const isOwn = path === this.context.path;
    if (isOwn && this.kept.dirty) await this.keepFirstVersion().catch(console.warn);
    // JupyterLab closes this document once it has been saved as another.
    if (!isOwn && !holdsWeights(path)) {
      await this.offerWeights({ canCancel: false });
    }
    await this.ask("save", { file: this.onDisk(path) });
  }

  private async keepFirstVersion(): Promise<void> {
    if (!(await this.context.listCheckpoints()).length) await this.context.createCheckpoint();
  }

  /** Resolves to whether to go on. */
  async offerWeights({ canCancel }: { canCancel: boolean }): Promise<boolean> {
    if (!(this.kept.trained && settings.offerWeights && this.kernel)) return true;
    const [discard, save] = [
      Dialog.warnButton({ label: "Discard", accept: true }),
      Dialog.okButton({ label: "Save weights" }),
    ];
    const { button } = await showDialog({
      title: "Save the trained weights?",
      body: this.holdsWeights
        ? `“${this.title.label}” does not have them yet.`
        : `“${this.title.label}” holds none. They can go into a .safetensors file beside it.`,
      buttons: [...(canCancel ? [Dialog.cancelButton()] : []), discard, save],
    });
    // Where there is no going back, Escape takes the side that loses nothing.
    if (button === save || !(button.accept || canCancel)) {
      await (this.holdsWeights ? this.context.save() : this.ask("save_weights"));
    }
    return button.accept;
  }

  private get holdsWeights(): boolean {
    return holdsWeights(this.context.path);
  }

  private get kernel(): Kernel.IKernelConnection | null | undefined {
    return this.context.sessionContext.session?.kernel;
  }

  private async ask<Result = void>(name: string, args: object = {}): Promise<Result> {
    if (!this.kernel) throw new Error("The model has no kernel. Choose one, and try again.");
    return request<Result>(this.kernel, name, args);
  }

  private onDisk(path: string): string {
    // Where the page does not know the root, a kernel starts in its document's folder.
    const up = `${"../".repeat(this.context.localPath.split("/").length - 1)}.`;
    return `${PageConfig.getOption("serverRoot") || up}/${this.contents.localPath(path)}`;
  }
}
