"""`nonfinite`: where NaN or inf arises."""

import math

from workbench.diagnostics import fixes
from workbench.diagnostics.finding import Finding
from workbench.diagnostics.trial import Trial
from workbench.diagnostics.trial_training import TrainingResult

# By the operation that made it.
_ADVICE = {
    **dict.fromkeys(("sqrt", "rsqrt", "log", "div", "pow"), " Add a small epsilon, or clamp."),
    "exp": " Subtract the maximum first, or clamp.",
    "softmax": " Does a mask hide a whole row?",
}


def nonfinite(trial: Trial, course: TrainingResult) -> Finding | None:
    if not course.has_failed:
        return None
    step, origin = len(course.losses) - 1, course.origin
    result = "The loss" if not math.isfinite(course.losses[-1]) else "A weight's gradient"
    result += f" is not finite at step {step}."
    if origin is None:
        return Finding("", "nonfinite", "error", result)
    known = (text for word, text in _ADVICE.items() if word in origin.said.split())
    advice = " Clean the data, or fill those values in." if origin.is_data else next(known, "")
    is_stored = origin.is_weight and not step and origin.path is not None
    fix = fixes.reset(trial.modules, [origin.path or ""]) if is_stored else None
    return Finding(origin.path or "", "nonfinite", "error", f"{origin.said}. {result}{advice}", fix)
