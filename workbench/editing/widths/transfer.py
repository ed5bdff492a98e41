"""Fills resized tensors: it copies the weights of kept units, and initialises new units."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np
import torch
from torch import Tensor, nn

from workbench.editing.widths.axes import Axes, Axis, Role
from workbench.editing.widths.dependencies import DependencyGraph, Sizes
from workbench.editing.widths.importance import importance
from workbench.editing.widths.units import Indices, UnitGroups, UnitSelection
from workbench.errors import TableError, blame
from workbench.memory import require_memory
from workbench.model.overlap import Overlap, Positions
from workbench.model.weights import memory_format_of
from workbench.rows.options import format_shape

_MATRIX_ROLES = {Role.READS, Role.WRITES, Role.KEY, Role.INDEXED}
# Weights that read a new unit start at zero, so the outputs stay. A norm starts as the identity.
_CONSTANTS = {
    Role.READS: 0,
    Role.KEY: 0,
    Role.BIAS: 0,
    Role.MEAN: 0,
    Role.GAIN: 1,
    Role.VARIANCE: 1,
}

# Makes a tensor's new units, given the tensor, the dimension and their shape.
Filler = Callable[[Tensor, int, list[int]], Tensor]


@dataclass(frozen=True)
class Resize:
    """A tensor, the one of the new size that replaces it, and their axes."""

    old: Tensor
    new: Tensor
    axes: Axes


def blank_tensors(graph: DependencyGraph, sizes: Sizes) -> list[Resize]:
    """Uninitialised tensors of the new sizes. Unwritten memory is cheap, so trials can be many."""
    resizes, changed = [], list(graph.changed_tensors(sizes))
    _require_free_memory(
        graph, {old: prod(graph.shape(axes, sizes)) * old.itemsize for old, axes in changed}
    )
    for old, axes in changed:
        layout = memory_format_of(old)
        shape = graph.shape(axes, sizes)
        try:
            new = torch.empty(shape, dtype=old.dtype, device=old.device, memory_format=layout)
        except RuntimeError as error:
            holder = graph.holders[id(old)][0]
            cause = f"No tensor can be as large as a {holder.name} of {format_shape(shape)}."
            raise TableError(cause, row=holder.path, column="options") from error
        # Make a new parameter, since `old.data = ...` would break a pending backward pass.
        new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new.zero_()
        vars(new).update(vars(old))
        resizes.append(Resize(old, new, axes))
    return resizes


def _require_free_memory(graph: DependencyGraph, sizes: dict[Tensor, int]) -> None:
    for device in {old.device for old in sizes}:
        here = {old: size for old, size in sizes.items() if old.device == device}
        largest = max(here, key=here.__getitem__)
        with blame(graph.holders[id(largest)][0].path, "options"):
            require_memory(sum(here.values()), device, "The resized tensors need")
            # Each tensor is assembled from parts, which takes up to twice its size for a moment.
            require_memory(
                sum(here.values()) + 2 * here[largest], device, "Resizing the tensors needs"
            )


class WeightTransfer:
    """Chooses the units that an edit keeps, and fills the new tensors.

    New units are initialised so that the model's outputs stay the same, where that is possible. It
    is not possible in `mixing_rows`, such as a layer norm, which combine all the units.
    """

    def __init__(self, graph: DependencyGraph, sizes: Sizes) -> None:
        self._graph, self._sizes = graph, sizes
        self._owners = {axis: t for t, axes in graph.changed_tensors(sizes) for axis in axes}
        self._roles: dict[Axis, set[Role]] = defaultdict(set)
        self.mixing_rows = [path for axis, path in graph.mixed_axes if graph.root(axis) in sizes]
        self._find_roles()
        units = UnitGroups(graph, sizes)
        self.grows = any(size > graph.sizes[axis] for axis, size in sizes.items())
        self.choice: UnitSelection = units.choose(
            None if self.grows else importance(graph, sizes, units, self._roles)
        )

    def _find_roles(self) -> None:
        """Give each resized tensor's axes the roles of the activations that they flow into."""
        graph = self._graph
        for axis, role in graph.roles:
            if graph.root(axis) in self._sizes:
                for own in graph.upstream(axis) & self._owners.keys():
                    tensor = self._owners[own]
                    is_matrix = isinstance(tensor, nn.Parameter) and tensor.ndim > 1
                    if role is Role.SCALE:
                        if isinstance(tensor, nn.Parameter) and tensor.numel() == graph.sizes[own]:
                            self._roles[own].add(role)
                    elif own == axis or is_matrix == (role in _MATRIX_ROLES):
                        self._roles[own].add(role)
        for one, other, path in graph.dot_products:
            if graph.root(one) in self._sizes:
                first, second = (
                    {own for own in graph.upstream(axis) if Role.WRITES in self._roles.get(own, ())}
                    for axis in (one, other)
                )
                # Only one side starts at zero. With both, neither would get a gradient.
                if second and first.isdisjoint(second):
                    for own in second:
                        self._roles[own].add(Role.KEY)
                else:
                    self.mixing_rows.append(path)

    def fill(self, resize: Resize) -> None:
        """Write the kept and the new units into `resize.new`."""
        if not resize.new.is_meta:
            values = self._new_values(resize)
            if values.stride() == resize.new.stride():  # Nothing has used the blank's memory yet.
                resize.new.data = values
            else:
                resize.new.detach().copy_(values)

    def overlap(self, resize: Resize) -> Overlap:
        """The positions of the kept units, by which undo and optimiser state are carried over."""
        old: list[Positions] = []
        new: list[Positions] = []
        for axis, was, now in zip(resize.axes, resize.old.shape, resize.new.shape, strict=True):
            kept = self.choice.kept.get(self._graph.root(axis))
            every = None if kept is None else np.arange(min(was, now))
            old.append(kept if now < was else every)
            new.append(every if now < was else kept)
        return Overlap(tuple(resize.old.shape), tuple(resize.new.shape), tuple(old), tuple(new))

    def _new_values(self, resize: Resize) -> Tensor:
        tensor = resize.old.detach()
        dims = [
            (dim, axis)
            for dim, axis in enumerate(resize.axes)
            if self._graph.root(axis) in self._sizes
        ]
        # Zeros go in last, so that they reach across the other axes' new units too.
        for dim, axis in sorted(
            dims, key=lambda pair: bool(self._roles[pair[1]] & _CONSTANTS.keys())
        ):
            kept = self.choice.kept[self._graph.root(axis)]
            filler = self._filler(resize, axis)
            tensor = _with_units(tensor, dim, resize.new.shape[dim], kept, filler)
        return tensor

    def _filler(self, resize: Resize, axis: Axis) -> Filler:
        """The initialiser for new units along this axis, chosen by its roles."""
        roles = self._roles[axis]
        for role, value in _CONSTANTS.items():
            if role in roles:
                return lambda tensor, _, shape: tensor.new_full(shape, value)
        if roles & _MATRIX_ROLES and resize.old.is_floating_point():
            is_table = Role.INDEXED in self._roles[resize.axes[0]] and axis != resize.axes[0]
            return partial(_random, is_table=is_table)
        return _like_other_units


def _with_units(tensor: Tensor, dim: int, size: int, kept: Indices, filler: Filler) -> Tensor:
    """The tensor with `size` units along `dim`: the kept ones, and new ones from `filler`."""
    if size < tensor.shape[dim]:
        return tensor.index_select(dim, torch.from_numpy(kept).to(tensor.device))
    shape = list(tensor.shape)
    shape[dim] = size - shape[dim]
    joined = torch.cat([tensor, filler(tensor, dim, shape)], dim)
    if not len(kept) or kept[-1] == len(kept) - 1:
        return joined
    places = np.concatenate([kept, np.setdiff1d(np.arange(size), kept)])
    return joined.index_select(dim, torch.from_numpy(places.argsort()).to(tensor.device))


def _random(tensor: Tensor, dim: int, shape: list[int], *, is_table: bool) -> Tensor:
    """Uniform values at the scale of the old weights, which may be far from torch's default."""
    scale = float(
        torch.linalg.vector_norm(tensor, dtype=torch.float32 if tensor.itemsize < 4 else None)
    )
    scale = scale / tensor.numel() ** 0.5 or (tensor.shape[dim] / tensor.numel()) ** 0.5
    values: Tensor = tensor.new_empty(shape).uniform_(-1, 1) * (3**0.5 * scale)
    # An embedding's row for padding stays empty.
    return values * tensor.any(dim, keepdim=True) if is_table and tensor.any() else values


def _like_other_units(tensor: Tensor, dim: int, shape: list[int]) -> Tensor:
    """Values like those of the old units, for a tensor of unknown use, such as a layer scale."""
    if ((tensor == 0) | (tensor == 1)).all():
        return tensor.new_full(shape, int(tensor.any()))  # A mask lets new units through.
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.mean(dim, keepdim=True).expand(shape)
    return tensor.narrow(dim, -1, 1).expand(shape)
