/**
 * Keeps a widget from showing "model not found" after a reload, when the kernel does have it.
 *
 * ipywidgets looks for a model every 100 ms for two seconds, and gives up after its last pause
 * without looking again. A model that arrives in that pause is reported as missing for good. The
 * pause is long on a page that is busy loading, and a training kernel answers at about that time.
 */
export async function findLateModels(): Promise<void> {
  const { LabWidgetManager } = await import("@jupyter-widgets/jupyterlab-manager");
  const { prototype } = LabWidgetManager;
  // eslint-disable-next-line @typescript-eslint/unbound-method -- It is called with its object.
  const lookUp = prototype.get_model;
  prototype.get_model = function (id) {
    return lookUp.call(this, id).catch((error: unknown) => {
      if (!this.has_model(id)) throw error;
      return lookUp.call(this, id);
    });
  };
}
