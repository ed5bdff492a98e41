"""`dead` and `saturated`: units on the flat of their activation."""

import math
from collections.abc import Sequence

import torch

from workbench.diagnostics import fixes
from workbench.diagnostics.activations import Site
from workbench.diagnostics.finding import Finding, Severity, and_others
from workbench.diagnostics.pass_analysis import PassAnalysis

NEARLY_ALL = 0.9
SATURATED = 0.55
_ELU_SATURATED = 0.99
# A unit is far from firing if its highest input is this many of its deviations short.
_FAR = 2.0
_MANY_FAR = 0.4
# Or if it is short by this many times the largest input of any live unit.
_GAP = 1.5
# With fewer values for each unit, silence says little.
_LEAST_VALUES = 16
_CHANCE = 1e-4
# These flatten out at a negative value, as a tanh does, and keep a slope on the way there.
_ELUS = ("elu", "celu")


def dead(exam: PassAnalysis, sites: Sequence[Site]) -> Finding | None:
    found = {
        s: count for s in _trainable(exam, sites) if (count := _dead_units(s, exam.is_trained))
    }
    if not found:
        return None
    site, count = next(iter(found.items()))
    units, paths = len(site.most), list(dict.fromkeys(_row(exam, each) for each in found))
    highest = site.most[site.most <= site.live[0]].median().item()
    said = (
        f"{count:,} of the {units:,} units of {_what(exam, site)} never fire: over {site.count:,} "
        f"inputs each, their highest is typically {highest:.3g}.{and_others(paths)}"
    )
    severity: Severity = "error" if count == units else "warning"
    feeders = [path for each in found for path in each.feeders]
    return Finding(paths[0], "dead", severity, said, fixes.reset(exam.trial.modules, feeders))


def _dead_units(site: Site, is_trained: bool) -> int:
    """Random weights leave as many units always on as never on, so only a surplus counts."""
    if not site.is_rectifier or site.name in _ELUS or site.count < _LEAST_VALUES:
        return 0
    edge, units, margin = site.live[0], len(site.most), _FAR * site.std
    off, on = int((site.most <= edge).sum()), int((site.least >= -edge).sum())
    far_off = int((site.most < edge - margin).sum())
    far_on = int((site.least > margin - edge).sum())
    # In a narrow layer no count is telling, but a gap between the dead and all others is.
    live = site.most > edge
    gap = _GAP * torch.maximum(site.most, -site.least)[live].amax() if off < units else math.inf
    is_apart = not far_on and int((site.most < edge - gap).sum()) >= max(_MANY_FAR * units, 3)
    is_many = far_off >= _MANY_FAR * units and is_lopsided(far_off, far_on)
    is_most = off == units or (off >= NEARLY_ALL * units and is_lopsided(off, on))
    # A trained layer is sparse because that served it.
    return off if is_apart or is_many or (is_most and not is_trained) else 0


def is_lopsided(heads: int, tails: int) -> bool:
    """Whether a fair coin would hardly give so many heads."""
    tosses = heads + tails
    if tosses > 1000:
        return heads - tails > 4 * math.sqrt(tosses)
    return sum(math.comb(tosses, k) for k in range(heads, tosses + 1)) / (1 << tosses) < _CHANCE


def saturated(exam: PassAnalysis, sites: Sequence[Site]) -> Finding | None:
    found = [site for site in _trainable(exam, sites) if _is_saturated(site)]
    if not found or exam.is_trained:
        return None
    site, paths = found[0], list(dict.fromkeys(_row(exam, each) for each in found))
    said = (
        f"{_flat_share(site):.0%} of the values of {_what(exam, site)} are saturated, and pass "
        f"next to no gradient. Its inputs have a size of {site.rms:.3g}, where about 1 suits it."
        f"{and_others(paths)}"
    )
    fix = fixes.reset(exam.trial.modules, [path for each in found for path in each.feeders])
    return Finding(paths[0], "saturated", "warning", said, fix)


def _is_saturated(site: Site) -> bool:
    """An ELU learns from the few values that are off its flat, so nearly all must be on it."""
    return _flat_share(site) >= (_ELU_SATURATED if site.name in _ELUS else SATURATED)


def _flat_share(site: Site) -> float:
    """A rectifier's zeros are ordinary sparsity."""
    values = site.count * len(site.most)
    if site.is_rectifier and site.name not in _ELUS:
        return site.above / max(values - site.below, 0.1 * values)
    return (site.below + site.above) / values if values >= _LEAST_VALUES else 0


def _trainable(exam: PassAnalysis, sites: Sequence[Site]) -> list[Site]:
    modules = exam.trial.modules
    return [
        site
        for site in sites
        if any(p.requires_grad for path in site.feeders for p in modules[path].parameters())
    ]


def _is_own_row(exam: PassAnalysis, site: Site) -> bool:
    return not exam.trial.modules[site.path]._modules


def _row(exam: PassAnalysis, site: Site) -> str:
    return site.path if _is_own_row(exam, site) else site.feeders[-1]


def _what(exam: PassAnalysis, site: Site) -> str:
    return f"its {site.name}" if _is_own_row(exam, site) else f"the {site.name} after it"
