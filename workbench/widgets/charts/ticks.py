"""Round numbers for the scales that plotly does not label: a colour bar, and a still picture."""

import math

import numpy as np


def linear_ticks(low: float, high: float, most: int = 5) -> list[float]:
    """The multiples of 1, 2 or 5 times a power of ten that lie in the range."""
    if not (least := (high - low) / most) > 1e-6 * max(abs(low), abs(high), 1e-290):
        return [float(f"{low:.2g}")]
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    return [at * step for at in range(math.ceil(low / step), math.floor(high / step) + 1)]


def log_ticks(low: float, high: float, most: int = 6) -> list[float]:
    """Round numbers between two powers of ten, which are given as exponents."""
    if high - low < 0.9:
        return linear_ticks(10**low, 10**high, most)
    factors = (1, 2, 5) if high - low < 2 else (1,)
    powers = range(math.floor(low), math.floor(high) + 1, math.ceil((high - low) / most))
    ticks = (float(f"{factor}e{power}") for power in powers for factor in factors)
    return [tick for tick in ticks if tick and low <= math.log10(tick) <= high]


def tick_labels(ticks: list[float]) -> list[str]:
    """All as `0.002` or, if any is very small or large, all as `2e-3`."""
    if all(1e-3 <= abs(tick) < 1e6 for tick in ticks if tick):
        return [f"{tick:,.8g}" for tick in ticks]
    labels = (np.format_float_scientific(tick, 7, False, "-", exp_digits=1) for tick in ticks)
    return [label.replace("e+", "e").replace(".e", "e").removesuffix("e0") for label in labels]
