"""Fills resized tensors: it copies the weights of kept units, and initialises new units."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import prod

import numpy as np
import torch
from torch import Tensor, nn

from workbench.editing.settings import Setting
from workbench.editing.widths.axes import Axes, Axis, Role
from workbench.editing.widths.dependencies import DependencyGraph, Sizes
from workbench.editing.widths.importance import importance, is_numbered
from workbench.editing.widths.rules.registry import replace_at
from workbench.editing.widths.units import Indices, Scores, UnitGroups, UnitSelection
from workbench.errors import TableError, blame
from workbench.memory import require_memory
from workbench.model.overlap import Overlap
from workbench.model.weights import memory_format_of
from workbench.rows.options import format_shape

# So many weights, from at least 64 rows, are enough to measure a large tensor's scale.
_SAMPLE = 2**15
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


class WeightTransfer:
    """Makes the resized tensors, chooses the units that they keep, and fills them.

    New units are initialised so that the model's outputs stay the same, where that is possible. It
    is not possible in `mixing_rows`, such as a layer norm, which combine all the units.
    """

    # `fill` sets these, since choosing the units may read all their weights.
    units: UnitGroups
    # The importance of each group, by the weights alone. A widening has none.
    scores: Scores
    choice: UnitSelection

    def __init__(self, graph: DependencyGraph, sizes: Sizes) -> None:
        """The new tensors start blank. Unwritten memory is cheap, so trials can be many."""
        self._graph, self.sizes = graph, sizes
        self._axes = dict(graph.changed_tensors(sizes))
        self._roles: dict[Axis, set[Role]] = defaultdict(set)
        self.grows = any(size > graph.sizes[axis] for axis, size in sizes.items())
        self.mixing_rows = [path for axis, path in graph.mixed_axes if graph.root(axis) in sizes]
        self._require_free_memory()
        # By old tensor, the one that replaces it.
        self.tensors = {old: self._blank(old) for old in self._axes}

    def settings(self) -> Iterator[Setting]:
        """The assignments that put the new tensors in the places of the old ones."""
        for old, new in self.tensors.items():
            yield from (Setting(h.path, h.store, h.name, new) for h in self._graph.holders[id(old)])

    def fill(self) -> None:
        """Write the kept and the new units into the new tensors."""
        self._find_roles()
        self.units = units = UnitGroups(self._graph, self.sizes)
        self._is_numbered = self.grows or is_numbered(self._graph, self.sizes, self._roles)
        self.scores = np.zeros(len(units.groups))
        if not self._is_numbered:
            self.scores = importance(self._graph, self.sizes, units, self._roles)
        self.choose_again({})

    def choose_again(self, measured: Mapping[Axis, Scores]) -> None:
        """Fill the tensors anew. Each unit's score in `measured` counts instead, unless NaN."""
        units, scores = self.units, self.scores.copy()
        for axis in () if self._is_numbered else measured.keys() & self.sizes.keys():
            is_known = ~np.isnan(measured[axis])
            scores[units.groups[units.of(axis)][is_known]] = measured[axis][is_known]
        self.choice = units.choose(scores)
        for old, new in self.tensors.items():
            if not new.is_meta:
                self._fill(old.detach(), new.detach(), self._axes[old])
        for old in self.tensors if self.grows else ():
            if id(old) in self._graph.quantised and not old.is_meta:
                self._fill_zero_points(old)

    def _fill_zero_points(self, old: Tensor) -> None:
        """In a quantised weight, it is the zero point that leaves a new unit unread."""
        weight, new = self._graph.quantised[id(old)], self.tensors[old]
        if weight.zero_point is None:
            return
        zero = weight.along(self.tensors.get(weight.zero_point, weight.zero_point), 0)
        for dim, axis in enumerate(self._axes[old]):
            kept = self.choice.kept.get(self._graph.root(axis))
            if kept is not None and self._roles[axis] & _CONSTANTS.keys():
                added = torch.from_numpy(np.setdiff1d(np.arange(new.shape[dim]), kept))
                added = added.to(new.device)
                new.index_copy_(dim, added, zero.to(new).expand_as(new).index_select(dim, added))

    def overlaps(self) -> dict[Tensor, Overlap]:
        """By old tensor, the kept units, by which undo and optimiser state are carried over."""
        found = {}
        for old, new in self.tensors.items():
            kept = [self.choice.kept.get(self._graph.root(axis)) for axis in self._axes[old]]
            every = [None if units is None else np.arange(len(units)) for units in kept]
            sources, targets = (every, kept) if self.grows else (kept, every)
            found[old] = Overlap(tuple(old.shape), tuple(new.shape), (*sources,), (*targets,))
        return found

    def _shape(self, old: Tensor) -> tuple[int, ...]:
        return self._graph.shape(self._axes[old], self.sizes)

    def _require_free_memory(self) -> None:
        for device in {old.device for old in self._axes}:
            sizes = {t: prod(self._shape(t)) * t.itemsize for t in self._axes if t.device == device}
            largest, total = max(sizes, key=sizes.__getitem__), sum(sizes.values())
            with blame(self._graph.holders[id(largest)][0].path, "options"):
                require_memory(total, device, "The resized tensors need")
                # A tensor's new units are made apart, and it is resized one axis at a time.
                require_memory(total + 2 * sizes[largest], device, "Resizing the tensors needs")

    def _blank(self, old: Tensor) -> Tensor:
        shape, layout = self._shape(old), memory_format_of(old)
        try:
            new = torch.empty(shape, dtype=old.dtype, device=old.device, memory_format=layout)
        except RuntimeError as error:
            holder = self._graph.holders[id(old)][0]
            cause = f"No tensor can be as large as a {holder.name} of {format_shape(shape)}."
            raise TableError(cause, row=holder.path, column="options") from error
        # Make a new parameter, since `old.data = ...` would break a pending backward pass.
        new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new.zero_()
        vars(new).update(vars(old))
        return new

    def _find_roles(self) -> None:
        """Give each resized tensor's axes the roles of the activations that they flow into."""
        graph, owners = self._graph, {a: old for old, axes in self._axes.items() for a in axes}
        # Such as the scales of a dynamically quantised weight, which a row of their own applies.
        factors = {id(t) for path in graph.operators("Mul") for t in graph.held[path].values()}
        for axis, role in graph.roles:
            if graph.root(axis) in self.sizes:
                for own in graph.upstream(axis) & owners.keys():
                    tensor = owners[own]
                    is_matrix = graph.is_weight(tensor) and tensor.ndim > 1
                    if role is Role.SCALE:
                        is_scale = isinstance(tensor, nn.Parameter) or id(tensor) in factors
                        if is_scale and tensor.numel() == graph.sizes[own]:
                            self._roles[own].add(role)
                    elif own == axis or is_matrix == (role in _MATRIX_ROLES):
                        self._roles[own].add(role)
        for weight in graph.quantised.values():  # A bias starts at zero, but its scale does not.
            for axis in graph.axes_of(weight.scale) + graph.axes_of(weight.zero_point):
                self._roles.pop(axis, None)
        for one, other, path in graph.dot_products:
            if graph.root(one) in self.sizes:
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

    def _fill(self, values: Tensor, new: Tensor, axes: Axes) -> None:
        """Resize `values` along one dimension after another, and the last time into `new`."""
        dims = [dim for dim, axis in enumerate(axes) if self._graph.root(axis) in self.sizes]
        # Zeros go in last, so that they reach across the other axes' new units too.
        dims.sort(key=lambda dim: bool(self._roles[axes[dim]] & _CONSTANTS.keys()))
        for dim in dims:
            shape = replace_at(values.shape, dim, new.shape[dim])
            resized = new if dim == dims[-1] else values.new_empty(shape)
            kept = self.choice.kept[self._graph.root(axes[dim])]
            if self.grows:
                shape = replace_at(shape, dim, shape[dim] - len(kept))
                _interleave(resized, dim, kept, values, self._new_units(values, axes, dim, shape))
            else:
                index = torch.from_numpy(kept).to(values.device)
                torch.index_select(values, dim, index, out=resized)
            values = resized

    def _new_units(self, old: Tensor, axes: Axes, dim: int, shape: tuple[int, ...]) -> Tensor:
        """The values of the new units along a dimension, as the roles of its axis ask."""
        roles = self._roles[axes[dim]]
        packed = (count.axis for count in self._graph.class_counts)
        if Role.BIAS in roles and not self.sizes.keys().isdisjoint(packed):
            return _like_other_units(old, dim, shape)  # A detector's biases make each class rare.
        for role, value in _CONSTANTS.items():
            if role in roles:
                return old.new_full(shape, value)
        if roles & _MATRIX_ROLES and old.is_floating_point():
            is_table = Role.INDEXED in self._roles[axes[0]] and axes[dim] != axes[0]
            return _random(old, dim, shape, is_table=is_table)
        return _like_other_units(old, dim, shape)


def _interleave(result: Tensor, dim: int, kept: Indices, old: Tensor, new: Tensor) -> None:
    """Put the `old` units at the positions `kept` along `dim`, and the `new` ones at the others."""
    if not len(kept) or kept[-1] == len(kept) - 1:
        result.narrow(dim, 0, len(kept)).copy_(old)
        result.narrow(dim, len(kept), new.shape[dim]).copy_(new)
        return
    for places, units in ((kept, old), (np.setdiff1d(np.arange(result.shape[dim]), kept), new)):
        result.index_copy_(dim, torch.from_numpy(places).to(result.device), units)


def _random(tensor: Tensor, dim: int, shape: tuple[int, ...], *, is_table: bool) -> Tensor:
    """Uniform values at the scale of the old weights, which may be far from torch's default."""
    precision = torch.float32 if tensor.itemsize < 4 else None
    sample = tensor[:: max(min(tensor.numel() // _SAMPLE, len(tensor) // 64), 1)]
    scale = float(torch.linalg.vector_norm(sample, dtype=precision))
    scale = scale / sample.numel() ** 0.5 or (tensor.shape[dim] / tensor.numel()) ** 0.5
    values: Tensor = tensor.new_empty(shape).uniform_(-1, 1) * (3**0.5 * scale)
    # An embedding's row for padding stays empty.
    return values * tensor.any(dim, keepdim=True) if is_table and tensor.any() else values


def _like_other_units(tensor: Tensor, dim: int, shape: tuple[int, ...]) -> Tensor:
    """Values like those of the old units, for a tensor of unknown use, such as a layer scale."""
    if ((tensor == 0) | (tensor == 1)).all():
        return tensor.new_full(shape, int(tensor.any()))  # A mask lets new units through.
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.mean(dim, keepdim=True).expand(shape)
    return tensor.narrow(dim, -1, 1).expand(shape)
