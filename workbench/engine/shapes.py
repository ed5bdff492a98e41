"""Shapes, sizes and FLOPs by row, from one pass without gradients."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from workbench.engine.calls import Call, CallTracker, module_paths
from workbench.engine.devices import call_arguments
from workbench.engine.mismatch import explain
from workbench.engine.nested import differentiable, map_tensors, shape_of, tensors_in
from workbench.engine.sandbox import sandbox
from workbench.rows.options import format_shape
from workbench.rows.row import parent_path

aten = torch.ops.aten
# Torch has no formula for its attention on the CPU, which does the same work as on CUDA.
_FLOPS = flop_registry | {
    aten._scaled_dot_product_flash_attention_for_cpu: flop_registry[
        aten._scaled_dot_product_flash_attention
    ]
}


def shapes(model: nn.Module, example: Any) -> pd.DataFrame:
    """By path: input, output, parameters, flops, memory, problem. No example, no shapes."""
    frame = _one_pass(model, example, gradients=False)
    # Some models, such as force fields, take derivatives inside their own forward.
    if any("require grad" in problem for problem in frame["problem"].dropna()):
        return _one_pass(model, example, gradients=True)
    return frame


def _one_pass(model: nn.Module, example: Any, *, gradients: bool) -> pd.DataFrame:
    rows = module_paths(model)
    inputs: dict[str, Any] = {}
    outputs: dict[str, Any] = {}
    problems: dict[str, str] = {}
    memory: Counter[str] = Counter()
    flops: Counter[str] = Counter()
    source: str | None = None

    def record(call: Call, output: Any) -> None:
        nonlocal source
        inputs.setdefault(call.path, call.input)
        outputs.setdefault(call.path, shape_of(output))
        memory[call.path] += sum(t.numel() * t.element_size() for t in tensors_in(output))
        source = call.path

    def count(operations: int) -> None:
        flops[tracker.stack[-1].path if tracker.stack else ""] += operations

    with (
        sandbox(model, copy_parameters=False),
        torch.enable_grad() if gradients else torch.no_grad(),
        _no_fused_transformers(),
    ):
        if example is not None:
            args, kwargs = call_arguments(example, model)
            if gradients:
                args, kwargs = map_tensors(differentiable, (args, kwargs))
            tracker = CallTracker(model, record)
            for _, module in rows:
                if isinstance(module, _BatchNorm):
                    module.training = False  # The same shapes, and a batch of one is allowed.
            watcher = _Operations(model, count)
            try:
                with watcher:
                    tracker.run(args, kwargs)
            except Exception as error:
                failed = tracker.stack[-1] if tracker.stack else Call("", model, shape_of(args))
                inputs |= {call.path: call.input for call in tracker.stack}
                fed = source is not None and outputs[source] == failed.input
                problems[failed.path] = explain(
                    error, failed, source if fed else None, watcher.failed
                )
        # Inside the sandbox, where the pass has told lazy modules their sizes.
        parameters = [count_parameters(module) for _, module in rows]

    for path, _ in reversed(rows[1:]):
        flops[parent_path(path)] += flops[path]
    index = pd.Index([path for path, _ in rows], name="path")

    def column(values: dict[str, Any]) -> "pd.Series[Any]":
        return pd.Series([values.get(path) for path in index], index, dtype=object)

    columns = {
        "input": column(inputs),
        "output": column(outputs),
        "parameters": parameters,
        "flops": [flops[path] for path in index],
        "memory": [memory[path] for path in index],
        "problem": column(problems),
    }
    return pd.DataFrame(columns, index)


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if not is_lazy(parameter))


@contextmanager
def _no_fused_transformers() -> Iterator[None]:
    """Without gradients, torch runs an attention layer as one operation that hides its rows."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


class _Operations(TorchDispatchMode):
    """Counts FLOPs, notes an operation that fails, and undoes writes to the model's parameters."""

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module, count: Callable[[int], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.failed = ""
        self._count = count
        self._guarded = {_storage(p) for p in model.parameters() if not is_lazy(p)} - {0}
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "_schema", None) and func._schema.is_mutable:
            for tensor in tensors_in((args, kwargs)):
                if _storage(tensor) in self._guarded:
                    self._overwritten.append((tensor, tensor.clone()))
        self.failed = ""
        try:
            output = func(*args, **kwargs)
        except Exception:
            operands = [format_shape(tensor.shape) for tensor in tensors_in(args)]
            if len(operands) > 1:
                name = func.__name__.partition(".")[0].strip("_")
                self.failed = f", at {name} of {' and '.join(operands[:3])}"
            raise
        if formula := _FLOPS.get(getattr(func, "_overloadpacket", func)):
            self._count(formula(*args, **kwargs, out_val=output))
        return output

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        for tensor, before in reversed(self._overwritten):
            if not torch.equal(tensor, before):
                tensor.data.copy_(before)


def _storage(tensor: Tensor) -> int:
    plain = tensor.layout == torch.strided and type(tensor) in (Tensor, nn.Parameter)
    return tensor.untyped_storage().data_ptr() if plain else 0
