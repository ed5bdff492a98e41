"""Resizes the tensors of one operator to suit its new options, where no other row follows."""

import math

import torch
from torch import Tensor

from workbench.catalog.onnx.weights import WIDTHS, Layer, Options, Quantised
from workbench.errors import TableError
from workbench.memory import require_memory
from workbench.rows.row import Row

Tensors = dict[str, Tensor]


def resized_tensors(layer: Layer, row: Row) -> Tensors:
    """The row's tensors that its options give other sizes, with the old values where they fit."""
    options, tensors = row.options, dict(row.tensors)
    before = row.origin.options if row.origin else options
    if layer.form == "recurrent":
        return _with_hidden_size(tensors, before.get("hidden_size"), options.get("hidden_size"))
    found = {}
    if layer.form.startswith("conv") and (old := tensors.get(layer.weight)) is not None:
        zero = Quantised(old, tensors.get(layer.zero_point), None, 0)
        new = _with_window(old, zero.along(zero.zero_point, 0), before, options)
        found = {} if new is old else {layer.weight: new}
    return found | _with_widths(layer, options, tensors | found)


def _with_hidden_size(tensors: Tensors, old: int | None, size: int | None) -> Tensors:
    """Each gate keeps its first units. Quantised weights stay, and the row then says so."""
    if not (old and size) or old == size or "R" not in tensors or "R_scale" in tensors:
        return {}
    state = tensors["R"]
    needed = 2 * state.nbytes * size**2 // old**2
    require_memory(needed, state.device, "Its new weights need")
    found = {}
    for name in tensors.keys() & {"W", "R", "B", "P"}:
        gates = tensors[name].unflatten(1, (-1, old))
        found[name] = _resized(gates, 2, size, None if name in "WR" else 0).flatten(1, 2)
    for name in tensors.keys() & {"R", "initial_h", "initial_c"}:
        found[name] = _resized(found.get(name, tensors[name]), 2, size, 0)
    return found


def _with_window(weight: Tensor, zero: Tensor, before: Options, options: Options) -> Tensor:
    """A kernel keeps its centre, and new groups keep the weights of channels that stay linked."""
    kernel, old = options.get("kernel_shape") or (), weight.shape[2:]
    if kernel != before.get("kernel_shape") and len(kernel) == len(old) and min(kernel or [0]) > 0:
        needed = weight.nbytes * math.prod(kernel) // max(math.prod(old), 1)
        require_memory(2 * needed, weight.device, "Its new weight needs")
        starts = [(new - 1) // 2 - (size - 1) // 2 for size, new in zip(old, kernel, strict=True)]
        sides = [(at, new - size - at) for at, size, new in zip(starts, old, kernel, strict=True)]
        pads = [side for pair in reversed(sides) for side in pair]
        # Integers wrap around, so this also holds for codes below their zero point.
        weight = torch.constant_pad_nd(weight.detach() - zero, pads) + zero
    was, groups = before.get("group", 1), options.get("group", 1)
    rows, columns = len(weight), weight.shape[1] * was if weight.ndim > 2 else 0
    has_same_widths = all(before.get(name) == options.get(name) for name in WIDTHS["conv"])
    if was == groups or groups < 1 or not has_same_widths:
        return weight
    if rows % groups or columns % groups:
        cause = (
            f"group must divide both its in_channels and its out_channels, as {groups} does not."
        )
        raise TableError(cause, column="options")
    own = torch.arange(rows, device=weight.device)[:, None]
    channels = own // (rows // groups) * (columns // groups)
    channels = channels + torch.arange(columns // groups, device=weight.device)
    is_linked = channels // (columns // was) == own // (rows // was)
    values = weight.detach()[own, channels % (columns // was)]
    return values.where(is_linked.view(*is_linked.shape, *[1] * len(old)), zero)


def _with_widths(layer: Layer, options: Options, tensors: Tensors) -> Tensors:
    now = layer.widths(options, {name: tensor.shape for name, tensor in tensors.items()})
    wanted = {name: options[name] for name in WIDTHS[layer.form] if options.get(name) is not None}
    if not (changes := {name: size for name, size in wanted.items() if size != now.get(name)}):
        return {}
    if not now:
        # Its other options have made it something else than a layer, or it is only a definition.
        if layer.weight in tensors or "@tensors" in options:
            return {}
        raise TableError(
            f"It does not hold the weight {layer.weight}, so its {next(iter(changes))} can change "
            "only in a Workbench with an example, where sizes follow.",
            column="options",
        )
    groups, dims = options.get("group", 1), layer.dims(options)
    shape = list((weight := tensors[layer.weight]).shape)
    for name, size in changes.items():
        if size < 1 or size % groups:
            rule = "at least 1" if groups == 1 else f"a positive multiple of {groups}"
            raise TableError(f"{name} must be {rule}, not {size}.", column="options")
        shape[dims[name]] = size // groups ** dims[name]
    require_memory(2 * math.prod(shape) * weight.itemsize, weight.device, "Its new weight needs")
    *reads, writes = WIDTHS[layer.form]
    found = {}
    fills = {layer.bias: 0, **dict(zip(layer.statistics, (0, 1), strict=False))}
    for name in (layer.bias, layer.scale, layer.zero_point, *layer.statistics):
        if writes in changes and name in tensors and tensors[name].shape[-1:] == (now[writes],):
            found[name] = _resized(tensors[name], -1, changes[writes], fills.get(name))
    new = _resized(weight, dims[writes], shape[dims[writes]], None if reads else 1)
    if reads:
        points = found.get(layer.zero_point, tensors.get(layer.zero_point))
        zero = Quantised(new, points, None, dims[writes]).along(points, 0)
        new = _resized(new, dims[reads[0]], shape[dims[reads[0]]], zero)
    return found | {layer.weight: new}


def _resized(tensor: Tensor, dim: int, size: int, fill: Tensor | int | None) -> Tensor:
    """Without `fill`, new units of a matrix are random, and any others are like the last unit."""
    values, extra = tensor.detach(), size - tensor.shape[dim]
    if extra <= 0:
        return values.narrow(dim, 0, size).clone()
    shape = list(values.shape)
    shape[dim] = extra
    if fill is not None:
        new = torch.as_tensor(fill).to(values)
    elif values.is_floating_point() and values.ndim > 1:
        new = values.new_empty(shape).normal_() * values.square().mean().sqrt()
    else:
        new = values.narrow(dim, -1, 1)
    return torch.cat([values, new.expand(shape)], dim)
