/** The JupyterLab extension: a launcher card that opens a starter notebook. */
import type { JupyterFrontEnd, JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ILauncher } from "@jupyterlab/launcher";
import { NotebookActions, type NotebookPanel } from "@jupyterlab/notebook";
import { LabIcon } from "@jupyterlab/ui-components";

import { STARTER_CELLS } from "./starter";

const NEW_NOTEBOOK = "workbench:new-notebook";

const icon = new LabIcon({
  name: "workbench:icon",
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <path fill="#3d9bd9" d="M2 3h12v4H2zM6 10h8v4H6zM6 17h8v4H6z"/>
    <path fill="#e69f00" d="M16 3h6v4h-6zM16 10h4v4h-4zM16 17h2v4h-2z"/>
  </svg>`,
});

async function openStarter(app: JupyterFrontEnd, cwd: string | undefined): Promise<NotebookPanel> {
  const kernelName = app.serviceManager.kernelspecs.specs?.default;
  const panel = (await app.commands.execute("notebook:create-new", {
    cwd,
    kernelName,
  })) as NotebookPanel;
  await panel.context.ready;
  const notebook = panel.context.model.sharedModel;
  notebook.deleteCellRange(0, notebook.cells.length);
  notebook.insertCells(0, STARTER_CELLS);
  // The launcher closes when this returns, which should not wait for a kernel.
  void panel.sessionContext.ready.then(() =>
    NotebookActions.runAll(panel.content, panel.sessionContext),
  );
  return panel;
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: "torch-workbench:launcher",
  description: "Adds a launcher card that opens a notebook with a model in the workbench.",
  autoStart: true,
  optional: [ILauncher],
  activate: (app: JupyterFrontEnd, launcher: ILauncher | null) => {
    app.commands.addCommand(NEW_NOTEBOOK, {
      label: "Workbench",
      caption: "A notebook with a PyTorch model to edit as a table",
      icon,
      describedBy: { args: { type: "object", properties: { cwd: { type: "string" } } } },
      execute: (args) => openStarter(app, args.cwd as string | undefined),
    });
    launcher?.add({ command: NEW_NOTEBOOK, category: "Notebook", rank: 10 });
  },
};

export default plugin;
