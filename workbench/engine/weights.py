"""Decides which of a row's tensors fit its options, and carries over what it can of the rest."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from workbench.catalog.kind import Kind
from workbench.rows.errors import TableError
from workbench.rows.options import format_size
from workbench.rows.row import Row


@dataclass
class Fit:
    """The tensors that a row will have, by where their values come from."""

    given: dict[str, Tensor] = field(default_factory=dict)
    misfits: dict[str, Tensor] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    stored = {**module._parameters, **module._buffers}
    return {name: tensor for name, tensor in stored.items() if tensor is not None}


def blank(kind: Kind, row: Row) -> nn.Module:
    """The row's module with the right shapes but no data: no memory, and no random draws."""
    with torch.device("meta"):
        return kind.construct(row.plain_options)


def fit(kind: Kind, row: Row, module: nn.Module, *, strict: bool) -> Fit:
    """Match the row's tensors with those of its blank `module`."""
    wanted, given = own_tensors(module), row.tensors
    result = Fit()
    # Tensors that come and go with an edit of the options, as a bias does, are no misfits.
    usual = wanted
    if row.origin and wanted.keys() != given.keys():
        usual = own_tensors(blank(kind, Row(kind.name, options=row.origin.options)))
    require_tensors(row, can_make=usual)

    for name, model in wanted.items():
        column = "parms" if name in module._parameters else "buffers"
        computed = row.options.get("@attributes", {}).get(name)
        if isinstance(computed, Tensor):
            if computed.shape != model.shape:
                cause = f"Its {name} is computed by a hook, such as pruning's. Remove that first."
                raise TableError(cause, column="options")
        elif name not in given:
            if strict and getattr(row, column) and name in usual:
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
        if not hasattr(module, name):
            result.given[name] = given[name]
        elif strict:
            raise _misfit(f"Its options leave no place for the tensor {name!r}.", "parms")
    return result


def require_tensors(row: Row, can_make: Collection[str] = ()) -> None:
    """Refuse a row that had tensors which nothing can make again, and now comes without any."""
    had = row.origin.tensor_ids if row.origin and not row.tensors else ()
    if lost := [name for name in had if name not in can_make]:
        cause = f"It cannot make its own {', '.join(lost)} afresh. Keep its parms and buffers."
        raise TableError(cause, column="parms")


def _misfit(cause: str, column: str) -> TableError:
    fix = f"Empty the {column} cell for fresh values, or pass strict=False to keep what fits."
    return TableError(f"{cause} {fix}", column=column)


def resized(old: Tensor, fresh: Tensor) -> Tensor:
    """`fresh`, with the old values where they overlap: the first units, and a kernel's centre."""
    if old.ndim != fresh.ndim or old.is_meta:
        return fresh
    source, target = old.detach(), fresh
    for axis, (was, now) in enumerate(zip(old.shape, fresh.shape, strict=True)):
        size = min(was, now)
        is_kernel = axis >= 2
        source = source.narrow(axis, is_kernel * (was - size) // 2, size)
        if is_kernel and now > was:
            # A zero border leaves what the old filters compute as it was.
            target.zero_()
        target = target.narrow(axis, is_kernel * (now - size) // 2, size)
    target.copy_(source)
    return fresh
