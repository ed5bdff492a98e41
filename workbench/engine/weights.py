"""Decides which of a row's tensors fit its options, and carries over what it can of the rest."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from workbench.catalog.kind import Kind
from workbench.rows.errors import TableError
from workbench.rows.options import format_size
from workbench.rows.row import Row, plain


@dataclass
class Fit:
    """The tensors that a row will have, by where their values come from."""

    given: dict[str, Tensor] = field(default_factory=dict)
    misfits: dict[str, Tensor] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    stored = {**module._parameters, **module._buffers}
    return {name: tensor for name, tensor in stored.items() if tensor is not None}


def fit(kind: Kind, row: Row, module: nn.Module, *, strict: bool) -> Fit:
    """Match the row's tensors with those of its blank `module`."""
    wanted, given = own_tensors(module), row.tensors
    result = Fit()
    # Tensors that come and go with an edit of the options, as a bias does, are no misfits.
    usual = wanted
    if row.origin and row.has_new_options and wanted.keys() != given.keys():
        usual = own_tensors(kind.blank(plain(row.origin.options)))
    require_tensors(row, can_make=usual)

    for name, model in wanted.items():
        column = "parms" if name in module._parameters else "buffers"
        computed = row.options.get("@attributes", {}).get(name)
        if computed is not None:
            if isinstance(computed, Tensor) and computed.shape != model.shape:
                cause = f"Its {name} is computed by a hook, such as pruning's. Remove that first."
                raise TableError(cause, column="options")
        elif name in given and is_lazy(model):
            result.given[name] = given[name]
        elif kind.constant_buffers and row.has_new_options:
            result.missing.append(name)
        elif name not in given:
            if strict and getattr(row, column) and name in usual and not is_lazy(model):
                raise _misfit(f"Its {column} lack {name!r}.", column)
            result.missing.append(name)
        elif given[name].is_floating_point() != model.is_floating_point() and (
            not given[name].is_complex()
        ):
            cause = f"Its {name} is {given[name].dtype}, but {kind.name} needs {model.dtype}."
            raise TableError(cause, column=column)
        elif given[name].shape == model.shape:
            result.given[name] = given[name]
        elif strict:
            sizes = f"is {format_size(given[name])}, but its options need {format_size(model)}"
            raise _misfit(f"Its {name} {sizes}.", column)
        else:
            result.misfits[name] = given[name]

    for name in (name for name in given if name not in wanted and name not in usual):
        if name.startswith("_") or not hasattr(module, name):
            result.given[name] = given[name]
        elif strict:
            raise _misfit(f"Its options leave no place for the tensor {name!r}.", "parms")
    return result


def lost_tensors(row: Row) -> list[str]:
    """The tensors that a row had, if it now comes without any."""
    had = [*(row.origin.tensor_ids if row.origin else ()), *row.options.get("@tensors", ())]
    return [] if row.tensors else list(dict.fromkeys(had))


def require_tensors(row: Row, can_make: Collection[str] = ()) -> None:
    if lost := [name for name in lost_tensors(row) if name not in can_make]:
        cause = (
            f"It cannot make its own {', '.join(lost)} afresh, so a definition alone will not do."
        )
        raise TableError(cause, column="parms")


def _misfit(cause: str, column: str) -> TableError:
    fix = f"Empty the {column} cell for fresh values, or pass strict=False to keep what fits."
    return TableError(f"{cause} {fix}", column=column)


def carried(kind: Kind, row: Row, name: str, old: Tensor, fresh: Tensor) -> Tensor:
    """`resized`, with zero weights on new inputs, so that what the row computes stays."""
    axis = 0 if "transpose" in kind.name else 1
    if kind.reads and old.ndim == fresh.ndim > 1 and kind.family != "normalization":
        was = row.origin.options.get("groups", 1) if row.origin else None
        now = row.options.get("groups", 1)
        if (
            was
            and was != now
            and (len(old), was * old.shape[1]) == (len(fresh), now * fresh.shape[1])
        ):
            old = _regrouped(old.detach(), was, now)
        fresh.transpose(0, axis)[old.shape[axis] :] = 0
    return resized(old, fresh, kind.blocks(name))


def _regrouped(weight: Tensor, was: int, now: int) -> Tensor:
    """A convolution's weights for other groups: the same between channels that still meet."""
    share = weight.shape[1]
    rows = torch.arange(len(weight), device=weight.device)[:, None]
    # For each new weight, its place among those of its output's old group.
    columns = (
        rows // (len(weight) // now) * (was * share // now) - rows // (len(weight) // was) * share
    )
    columns = columns + torch.arange(was * share // now, device=weight.device)
    is_old = (columns >= 0) & (columns < share)
    return weight[rows, columns.clamp(0, share - 1)] * is_old[(..., *[None] * (weight.ndim - 2))]


def resized(old: Tensor, fresh: Tensor, blocks: int = 1, *, border: float = 0) -> Tensor:
    """`fresh`, with the old values where they overlap: the first units, and a kernel's centre.

    Each of `blocks`, such as an LSTM's gates, keeps its own first units.
    """
    if old.ndim != fresh.ndim or old.is_meta:
        return fresh
    if blocks > 1:
        for pair in zip(old.chunk(blocks), fresh.chunk(blocks), strict=False):
            resized(*pair, border=border)
        return fresh
    source, target = old.detach(), fresh
    for axis, (was, now) in enumerate(zip(old.shape, fresh.shape, strict=True)):
        size = min(was, now)
        is_kernel = axis >= 2  # An even kernel's centre is where `padding="same"` has it.
        source = source.narrow(axis, is_kernel * ((was - 1) // 2 - (size - 1) // 2), size)
        if is_kernel and now > was:
            # A zero border leaves what the old filters compute as it was.
            target.fill_(border)
        target = target.narrow(axis, is_kernel * ((now - 1) // 2 - (size - 1) // 2), size)
    target.copy_(source)
    return fresh
