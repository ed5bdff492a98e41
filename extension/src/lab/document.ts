/** A model file as a document. Its kernel reads and writes it, so no weights pass through here. */
import { Dialog, type ISessionContext, showDialog, showErrorMessage } from "@jupyterlab/apputils";
import { PageConfig, PathExt } from "@jupyterlab/coreutils";
import { type DocumentRegistry, DocumentWidget } from "@jupyterlab/docregistry";
import type { IRenderMimeRegistry } from "@jupyterlab/rendermime";
import type { Contents, Kernel } from "@jupyterlab/services";

import { type ModelFile, withoutDeleting } from "./file";
import { request } from "./requests";
import { settings } from "./settings";
import { KernelView } from "./view";

type Context = DocumentRegistry.IContext<ModelFile>;

/** The kernel's last report. The rest of it is the unsaved edits, which only a kernel reads. */
interface Kept {
  dirty?: boolean;
  /** Whether it has weights that no file has. */
  trained?: boolean;
  /** Whether the file has changed on disk without JupyterLab's knowing. */
  conflict?: boolean;
}

/** By path: the input and data of a file that has just been made from a template. */
export const choices = new Map<string, object>();

const holdsWeights = (path: string) =>
  [".safetensors", ".onnx"].includes(PathExt.extname(path).toLowerCase());

export class ModelDocument extends DocumentWidget<KernelView, ModelFile> {
  private kept: Kept = {};
  private isClosing = false;
  private isSaving = false;

  constructor(
    context: Context,
    rendermime: Promise<IRenderMimeRegistry>,
    dialogs: ISessionContext.IDialogs,
    private readonly contents: Contents.IManager,
  ) {
    const session = context.sessionContext;
    const opening = (kernel: Kernel.IKernelConnection) => this.opening(kernel);
    super({ context, content: new KernelView({ session, dialogs, rendermime, opening }) });
    context.model.write = (path) => this.write(path);
    context.pathChanged.connect(() => {
      this.ask("move", { file: this.onDisk(context.path) }).catch(console.warn);
    }, this);
    context.saveState.connect((_, state) => {
      this.isSaving = state === "started";
      this.markDirty();
    }, this);

    // A context tells a model without content of neither of these.
    const [revert, checkpoint] = [
      context.revert.bind(context),
      context.createCheckpoint.bind(context),
    ];
    context.revert = async () => {
      if (!this.holdsWeights) await this.offerWeights({ canCancel: false });
      await revert();
      this.kept = { ...this.kept, dirty: (context.model.dirty = false) };
      await this.ask("revert").catch(console.warn);
    };
    const saveAs = context.saveAs.bind(context);
    context.saveAs = () => withoutDeleting(contents, saveAs);
    // Just looking at a file must not copy its gigabytes. The first save makes up for it.
    context.createCheckpoint = () =>
      session.isReady ? checkpoint() : Promise.resolve({ id: "", last_modified: "" });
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
        this.kept = { ...this.kept, ...content.data };
        this.markDirty();
      };
    });
    const choice = choices.get(path);
    choices.delete(path);
    const { kept } = this;
    return ["open", { file: this.onDisk(path), device: settings.device, choice, kept }];
  }

  /** A save goes on after the kernel has written, and until it ends the file must stay put. */
  private markDirty(): void {
    if (this.kept.dirty || !this.isSaving) this.context.model.dirty = !!this.kept.dirty;
  }

  private async write(path: string): Promise<void> {
    const isOwn = path === this.context.path;
    if (isOwn && this.kept.conflict) await this.confirmOverwriting();
    if (isOwn && this.kept.dirty) await this.keepFirstVersion().catch(console.warn);
    // JupyterLab closes this document once it has been saved as another.
    if (!isOwn && !holdsWeights(path)) {
      await this.offerWeights({ canCancel: false });
    }
    await this.ask("save", { file: this.onDisk(path) });
  }

  private async confirmOverwriting(): Promise<void> {
    const { button } = await showDialog({
      title: "File Changed",
      body: `“${this.title.label}” has changed on disk since these edits began. Overwrite it?`,
      buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: "Overwrite", accept: true })],
    });
    // By this name, a context takes it for the user's choice and not for a failure.
    if (!button.accept) throw Object.assign(new Error("Cancel"), { name: "ModalCancelError" });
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

  private async ask(name: string, args: object = {}): Promise<void> {
    if (!this.kernel) throw new Error("The model has no kernel. Choose one, and try again.");
    await request(this.kernel, name, args);
  }

  private onDisk(path: string): string {
    // Where the page does not know the root, a kernel starts in its document's folder.
    const up = `${"../".repeat(this.context.localPath.split("/").length - 1)}.`;
    return `${PageConfig.getOption("serverRoot") || up}/${this.contents.localPath(path)}`;
  }
}
