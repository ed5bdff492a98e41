"""Finds the sizes nearest to a refused one that can work, for the error's message."""

import math
from collections.abc import Callable, Iterable
from itertools import islice

# On each side, at most this many sizes are tried on the model. Each try takes a few passes.
_MAX_TRIALS = 4


def nearest_sizes(
    old: int, wanted: int, is_solvable: Callable[[int], bool], runs: Callable[[int], bool]
) -> list[int]:
    """The nearest size on each side of `wanted` that passes the quick test, and then the slow one.

    A width changes in steps that divide it, such as a head, so only multiples of those are tried.
    The result is empty if no size but the `old` one works.
    """
    small = [step for step in range(1, math.isqrt(old) + 1) if old % step == 0]
    steps = {*small, *(old // step for step in small)}
    below = sorted({(wanted - 1) // step * step for step in steps} - {0}, reverse=True)
    above = sorted({(wanted // step + 1) * step for step in steps})

    def first(sizes: Iterable[int]) -> list[int]:
        solvable = (size for size in sizes if size == old or is_solvable(size))
        working = (size for size in islice(solvable, _MAX_TRIALS) if size == old or runs(size))
        return list(islice(working, 1))

    found = first(below) + first(above)
    return [] if found == [old] else found
