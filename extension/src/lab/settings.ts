/** The user's settings, as schema/plugin.json describes them. This object stays current. */
import type { ISettingRegistry } from "@jupyterlab/settingregistry";

export const settings = { kernel: "", device: "auto", offerWeights: true, rowsInNotebook: 16 };

export async function watchSettings(registry: ISettingRegistry, plugin: string): Promise<void> {
  const stored = await registry.load(plugin);
  const read = () => {
    Object.assign(settings, stored.composite);
    document.body.style.setProperty("--wb-most-rows", String(settings.rowsInNotebook));
  };
  stored.changed.connect(read);
  read();
}
