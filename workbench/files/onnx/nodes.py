"""One node's attributes and inputs, as a row's options and slots, and the other way."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from onnx import AttributeProto, NodeProto, defs, helper
from torch import Tensor

from workbench.catalog.onnx.operator import LATEST, Operator, Slot
from workbench.files.onnx.facts import CHANGED, RENAMED
from workbench.files.onnx.tensors import NUMBERS, NoDtype, as_option, from_proto, short, to_proto

# With the one value at which each changes nothing, if there is just one.
_LEGACY = {
    "is_test": None,
    "broadcast": None,
    "consumed_inputs": None,
    "spatial": 1,
    "output_sequence": None,
}
_MOST_AS_OPTION = 64


def options_of(node: NodeProto, opset: int, file: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options, and the attributes that change nothing. A constant may give a tensor."""
    options: dict[str, Any] = {}
    legacy = {}
    old, new = RENAMED.get(node.op_type, ("", ""))
    for attribute in node.attribute:
        name, value = attribute.name, helper.get_attribute_value(attribute)
        if attribute.type in (AttributeProto.GRAPH, AttributeProto.GRAPHS):
            continue
        if name in _LEGACY and _LEGACY[name] in (None, value):
            legacy[name] = _plain(value)
        elif attribute.type == AttributeProto.TENSOR:
            options |= _constant(from_proto(value, file), node.op_type)
        elif node.op_type == "Constant":
            if not name.startswith(("value_int", "value_float")):
                raise NoDtype(name)
            dtype = torch.int64 if "int" in name else torch.float32
            options |= _constant(torch.tensor(value, dtype=dtype, device="cpu"), node.op_type)
        else:
            options[new if name == old else name] = _plain(value)
    if opset < CHANGED.get(node.op_type, 0):
        options["opset"] = opset
    return options, legacy


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_plain, value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return short(value) if isinstance(value, float) else value


def trimmed(names: Iterable[str]) -> tuple[str, ...]:
    """Without the optional inputs or outputs that are left out at the end."""
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return tuple(kept)


def _constant(tensor: Tensor, op_type: str) -> dict[str, Any]:
    """Floats with an axis stay a tensor, which follows the model to another dtype."""
    tensor = tensor.reshape(()) if op_type == "ConstantOfShape" and tensor.numel() == 1 else tensor
    if (
        tensor.ndim > (not tensor.is_floating_point())
        or tensor.numel() > _MOST_AS_OPTION
        or tensor.is_complex()
    ):
        return {"tensor": tensor}
    value = as_option(tensor)
    is_usual = tensor.dtype in (torch.float32, torch.int64, torch.bool) and value != ()
    is_said = is_usual and (op_type == "Constant" or tensor.is_floating_point())
    return {"value": value} if is_said else {"value": value, "dtype": tensor.dtype}


def may_be_option(slot: Slot, tensor: Tensor) -> bool:
    """Whether it would be written back just as it is."""
    is_alike = (tensor.dtype, tensor.ndim) == (slot.takes.dtype, slot.takes.rank)
    return is_alike and tensor.numel() <= _MOST_AS_OPTION


def slots_of(cls: type[Operator], schema: defs.OpSchema | None, count: int) -> list[Slot]:
    """Those of a node's inputs, in the order that its opset has them."""
    slots = cls.slots_for(count)
    by_name = {slot.name: slot for slot in slots}
    names = [formal.name for formal in schema.inputs] if schema else []
    ordered = [by_name.get(name, slot) for name, slot in zip(names, slots, strict=False)]
    return (
        ordered + slots[len(ordered) :] if not schema or (slots and slots[-1].is_many) else ordered
    )


def attributes_for(
    op_type: str, options: Mapping[str, Any], schema: defs.OpSchema | None
) -> list[AttributeProto] | None:
    """None if that version of the operator cannot say the same."""
    options = {name: value for name, value in options.items() if name != "results"}
    opset, changed = options.pop("opset", LATEST), CHANGED.get(op_type, 0)
    if schema and (opset < changed) != (schema.since_version < changed):
        return None
    if op_type in ("Constant", "ConstantOfShape") and (
        "tensor" in options or "value" in options or "dtype" in options
    ):
        values = (
            options["tensor"]
            if "tensor" in options
            else torch.tensor(options.get("value", 0.0), dtype=options.get("dtype"), device="cpu")
        )
        return [
            helper.make_attribute(
                "value", to_proto(values if op_type == "Constant" else values[None], "")
            )
        ]
    old, new = RENAMED.get(op_type, ("", ""))
    made = []
    for name, value in options.items():
        name, value = (
            (old, value[0] if isinstance(value, Sequence) else value)
            if name == new
            else (name, value)
        )
        if schema and name not in schema.attributes:
            return None
        kind: Any = cast(Any, schema.attributes[name].type).value if schema else None
        if kind in (AttributeProto.FLOAT, AttributeProto.FLOATS) or (
            not schema and name == "alpha"
        ):
            value = [*map(float, value)] if isinstance(value, tuple) else float(value)
        made.append(
            helper.make_attribute(
                name, NUMBERS[value] if isinstance(value, torch.dtype) else value, attr_type=kind
            )
        )
    return made
