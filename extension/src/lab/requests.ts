/** Asks a kernel for something in a way that leaves no variable, history entry or execution count. */
import { type Kernel, KernelMessage } from "@jupyterlab/services";

import type { LabReply, LabRequest } from "../protocol";

type Evaluated =
  | { status: "ok"; data: { "application/json": unknown } }
  | { status: "error"; ename: string; evalue: string };

/** The kernel cannot run the request at all, for example because it lacks Workbench. */
export class UnsupportedKernel extends Error {}

/** A Python string literal. JSON quotes strings in a way that Python also reads. */
export const quote = (text: string): string => JSON.stringify(text);

/** Evaluates a Python expression, whose value must be an `IPython.display.JSON`. */
export async function evaluate<Result>(
  kernel: Kernel.IKernelConnection,
  expression: string,
  displayed?: (message: KernelMessage.IDisplayDataMsg) => void,
): Promise<Result> {
  const language = (await kernel.info).language_info.name;
  if (language !== "python") throw new UnsupportedKernel(`its language is ${language}`);
  const future = kernel.requestExecute({
    code: "",
    silent: true,
    stop_on_error: false,
    user_expressions: { value: expression },
  });
  future.onIOPub = (message) => {
    if (KernelMessage.isDisplayDataMsg(message)) displayed?.(message);
  };
  const { content } = await future.done;
  // When a cell fails, the kernel aborts the requests that were queued behind it.
  if (content.status !== "ok" && content.status !== "error") {
    return evaluate(kernel, expression, displayed);
  }
  if (content.status === "error") throw new Error(content.evalue || content.ename);
  const value = content.user_expressions.value as Evaluated;
  if (value.status === "error") throw new UnsupportedKernel(value.evalue || value.ename);
  return value.data["application/json"] as Result;
}

/** Calls `serve` in workbench/widgets/lab/requests.py, and throws the error that it reports. */
export async function request(
  kernel: Kernel.IKernelConnection,
  message: LabRequest,
  displayed?: (message: KernelMessage.IDisplayDataMsg) => void,
): Promise<LabReply["result"]> {
  const serve = '__import__("importlib").import_module("workbench.widgets.lab.requests").serve';
  const expression = `${serve}(${quote(JSON.stringify(message))})`;
  const reply = await evaluate<LabReply>(kernel, expression, displayed);
  if (reply.error !== undefined) throw new Error(reply.error);
  return reply.result;
}

/** The path of the kernel's Python, for advice on installing Workbench there. */
export async function interpreter(kernel: Kernel.IKernelConnection): Promise<string> {
  const expression = '__import__("IPython").display.JSON([__import__("sys").executable])';
  const [path] = await evaluate<string[]>(kernel, expression).catch(() => []);
  return path ?? "python";
}

export async function hasTorch(kernel: Kernel.IKernelConnection): Promise<boolean> {
  const expression = '__import__("IPython").display.JSON(["torch" in __import__("sys").modules])';
  return (await evaluate<[boolean]>(kernel, expression))[0];
}
