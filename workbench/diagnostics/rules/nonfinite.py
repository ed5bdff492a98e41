"""The rule `nonfinite`: a loss, a gradient or a weight becomes NaN or infinite."""

from workbench.diagnostics.evidence import Evidence
from workbench.diagnostics.finding import Finding
from workbench.diagnostics.registry import findings_of, rule

# By the operation that made the value.
_ADVICE = {
    **dict.fromkeys(("sqrt", "rsqrt", "log", "div", "pow"), " Add a small epsilon, or clamp."),
    "exp": " Subtract the maximum first, or clamp.",
    "softmax": " Does a mask hide a whole row?",
}


@rule(unless=["learning_rate"])
def nonfinite(evidence: Evidence) -> Finding | None:
    if (failure := evidence.training.failure) is None:
        return None
    if failure.is_in_data:
        advice = " Clean the data, or fill those values in."
    elif findings_of(evidence, "exploding"):
        return None
    else:
        advice = _ADVICE.get(failure.function, "")
    fix = evidence.reset([failure.path]) if failure.is_in_weight and failure.step == 0 else None
    found = Finding(failure.path, "nonfinite", "error", failure.description + advice, fix)
    return found.at(failure.operation)
