"""Checks of a model that need no input."""

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from workbench.analysis.trace import Trace, trace_pass
from workbench.catalog.registry import kind_of
from workbench.errors import TableError
from workbench.execution.calls import module_paths
from workbench.execution.mismatch import input_advice, size_fix
from workbench.memory import require_memory, size_of
from workbench.model.devices import best_device
from workbench.model.nested import is_real_or_complex
from workbench.model.weights import own_tensors


def nonfinite_weights(model: nn.Module) -> dict[str, str]:
    """By path, a message on weights that are not finite. A buffer may be a mask of infinities."""
    found = {}
    for path, module in module_paths(model):
        for name, tensor in own_tensors(module).items():
            if is_lazy(tensor) or tensor.is_meta or not is_real_or_complex(tensor):
                continue
            values = tensor.detach().float() if tensor.itemsize == 1 else tensor.detach()
            is_strict = isinstance(tensor, nn.Parameter) or name.startswith("running_")
            if count := int((~values.isfinite() if is_strict else values.isnan()).sum()):
                found[path] = f"Its {name} has {count:,} values that are NaN or infinite."
    return found


def too_large_for_memory(model: nn.Module) -> dict[str, str]:
    """By path, a message on the largest row of a definition whose weights do not fit in memory."""
    sizes = {
        path: size_of(tensor for tensor in own_tensors(module).values() if tensor.is_meta)
        for path, module in module_paths(model)
    }
    try:
        require_memory(sum(sizes.values()), best_device(), "With it, the model's tensors need")
    except TableError as error:
        return {max(sizes, key=sizes.__getitem__): error.cause}
    return {}


def certain_mismatch(model: nn.Module) -> dict[str, str]:
    """By path, a message on the first row that gets the wrong size whatever the input."""
    traces = _traces_of_guessed_inputs(model)
    if not (traces and (failure := traces[0].failure) and (fix := size_fix(failure.call))):
        return {}
    path = failure.call.path
    # Until a layer has taken it, the size is only the guess's.
    if not any(span.ends and span.call.module._parameters for span in traces[0].spans):
        return {}
    if any(span.call.path == path and size_fix(span.call) != fix for span in traces[1].spans):
        return {}
    advice = input_advice(failure.call, failure.features)
    return {path: f"It has {fix.option}={fix.has}, but it gets {fix.needs}. {advice}"}


def _traces_of_guessed_inputs(model: nn.Module) -> list[Trace]:
    rows = module_paths(model)
    first = next((module for _, module in rows if module._parameters), None)
    kind = kind_of(type(first)) if first is not None else None
    if isinstance(first, nn.Embedding):
        inputs = [torch.zeros(2, length, dtype=torch.int64) for length in (3, 5)]
    elif kind and kind.reads and isinstance(size := vars(first).get(kind.reads[0]), int):
        rank, axis = len(kind.inputs[0]), kind.reads[1]
        # A linear layer takes any number of axes.
        shapes = [[2, *[64] * (rank - 1)], [2, *[96] * max(rank - 1, 2)]]
        for shape in shapes:
            shape[axis] = size
        inputs = [torch.zeros(()).expand(shape) for shape in shapes]
    else:
        return []
    return [trace_pass(rows, example, "fake") for example in inputs]
