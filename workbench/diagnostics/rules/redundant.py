"""`redundant`: parameters that add nothing to what a model can compute."""

from collections.abc import Iterator

from torch import nn

from workbench.diagnostics import fixes
from workbench.diagnostics.finding import Finding, and_others, named
from workbench.diagnostics.magnitudes import norm
from workbench.diagnostics.pass_analysis import PassAnalysis, Seen
from workbench.rows.row import join


def redundant(exam: PassAnalysis) -> Iterator[Finding]:
    modules = exam.trial.modules
    once = [seen for seen in exam.calls if seen.node and exam.counts[seen.path] == 1]
    if paths := [seen.path for seen in once if _has_idle_bias(exam, seen)]:
        said = "Its bias has no effect, as the norm after it subtracts the batch's mean."
        is_kind = all(type(modules[path]).__module__.startswith("torch.nn") for path in paths)
        fix = fixes.set_options(paths, bias=False) if is_kind else None
        yield Finding(paths[0], "redundant", "note", said + and_others(paths), fix)
    pairs = {seen.path: after for seen in once if (after := _next_linear(exam, seen))}
    if paths := list(pairs):
        said = f"Nothing lies between it and {named([pairs[paths[0]]])}, so the two compute what "
        said += f"one linear row could.{and_others(paths)}"
        fix = fixes.put_beside(modules, "after", paths, "relu")
        yield Finding(paths[0], "redundant", "note", said, fix)


def _has_idle_bias(exam: PassAnalysis, seen: Seen) -> bool:
    bias, users = exam.weights.get(join(seen.path, "bias")), exam.users.of(seen.node)
    if bias is None or bias.grad is None or not fixes.has_matrix(exam.trial.modules[seen.path]):
        return False
    is_normed = bool(users) and all("BatchNorm" in user.name() for user in users)
    # A norm that is frozen, or runs along another axis, leaves the bias a gradient.
    return is_normed and norm(bias.grad) <= 1e-3 * seen.gradient


def _next_linear(exam: PassAnalysis, seen: Seen) -> str | None:
    first, users = exam.trial.modules[seen.path], exam.users.of(seen.node)
    path = exam.clock.row_of(next(iter(users))) if len(users) == 1 else None
    second = exam.trial.modules.get(path or "")
    if not (isinstance(first, nn.Linear) and isinstance(second, nn.Linear)):
        return None
    # A narrow middle limits the rank, as in an adapter, and that is meant.
    is_narrow = first.out_features < min(first.in_features, second.out_features)
    is_trained = first.weight.requires_grad and second.weight.requires_grad
    fits = first.out_features == second.in_features
    return path if fits and is_trained and not is_narrow else None
