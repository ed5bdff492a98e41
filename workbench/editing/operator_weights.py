"""Says what the weights of ONNX's operators are for, so that they start as torch's layers do."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.catalog.graph import Graph
from workbench.catalog.onnx.operator import Operator
from workbench.catalog.onnx.weights import LAYERS

# These hand a weight to the operator that uses it.
_PASSING = ("Identity", "Constant", "Cast", "Expand", "Reshape", "Unsqueeze", "Transpose")
# By the name of a tensor in torch's layers, or of an operator that applies it.
_CONSTANTS = {"bias": 0, "running_mean": 0, "gain": 1, "running_var": 1, "slope": 0.25}
_APPLIED = {"Add": "bias", "Sub": "bias", "Mul": "gain", "Div": "gain", "PRelu": "slope"}
_APPLIED |= {"BiasGelu": "bias", "FastGelu": "bias"}


class Weight(NamedTuple):
    """A tensor as `holder` has it under `key`, and what `user` does with it."""

    holder: str
    key: str
    user: nn.Module
    role: str
    # Whether its last two axes are the inputs and the outputs, where torch has them the other way.
    is_transposed: bool = False

    def as_in_torch(self, tensor: Tensor) -> Tensor:
        """A view in the layout from which torch's schemes take the fans."""
        if self.role == "weight_recurrent":
            return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor
        return tensor.mT if self.is_transposed and tensor.ndim > 1 else tensor

    def default(self, tensor: Tensor) -> Tensor:
        if self.role in _CONSTANTS:
            return torch.full_like(tensor, _CONSTANTS[self.role])
        values = torch.empty_like(tensor)
        if not self.role.startswith("weight"):
            return values.normal_(std=1 if self.role == "embedding" else 0.02)
        bound = max(self.as_in_torch(tensor)[0].numel(), 1) ** -0.5
        return values.uniform_(-bound, bound)


def operator_weights(graph: Graph) -> Iterator[tuple[Tensor, Weight]]:
    """The weights of a graph's own operators, once for each operator that uses them."""
    writers = {value: name for name, _, writes, _ in graph.wiring for value in writes}
    reads = {name: values for name, values, _, _ in graph.wiring}

    def source(name: str, slot: str, value: Any, turns: int = 0) -> Iterator[tuple[Any, ...]]:
        if isinstance(value, Tensor):
            yield value, name, slot, turns
        elif isinstance(value, str) and value in writers:
            row = graph[name := writers[value]]
            if isinstance(row, Operator) and row.op_type in _PASSING:
                slot, turns = row.slots()[0].name, turns + (row.op_type == "Transpose")
                yield from source(name, slot, row.by_slot(reads[name]).get(slot), turns)

    for name, user in graph._modules.items():
        if isinstance(user, Operator) and user.op_type not in _PASSING:
            for slot, value in user.by_slot(reads[name]).items():
                for tensor, holder, key, turns in source(name, slot, value):
                    if role := _role(user, slot, tensor):
                        is_turned = _is_transposed(user.op_type, user.attributes) != turns % 2
                        yield (
                            tensor,
                            Weight(holder, key, user, role, is_turned and role == "weight"),
                        )


def _is_transposed(op_type: str, options: Mapping[str, Any]) -> bool:
    return op_type in LAYERS and LAYERS[op_type].form == "matrix" and not options.get("transB")


def _role(user: Operator, slot: str, tensor: Tensor) -> str | None:
    layer = LAYERS.get(user.op_type)
    if layer and slot in layer.statistics:
        return ("running_mean", "running_var")[layer.statistics.index(slot)]
    if not isinstance(tensor, nn.Parameter):
        return None
    if layer is None:
        is_vector = tensor.squeeze().ndim < 2 or user.op_type not in ("Add", "Sub")
        return _APPLIED.get(user.op_type, "other") if is_vector else "other"
    if slot in (layer.bias, "bias"):
        return "bias"
    if slot not in (layer.weight, "R") and layer.form != "matrix":
        return "embedding" if slot.endswith("_embedding") else "other"
    roles = {"norm": "gain", "table": "embedding", "recurrent": "weight_recurrent"}
    return roles.get(layer.form, "weight")
