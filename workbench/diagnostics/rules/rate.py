"""`learning_rate`: updates far too large or too small, where another rate does better."""

import math
from collections.abc import Iterable

from torch.optim import LBFGS

from workbench.diagnostics import fixes
from workbench.diagnostics.finding import Finding, Severity
from workbench.diagnostics.pass_analysis import PassAnalysis
from workbench.diagnostics.trial_training import TrainingResult, train

# Of the norm of an update over that of its weight: in the median layer, and in every layer.
LARGE, SMALL = 0.3, 2e-5
# How many times its first value a loss must reach to have diverged, or to have shot up.
DIVERGED, SPIKE = 3.0, 5.0


def learning_rate(exam: PassAnalysis, course: TrainingResult) -> Finding | None:
    given = exam.trial.settings.optimizer
    if exam.trial.is_aimless or not course.optimised & course.moved or not _goes_by_rate(given):
        return None
    return _too_large(exam, course) or _too_small(exam, course)


def _too_large(exam: PassAnalysis, course: TrainingResult) -> Finding | None:
    has_diverged = has_risen(course.final_loss, course.losses[0], DIVERGED) and not exam.is_trained
    has_shot_up = has_risen(max(course.losses), course.losses[0], SPIKE)
    is_large = course.typical_update > LARGE
    # A loss can rise from batch to batch with no step at all, and no rate lies below 0.
    if not course.lr or not (is_large or (has_shot_up if course.has_failed else has_diverged)):
        return None
    top = min(math.ceil(math.log10(course.lr)) - 1, -1)
    better = _best(exam, range(top, top - 7, -1))
    if better is None or has_risen(better.final_loss, better.losses[0], DIVERGED):
        return None
    gain = course.final_loss - better.final_loss
    margin = 0.05 if course.typical_update > 2 * LARGE else 0.2
    is_better = gain > margin * abs(course.final_loss) or course.has_failed
    if not (is_better or (has_shot_up and course.typical_update > 5 * LARGE)):
        return None
    peak = max(loss for loss in course.losses if math.isfinite(loss))
    end = "becomes NaN or inf" if course.has_failed else f"ends at {course.final_loss:.3g}"
    said = (
        f"At a rate of {course.lr:g}, a step's update is {course.typical_update:.2g} of the "
        f"weights' size, where about 1e-3 is usual. The loss starts at {course.losses[0]:.3g}"
        f"{f', shoots up to {peak:.3g}' * has_shot_up} and {end}. At {better.lr:g} it ends at "
        f"{better.final_loss:.3g}."
    )
    severity: Severity = "error" if has_diverged else "warning"
    return Finding("", "learning_rate", severity, said, fixes.set_rate(better.lr))


def _too_small(exam: PassAnalysis, course: TrainingResult) -> Finding | None:
    given = exam.trial.settings.optimizer
    is_scheduled = "initial_lr" in getattr(given, "param_groups", [{}])[0]
    if course.largest_update >= SMALL or course.has_failed or is_scheduled or exam.is_trained:
        return None
    bottom = max(math.floor(math.log10(course.lr or 1e-9)) + 1, -5)
    better = _best(exam, range(bottom, 0))
    margin = 0.01 * abs(course.final_loss) * (course.largest_update > SMALL / 4)
    if better is None or better.final_loss >= course.final_loss - margin:
        return None
    said = (
        f"At a rate of {course.lr:g} no layer's weights change by more than "
        f"{course.largest_update:.1e} of their size in a step, where about 1e-3 is usual. The loss "
        f"stays at {course.final_loss:.3g}; at {better.lr:g} it goes to {better.final_loss:.3g}."
    )
    return Finding("", "learning_rate", "warning", said, fixes.set_rate(better.lr))


def _best(exam: PassAnalysis, powers: Iterable[int]) -> TrainingResult | None:
    """It tries rates in turn, until one does worse than the last that was safe."""
    best = None
    for power in powers:
        tried = train(exam.trial, 10.0**power)
        is_safe = tried.typical_update <= LARGE and not has_risen(
            max(tried.losses), tried.losses[0], SPIKE
        )
        if is_safe and not tried.has_failed and not (best and tried.final_loss > best.final_loss):
            best = tried
        elif best:
            break
    return best


def has_risen(loss: float, first: float, factor: float) -> bool:
    """A loss may be negative, or start near 0."""
    return not loss <= first + (factor - 1) * max(abs(first), 1e-2)


def _goes_by_rate(optimizer: object) -> bool:
    return not (
        isinstance(optimizer, LBFGS) or optimizer is LBFGS or str(optimizer).lower() == "lbfgs"
    )
