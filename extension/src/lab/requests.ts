/** Asks a kernel for something in a way that leaves no variable, history entry or execution count. */
import { type Kernel, KernelMessage } from "@jupyterlab/services";

type Evaluated =
  | { status: "ok"; data: { "application/json": unknown } }
  | { status: "error"; ename: string; evalue: string };

/** The kernel could not even start on the request. */
export class Unable extends Error {}

/** JSON's strings are Python's too. */
export const quote = (text: string): string => JSON.stringify(text);

/** The expression must give an object that displays as JSON. */
export async function evaluate<Result>(
  kernel: Kernel.IKernelConnection,
  expression: string,
  displayed?: (message: KernelMessage.IDisplayDataMsg) => void,
): Promise<Result> {
  const language = (await kernel.info).language_info.name;
  if (language !== "python") throw new Unable(`its language is ${language}`);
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
  // A cell that fails takes the requests that were waiting behind it along.
  if (content.status !== "ok" && content.status !== "error") {
    return evaluate(kernel, expression, displayed);
  }
  if (content.status === "error") throw new Error(content.evalue || content.ename);
  const value = content.user_expressions.value as Evaluated;
  if (value.status === "error") throw new Unable(value.evalue || value.ename);
  return value.data["application/json"] as Result;
}

/** One of the requests in workbench/widgets/lab/requests.py. */
export async function request<Result = void>(
  kernel: Kernel.IKernelConnection,
  name: string,
  args: object,
  displayed?: (message: KernelMessage.IDisplayDataMsg) => void,
): Promise<Result> {
  const serve = '__import__("importlib").import_module("workbench.widgets.lab.requests").serve';
  const expression = `${serve}(${quote(JSON.stringify([name, args]))})`;
  const reply = await evaluate<{ result: Result; error?: string }>(kernel, expression, displayed);
  if (reply.error !== undefined) throw new Error(reply.error);
  return reply.result;
}

export async function interpreter(kernel: Kernel.IKernelConnection): Promise<string> {
  const expression = '__import__("IPython").display.JSON([__import__("sys").executable])';
  const [path] = await evaluate<string[]>(kernel, expression).catch(() => []);
  return path ?? "python";
}
