"""Estimates how much each unit matters, from the weights and the norms' statistics alone."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workbench.editing.widths.axes import Axis, Role
from workbench.editing.widths.dependencies import DependencyGraph, Sizes
from workbench.editing.widths.units import Indices, Scores, UnitGroups

_TINY = 1e-30
_NORM_EPS = 1e-5
# A batch norm cancels the scale of the layer before it, so that counts only beyond this range.
_USUAL_RANGE = math.log(25)


class _Use(NamedTuple):
    """A tensor, and its dimension that lies along a resized axis."""

    tensor: Tensor
    dim: int
    axis: Axis


class _RowScores(NamedTuple):
    """The scores that one row gives to the groups that it touches, which are few of them all."""

    groups: Indices
    values: Scores


def importance(
    graph: DependencyGraph, sizes: Sizes, units: UnitGroups, roles: Mapping[Axis, set[Role]]
) -> Scores:
    """A logarithmic score for each group: the size of its activation times that of its readers.

    A unit whose incoming or outgoing weights are all zero gets the lowest score.
    """
    count, tensors = len(units.groups), graph.changed_tensors(sizes)
    if any(tensor.is_meta for tensor, _ in tensors):
        return np.zeros(count)
    rows: dict[str, dict[Role, list[_Use]]] = defaultdict(lambda: defaultdict(list))
    for tensor, axes in tensors:
        for dim, axis in enumerate(axes):
            for role in roles.get(axis, ()):
                rows[graph.holders[id(tensor)][0].path][role].append(_Use(tensor, dim, axis))

    def grouped(*parts: tuple[Axis, Tensor]) -> _RowScores:
        every = np.concatenate([units.groups[units.of(axis)] for axis, _ in parts])
        groups, numbers = np.unique(every, return_inverse=True)
        values = np.concatenate([values.cpu().double().numpy() for _, values in parts])
        return _RowScores(groups, np.bincount(numbers, values).astype(float))

    def squares(uses: list[_Use]) -> _RowScores:
        return grouped(*((use.axis, _squares(graph, use)) for use in uses))

    readers, writers, gains, variances = [], [], [], []
    is_rectified = _along(graph, sizes, units, graph.rectified)
    for row in rows.values():
        if row[Role.READS]:
            readers.append(squares(row[Role.READS]))
        if row[Role.WRITES]:
            writers.append(squares(row[Role.WRITES] + row[Role.BIAS]))
        if (variance := row[Role.VARIANCE]) and (variance[0].tensor != 1).any():
            plain, rectified = (grouped((variance[0].axis, p)) for p in _normalised_powers(row))
            powers = np.where(is_rectified[plain.groups], rectified.values, plain.values)
            gains.append(_RowScores(plain.groups, powers))
            variances.append(grouped((variance[0].axis, variance[0].tensor + _NORM_EPS)))
        elif row[Role.GAIN]:
            gains.append(squares(row[Role.GAIN]))
        if row[Role.SCALE]:
            gains.append(squares(row[Role.SCALE]))

    # The scores of rows that add to one residual stream are summed. Otherwise they multiply.
    is_stream = _along(graph, sizes, units, graph.residual_axes)

    def combined(scores: list[_RowScores]) -> Scores:
        product = np.zeros(count)
        for groups, values in scores:
            product[groups] += _logarithm(values)
        return np.where(is_stream, _logarithm(_added(scores, count)), product)

    written = combined(writers)
    if variances and writers:
        is_normalised = ~np.isnan(_added(variances, count) + _added(writers, count))
        relative = written - combined(variances)
        for own in (family for family in units.families() if is_normalised[family].all()):
            centred = relative[own] - np.median(relative[own])
            written[own] = centred - centred.clip(-_USUAL_RANGE, _USUAL_RANGE)
    return _logarithm(_added(readers, count)) + written + combined(gains)


def _along(
    graph: DependencyGraph, sizes: Sizes, units: UnitGroups, axes: Iterable[Axis]
) -> NDArray[np.bool_]:
    """For each group, whether it has units on one of these axes."""
    found = np.zeros(len(units.groups), bool)
    for axis in sizes.keys() & map(graph.root, axes):
        found[units.groups[units.of(axis)]] = True
    return found


def is_numbered(graph: DependencyGraph, sizes: Sizes, roles: Mapping[Axis, set[Role]]) -> bool:
    """Whether the units are classes, tokens or positions, of which the first must be kept."""
    used = set().union(*roles.values())
    outputs = [axis for trace in graph.traces for value in trace.results for axis in graph[value]]
    numbered = graph.ordered + outputs * (Role.READS not in used)
    return Role.INDEXED in used or any(graph.root(axis) in sizes for axis in numbered)


def _normalised_powers(row: Mapping[Role, list[_Use]]) -> tuple[Tensor, Tensor]:
    """The mean square of a trained batch norm's output, taken as Gaussian, and after a ReLU."""
    variance = row[Role.VARIANCE][0].tensor.float()
    gain, mean = (
        row[role][0].tensor.detach().float() if row[role] else torch.full_like(variance, usual)
        for role, usual in ((Role.GAIN, 1), (Role.BIAS, 0))
    )
    std = gain.abs() * (variance / (variance + _NORM_EPS)).sqrt() + 1e-12
    power = mean.square() + std.square()
    z = mean / std
    density = torch.exp(-z.square() / 2) / math.sqrt(2 * math.pi)
    return power, torch.clamp_min(power * torch.special.ndtr(z) + mean * std * density, 0)


def _added(scores: list[_RowScores], count: int) -> Scores:
    """The sum of the scores. It is NaN for the groups that none of the rows touches."""
    total = np.full(count, np.nan)
    for groups, values in scores:
        total[groups] = np.nansum([total[groups], values], 0)
    return total


def _logarithm(scores: Scores) -> Scores:
    logarithms: Scores = np.nan_to_num(np.log(scores + _TINY))
    return logarithms


def _squares(graph: DependencyGraph, use: _Use) -> Tensor:
    """The sum of the squared weights of each unit."""
    tensor, dim, offset = use.tensor.detach(), use.dim, graph.offsets.get(use.axis, 0)
    if quantised := graph.quantised.get(id(use.tensor)):
        tensor = quantised.values()
    elif tensor.dtype is torch.int32:  # A quantised bias, whose scale is unknown.
        return torch.zeros(tensor.shape[dim], device="cpu")
    values = tensor if tensor.itemsize > 2 else tensor.float()
    values = values + offset if offset else values
    if dim == 0:  # This makes no tensor as large as the weight.
        norms: Tensor = torch.linalg.vector_norm(values.reshape(len(values), -1), dim=1)
        return norms.square()
    squares = (values * values.conj()).real
    # In two steps, which is several times faster than summing over both sides at once.
    return squares.reshape(-1, *tensor.shape[dim:]).sum(0).reshape(tensor.shape[dim], -1).sum(1)
