"""Weighted ridge regression from running sums, with the penalty chosen by cross-validation."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

# The penalties that are tried are these powers of ten, relative to each input's variance.
_EXPONENTS = range(-8, 4)
_FIRST_EXPONENT = -2
# Cross-validation looks at so many random combinations of the outputs.
_VALIDATED_OUTPUTS = 32
# With more inputs it fits one fold and tests on the other, but not the other way round too.
_MAX_TWO_WAY_COLUMNS = 1024
# A Gram matrix is symmetric, so only its upper part is summed, in blocks of so many rows.
_BLOCK = 384


class Fit(NamedTuple):
    """The targets are about `inputs @ slopes.T + intercept`."""

    slopes: Tensor
    intercept: Tensor


class Moments:
    """The Gram matrix of a layer's inputs, and their products with any targets, in two folds.

    With an intercept, the inputs are shifted by a rough mean, which saves precision, and get a
    last column of ones. The size does not depend on how many rows are added.
    """

    def __init__(self, columns: int, like: Tensor, *, has_intercept: bool) -> None:
        self._columns, self._has_intercept = columns, has_intercept
        self._upper = like.new_zeros(2, columns + has_intercept, columns + has_intercept)
        self._cross: Tensor | None = None
        self._shift = like.new_zeros(columns)
        self._mass = self._squared_mass = 0.0
        self._exponent = _FIRST_EXPONENT
        self.rows = 0

    @property
    def effective_rows(self) -> float:
        """The number of equally weighted rows that would say as much."""
        return self._mass**2 / self._squared_mass if self._squared_mass else 0.0

    @property
    def _gram(self) -> Tensor:
        return self._upper.triu().add_(self._upper.triu(1).mT)

    def add(self, inputs: Tensor, weights: Tensor, targets: Tensor | None = None) -> None:
        """Add rows. Each half goes to one fold, so that a sample's tokens mostly stay together."""
        inputs, weights = inputs.to(self._upper), weights.to(self._upper)
        if self._has_intercept:
            self._shift = self._shift if self.rows else inputs.mean(0)
            inputs = torch.cat([inputs - self._shift, inputs.new_ones(len(inputs), 1)], 1)
        if targets is not None and self._cross is None:
            self._cross = self._upper.new_zeros(2, inputs.shape[1], targets.shape[1])
        half = (len(inputs) + self.rows % 2) // 2
        for fold, part in enumerate((slice(half), slice(half, None))):
            weighted = (inputs[part] * weights[part, None]).T
            for start in range(0, len(weighted), _BLOCK):
                block = slice(start, start + _BLOCK)
                self._upper[fold, block, start:].addmm_(weighted[block], inputs[part, start:])
            if targets is not None and self._cross is not None:
                self._cross[fold].addmm_(weighted, targets[part].to(self._upper))
        self.rows += len(inputs)
        self._mass += float(weights.sum())
        self._squared_mass += float(weights.square().sum())

    def covariance(self) -> Tensor:
        """In float64 on the CPU. Without an intercept to absorb the mean, it is not centred."""
        moments = self._gram.sum(0).cpu().double() / self._mass
        if not self._has_intercept:
            return moments
        return moments[:-1, :-1] - torch.outer(moments[-1, :-1], moments[-1, :-1])

    def fit(self) -> Fit | None:
        """Regress the targets on the inputs. None if that does not help on unseen rows."""
        return None if self._cross is None else self._solve(self._gram, self._cross, self._shift)

    def fit_dropped(self, matrix: Tensor, kept: Tensor) -> Fit | None:
        """Regress what the other inputs contribute through `matrix` on those that are `kept`."""
        dropped = matrix.index_fill(1, kept, 0)
        used = kept
        if self._has_intercept:
            dropped = torch.cat([dropped, (dropped @ self._shift)[:, None]], 1)
            used = torch.cat([kept, kept.new_full((1,), self._columns)])
        rows = self._gram[:, used]
        self._exponent = _FIRST_EXPONENT
        return self._solve(rows[:, :, used], rows @ dropped.T, self._shift[kept])

    def _solve(self, gram: Tensor, cross: Tensor, shift: Tensor) -> Fit | None:
        penalty, sketch = self._penalty(gram.sum(0)), _few_outputs(cross)
        folds = (0,) if len(shift) > _MAX_TWO_WAY_COLUMNS else (0, 1)

        @cache
        def errors(exponent: int) -> list[float]:
            """For each fold's fit, the other fold's squared error less that of no fit at all."""
            found = []
            for fold in folds:
                fit = _ridge(gram[fold], sketch[fold], penalty * 10.0**exponent / 2)
                error = (fit * (gram[1 - fold] @ fit - 2 * sketch[1 - fold])).sum()
                found.append(float(error.nan_to_num(torch.inf, torch.inf, torch.inf)))
            return found

        best = self._exponent
        for step in (1, -1):
            while best + step in _EXPONENTS and sum(errors(best + step)) < sum(errors(best)):
                best += step
            if best != self._exponent:
                break
        self._exponent = best
        if max(errors(best)) >= 0:
            return None
        solution = _ridge(gram.sum(0), cross.sum(0), penalty * 10.0**best / 2).T
        if not solution.isfinite().all():
            return None
        slopes = solution[:, : len(shift)]
        return Fit(slopes, solution[:, len(shift) :].sum(1) - slopes @ shift)

    def _penalty(self, gram: Tensor) -> Tensor:
        """For each input, its sum of squares about the mean. The intercept is free."""
        if not self._has_intercept:
            return damping_scale(gram.diagonal())
        spread = gram.diagonal()[:-1] - gram[-1, :-1].square() / gram[-1, -1]
        return torch.cat([damping_scale(spread), spread.new_zeros(1)])


def damping_scale(variances: Tensor) -> Tensor:
    """The variances, raised a little, since a unit that was idle so far may not always be."""
    variances = variances.clamp_min(0)
    active = variances[variances > variances.max() * 1e-12]
    return variances + (0.1 * active.median() if len(active) else 1.0)


def _ridge(gram: Tensor, cross: Tensor, penalty: Tensor) -> Tensor:
    """The solution, which is NaN if rounding has left the matrix indefinite."""
    factor, failed = torch.linalg.cholesky_ex(gram + penalty.diag())
    return torch.full_like(cross, torch.nan) if failed else torch.cholesky_solve(cross, factor)


def _few_outputs(cross: Tensor) -> Tensor:
    if cross.shape[-1] <= _VALIDATED_OUTPUTS:
        return cross
    generator = torch.Generator().manual_seed(0)
    mix = torch.randn(cross.shape[-1], _VALIDATED_OUTPUTS, generator=generator, device="cpu")
    return cross @ mix.to(cross)
