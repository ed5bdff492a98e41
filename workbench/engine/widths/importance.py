"""How much each unit matters, going by the weights alone."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from workbench.engine.widths.graph import Axis, Role
from workbench.engine.widths.ties import Sizes, Ties
from workbench.engine.widths.units import Units

Scores = NDArray[np.float64]

_TINY = 1e-30
_NORM_EPS = 1e-5


def worth(ties: Ties, sizes: Sizes, units: Units, roles: Mapping[Axis, set[Role]]) -> Scores:
    """By group, as a logarithm: how strongly it is written, times its gains and how it is read.

    A unit that nothing writes, or that nothing reads, is worth least whatever the other side does.
    """
    count = len(units.groups)
    used = set().union(*roles.values())
    outputs = {
        ties.root(a) for trace in ties.traces for value in trace.results for a in ties[value]
    }
    tensors = ties.changed_tensors(sizes)
    # A class or a token is known by its number, so those with the lowest numbers stay.
    is_numbered = Role.NUMBERED in used or (Role.READS not in used and outputs & sizes.keys())
    is_numbered = is_numbered or any(ties.root(axis) in sizes for axis in ties.ordered)
    if is_numbered or any(tensor.is_meta for tensor, _ in tensors):
        return np.zeros(count)

    # Sums of squares by row and role. NaN marks the groups that a row has nothing to do with.
    rows: dict[str, dict[Role, Scores]] = defaultdict(dict)
    for tensor, axes in tensors:
        found = rows[ties.holders[id(tensor)][0].path]
        for dim, axis in enumerate(axes):
            if ties.root(axis) in sizes and roles.get(axis):
                groups = units.groups[units.of(axis)]
                squares = np.bincount(
                    groups, _squares(tensor, dim, ties.offsets.get(axis, 0)), count
                ).astype(np.float64)
                squares[np.bincount(groups, minlength=count) == 0] = np.nan
                for role in roles[axis]:
                    found[role] = _added([found[role], squares]) if role in found else squares

    def of(role: Role) -> list[dict[Role, Scores]]:
        return [found for found in rows.values() if role in found]

    readers = [found[Role.READS] for found in of(Role.READS)]
    writers = [
        found[Role.WRITES] + np.nan_to_num(found.get(Role.BIAS, 0)) for found in of(Role.WRITES)
    ]
    gains = [
        found[Role.GAIN] / (np.sqrt(found.get(Role.VARIANCE, 1)) + _NORM_EPS)
        for found in of(Role.GAIN)
    ] + [found[Role.SCALE] for found in of(Role.SCALE)]
    # Rows that add to one stream stand side by side. Otherwise a unit goes through each in turn.
    is_stream = any(ties.root(axis) in sizes for axis in ties.streams)
    sides = (
        [readers, writers, gains] if is_stream else [readers, *([one] for one in writers + gains)]
    )
    total = np.zeros(count)
    for side in filter(None, sides):
        total += np.nan_to_num(np.log(_added(side) + _TINY))
    return total


def _added(scores: list[Scores]) -> Scores:
    return np.where(np.isnan(scores).all(0), np.nan, np.nansum(scores, 0))


def _squares(tensor: Tensor, dim: int, offset: float) -> Scores:
    values = tensor.detach() if tensor.itemsize > 2 else tensor.detach().float()
    values = values + offset if offset else values
    squares = (values * values.conj()).real
    # In two steps, which is several times faster than summing over both sides at once.
    squares = squares.reshape(-1, *tensor.shape[dim:]).sum(0).reshape(tensor.shape[dim], -1).sum(1)
    return squares.cpu().double().numpy()
