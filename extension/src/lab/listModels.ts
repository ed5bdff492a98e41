/** Lists a kernel's models without importing Workbench or torch, which the kernel may lack. */
import type { Kernel } from "@jupyterlab/services";

import { evaluate, quote } from "./requests";

export interface ModelInfo {
  name: string;
  cls: string;
  parameters: number;
  devices: string[];
}

// It checks `type(value)`, because isinstance would make a lazy proxy load its target.
const SOURCE = `
import sys
from IPython.display import JSON

def describe(name, model):
    tensors = list(model.parameters())
    sized = [t for t in tensors if "Uninitialized" not in type(t).__name__]
    devices = sorted({str(t.device) for t in (*tensors, *model.buffers())})
    count = sum(t.numel() for t in sized)
    return dict(name=name, cls=type(model).__name__, parameters=count, devices=devices)

def models():
    Module = getattr(sys.modules.get("torch.nn"), "Module", ())
    Bench = getattr(sys.modules.get("workbench"), "Workbench", ())
    for name, value in list(vars(sys.modules["__main__"]).items()):
        if not name.startswith("_") and issubclass(type(value), (Module, Bench)):
            try:
                yield describe(name, value if issubclass(type(value), Module) else value.model)
            except Exception:  # Its constructor never finished, or a thread is changing it.
                pass

found = JSON(list(models()))
`;

export function listModels(kernel: Kernel.IKernelConnection): Promise<ModelInfo[]> {
  const run = `__import__("builtins").exec(${quote(SOURCE)}, scope) or scope["found"]`;
  return evaluate(kernel, `(lambda scope: ${run})({})`);
}
