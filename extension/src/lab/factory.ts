/** Registers model files with JupyterLab, and opens each on a kernel of its own. */
import type { WidgetManager, WidgetRenderer } from "@jupyter-widgets/jupyterlab-manager";
import type { ILayoutRestorer, JupyterFrontEnd } from "@jupyterlab/application";
import { type ISessionContext, Toolbar, WidgetTracker } from "@jupyterlab/apputils";
import { ABCWidgetFactory, type DocumentRegistry } from "@jupyterlab/docregistry";
import type { INotebookModel } from "@jupyterlab/notebook";
import type { IRenderMimeRegistry } from "@jupyterlab/rendermime";
import {
  type LabIcon,
  pythonIcon,
  refreshIcon,
  saveIcon,
  Toolbar as Bar,
  ToolbarButton,
} from "@jupyterlab/ui-components";

import { EXPORT } from "./commands";
import { ModelDocument } from "./document";
import { MODEL, modelFactory, type ModelFile, saveThroughKernels } from "./file";
import { icon } from "./icon";
import { settings } from "./settings";

export const FACTORY = "Workbench";

// The widget manager sends no signal when its restore fails, so the wait has a limit.
const RESTORE_TIMEOUT_MS = 20_000;

const FILE_TYPES: Partial<DocumentRegistry.IFileType>[] = [
  { name: "workbench-model", displayName: "Model", extensions: [".model.csv"] },
  {
    name: "safetensors",
    displayName: "Safetensors",
    extensions: [".safetensors"],
    fileFormat: "base64",
  },
  { name: "onnx", displayName: "ONNX", extensions: [".onnx"], fileFormat: "base64" },
];

/** Creates the document and the toolbar for a model file. */
class Factory extends ABCWidgetFactory<ModelDocument, ModelFile> {
  constructor(
    private readonly app: JupyterFrontEnd,
    private readonly rendermime: IRenderMimeRegistry,
    private readonly dialogs: ISessionContext.IDialogs,
  ) {
    const names = FILE_TYPES.map(({ name }) => name ?? "");
    super({
      name: FACTORY,
      modelName: MODEL,
      fileTypes: [...names, "csv", "tsv"],
      defaultFor: names,
      preferKernel: true,
      canStartKernel: true,
      autoStartDefault: true,
      shutdownOnClose: true,
    });
  }

  protected createNewWidget(context: DocumentRegistry.IContext<ModelFile>): ModelDocument {
    const { contents, kernelspecs: known } = this.app.serviceManager;
    const { kernelspecs = {}, default: defaultName = "" } = known.specs ?? {};
    const preference = context.sessionContext.kernelPreference;
    const names = [
      preference.name ?? "",
      settings.kernel,
      defaultName,
      ...Object.keys(kernelspecs),
    ];
    const name = names.find((each) => kernelspecs[each]?.language === "python");
    context.sessionContext.kernelPreference = { ...preference, name };
    const widget = new ModelDocument(context, this.widgetRegistry(context), this.dialogs, contents);
    widget.title.icon = icon;
    return widget;
  }

  protected override defaultToolbarFactory(editor: ModelDocument) {
    const { commands } = this.app;
    const button = (command: string, icon: LabIcon, tooltip: string) =>
      new ToolbarButton({ icon, tooltip, onClick: () => void commands.execute(command) });
    const session = editor.context.sessionContext;
    const restart = async () =>
      (await editor.offerWeights({ canCancel: true })) && this.dialogs.restart(session);
    const restarting = { icon: refreshIcon, tooltip: "Restart the kernel" };
    return [
      { name: "save", widget: button("docmanager:save", saveIcon, "Save") },
      { name: "export", widget: button(EXPORT, pythonIcon, "Export to Python") },
      { name: "interrupt", widget: Toolbar.createInterruptButton(session) },
      {
        name: "restart",
        widget: new ToolbarButton({ ...restarting, onClick: () => void restart() }),
      },
      { name: "spacer", widget: Bar.createSpacerItem() },
      { name: "kernelName", widget: Toolbar.createKernelNameItem(session, this.dialogs) },
      { name: "kernelStatus", widget: Toolbar.createKernelStatusItem(session) },
    ];
  }

  /** A registry that draws the widgets of the document's kernel. */
  private async widgetRegistry(
    context: DocumentRegistry.IContext<ModelFile>,
  ): Promise<IRenderMimeRegistry> {
    const { registerWidgetManager } = await import("@jupyter-widgets/jupyterlab-manager");
    const rendermime = this.rendermime.clone();
    const asNotebook = context as unknown as DocumentRegistry.IContext<INotebookModel>;
    // Only renderers are given the manager, so this passes a stand-in that captures it.
    const manager = await new Promise<WidgetManager>((resolve) => {
      const renderer = Object.defineProperty({}, "manager", { set: resolve }) as WidgetRenderer;
      const registration = registerWidgetManager(asNotebook, rendermime, [renderer].values());
      context.disposed.connect(() => registration.dispose());
    });
    // After a page reload it fetches the kernel's widgets, and would miss changes made meanwhile.
    await new Promise((done) => {
      manager.restored.connect(done);
      setTimeout(done, manager.restoredStatus ? 0 : RESTORE_TIMEOUT_MS);
    });
    return rendermime;
  }
}

export function addModelFiles(
  app: JupyterFrontEnd,
  rendermime: IRenderMimeRegistry,
  dialogs: ISessionContext.IDialogs,
  restorer: ILayoutRestorer | null,
): void {
  const { docRegistry, serviceManager } = app;
  const factory = new Factory(app, rendermime, dialogs);
  const tracker = new WidgetTracker<ModelDocument>({ namespace: "workbench" });
  for (const type of FILE_TYPES) docRegistry.addFileType({ ...type, icon });
  docRegistry.addModelFactory(modelFactory);
  docRegistry.addWidgetFactory(factory);
  saveThroughKernels(serviceManager.contents);
  factory.widgetCreated.connect((_, widget) => {
    widget.context.pathChanged.connect(() => void tracker.save(widget));
    void tracker.add(widget);
  });
  void restorer?.restore(tracker, {
    command: "docmanager:open",
    args: ({ context }) => ({ path: context.path, factory: FACTORY }),
    name: ({ context }) => context.path,
    when: serviceManager.ready,
  });
}
