"""What is kept of one training step."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from workbench.execution.observers import Site
from workbench.execution.statistics import FIGURES, QUANTILES, Summary, Table

# A row's or a parameter's path, the number of the call, and one of WHATS.
Key = tuple[str, int, str]

WHATS = ("activation", "gradient", "weight", "weight_gradient", "update")
# The stored quantiles stop short of 0 and 1, so that one outlier cannot flatten a histogram.
LEVELS = np.linspace(0, 1, 41).clip(QUANTILES[0], QUANTILES[-1])

_SAMPLE = 400
_TINY = np.float32(np.finfo(np.float16).smallest_subnormal)


def as_activity(shares: Table) -> NDArray[np.float16]:
    """Units' shares of active outputs, as a record keeps them. One that fired never rounds to 0."""
    return np.asarray(np.maximum(shares, _TINY * (shares > 0)), np.float16)


@dataclass(frozen=True, eq=False)
class StepRecord:
    """The statistics of every output, weight, gradient and update in one step."""

    step: int
    # Rows come in the order in which they returned, and parameters in the model's.
    keys: tuple[Key, ...]
    # For each key, its FIGURES and its quantiles at LEVELS. Both are of the finite values.
    figures: NDArray[np.float64]
    quantiles: NDArray[np.float32]
    # By an activation row's site: for each unit, the share of its outputs that are active.
    units: Mapping[Site, NDArray[np.float16]]

    def figure(self, name: str) -> NDArray[np.float64]:
        return self.figures[:, FIGURES.index(name)]

    @cached_property
    def places(self) -> dict[Key, int]:
        """By key, its position in `keys`, `figures` and `quantiles`."""
        return {key: at for at, key in enumerate(self.keys)}

    def figure_of(self, key: Key, name: str) -> float:
        return float(self.figure(name)[self.places[key]])

    def quantiles_of(self, key: Key, *levels: float) -> list[float]:
        """A tensor's quantiles at some of the LEVELS."""
        quantiles = self.quantiles[self.places[key]]
        return [float(quantiles[np.abs(LEVELS - level).argmin()]) for level in levels]

    def by_path(self, what: str, figure: str) -> dict[str, float]:
        """One of FIGURES, or "rms", for each parameter or each row's first call."""
        values = self.rms if figure == "rms" else self.figure(figure)
        pairs = zip(self.keys, values.tolist(), strict=True)
        return {path: value for (path, call, kind), value in pairs if kind == what and not call}

    @cached_property
    def rms(self) -> NDArray[np.float64]:
        finite = np.maximum(self.figure("count") - self.figure("nonfinite"), 1)
        return self.figure("norm") / np.sqrt(finite)

    @cached_property
    def is_finite(self) -> bool:
        return not self.figure("nonfinite").any()

    @property
    def nbytes(self) -> int:
        units = sum(shares.nbytes for shares in self.units.values())
        return self.figures.nbytes + self.quantiles.nbytes + units

    def only(self, is_wanted: Callable[[Key], bool]) -> "StepRecord":
        kept = [at for at, key in enumerate(self.keys) if is_wanted(key)]
        keys = tuple(self.keys[at] for at in kept)
        return replace(self, keys=keys, figures=self.figures[kept], quantiles=self.quantiles[kept])

    def first_nonfinite(self) -> Key:
        """Where NaN or inf arose: in a weight, else in the forward pass, else in the backward."""
        faulty = [key for key, bad in zip(self.keys, self.figure("nonfinite"), strict=True) if bad]
        order = ("weight", "activation", "gradient", "weight_gradient", "update")
        what = min((key[2] for key in faulty), key=order.index)
        return [key for key in faulty if key[2] == what][-1 if what == "gradient" else 0]

    @cached_property
    def dead(self) -> dict[Site, float]:
        return {key: float((shares == 0).mean()) for key, shares in self.units.items()}


class StepFigures:
    """A record as `Summary`s, for the views that show either a capture or a step."""

    def __init__(self, record: StepRecord, modules: Mapping[str, str]) -> None:
        self.step, self.modules = record.step, modules
        self.calls = {p: range(call + 1) for p, call, what in record.keys if what == "activation"}
        # Evenly spaced quantiles stand for the sample.
        known = torch.tensor(record.quantiles, device="cpu")[None].double()
        samples = F.interpolate(known, _SAMPLE, mode="linear", align_corners=True)[0]
        marks = record.quantiles[:, np.searchsorted(LEVELS + 1e-9, QUANTILES)].tolist()
        self.summaries: dict[Key, Summary] = {}
        rows = zip(record.keys, record.figures.tolist(), marks, samples, strict=True)
        for key, (*figures, nonfinite, count), quantiles, sample in rows:
            shape = (tuple(quantiles), sample) if math.isfinite(quantiles[0]) else ()
            self.summaries[key] = Summary(int(count), int(nonfinite), *figures, *shape)
