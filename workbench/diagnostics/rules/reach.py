"""`no_gradient` and `not_optimised`: trainable parameters that never train."""

import sys
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from torch import nn

from workbench.diagnostics import fixes
from workbench.diagnostics.finding import Finding, Fix, Order, Severity, named
from workbench.diagnostics.pass_analysis import PassAnalysis
from workbench.diagnostics.trial_training import TrainingResult
from workbench.execution import autograd_graph as graph
from workbench.rows.row import ancestors, is_within, parent_path

OTHER_MODEL = (
    "The optimiser has none of this model's parameters, so nothing trains. Was it made for another "
    "model, such as the one from before a cell ran again?"
)


def no_gradient(
    exam: PassAnalysis, course: TrainingResult, *, zeros_count: bool
) -> Iterator[Finding]:
    """With `zeros_count`, so do rows whose gradients were all exactly 0 at every step."""
    trainable = [path for path, p in course.weights.items() if p.requires_grad and p.numel()]
    lacking = {path for path in trainable if path not in course.reached}
    if zeros_count:
        live = set(map(parent_path, course.moved))
        lacking |= {path for path in trainable if parent_path(path) not in live}
    tops = topmost(lacking, trainable)
    # When each row last returned. A list of rows never runs itself.
    ran = {
        row: at for at, seen in enumerate(exam.calls) for row in (seen.path, *ancestors(seen.path))
    }
    steps = f"in {len(course.losses)} steps"

    idle = [top for top in tops if top not in ran and top not in course.weights]
    if idle:
        said = (
            f"The forward pass never uses {named(idle)}, so {_count(course, lacking, idle)} never "
            "train. If that is a slip, call it in forward; if not, remove or freeze it."
        )
        yield Finding(idle[0], "no_gradient", "warning", said, _freeze(idle))
    for top in (top for top in tops if top in course.weights):
        owner = parent_path(top)
        severity: Severity = "note" if _is_of_a_library(exam.trial.modules[owner]) else "warning"
        said = f"The parameter {top} had no gradient {steps}, so it never trains."
        yield Finding(owner, "no_gradient", severity, said)

    # All that lies before a cut is one finding.
    cut = {top for top in tops if top in ran}
    order = sorted(
        {*cut, *(parent_path(p) for p in course.moved) & ran.keys()}, key=ran.__getitem__
    )
    for is_cut, stretch in groupby(order, cut.__contains__):
        if is_cut:
            rows = list(stretch)
            is_zero = any(is_within(path, rows[-1]) for path in course.reached)
            yield _cut(exam, rows, ran[rows[-1]], _count(course, lacking, rows), steps, is_zero)


def _cut(
    exam: PassAnalysis, rows: list[str], end: int, count: str, steps: str, is_zero: bool
) -> Finding:
    said = f"No gradient reached {named(rows)} {steps}, so {count} never train."
    for seen in exam.calls[end + 1 :]:
        if seen.has_weights:
            break
        if seen.cuts and exam.is_plain_step(seen.path):
            fix = fixes.take_out(exam.trial.modules, seen.path) if seen.only_cuts else None
            return Finding(seen.path, "no_gradient", "error", f"It cuts the gradient. {said}", fix)
    if all(row and _is_of_a_library(exam.trial.modules[parent_path(row)]) for row in rows):
        said += " A library's model often has such parts for other tasks."
        return Finding(rows[-1], "no_gradient", "note", said, _freeze(rows))
    if is_zero:
        said += " It is exactly 0: look for a step with no slope, or a softmax over one value."
    else:
        said += (
            " Look for a detach, a no_grad, a step through integers, or a result that is dropped."
        )
    return Finding(rows[-1], "no_gradient", "error", said)


def not_optimised(course: TrainingResult) -> Finding | None:
    trainable = [path for path, parameter in course.weights.items() if parameter.requires_grad]
    if not (lacking := course.reached - course.optimised):
        return None
    tops = topmost(lacking, trainable)
    rows = list(dict.fromkeys(row_of(top, course.weights) for top in tops))
    said = f"The optimiser lacks {named(tops)}, so {_count(course, lacking, tops)} never train."
    said += " Was it made before they were? If they are meant to stay, freeze them."
    said = said if course.optimised else OTHER_MODEL
    # `unfreeze` takes whole rows, and must not thaw what was frozen on purpose.
    frozen = course.weights.keys() - trainable
    is_safe = not any(is_within(path, row) for path in frozen for row in rows)
    fix = Fix(f"Add {named(tops)} to the optimiser", (Order("unfreeze", (rows,)),))
    return Finding(rows[0], "not_optimised", "error", said, fix if is_safe else None)


def unregistered(exam: PassAnalysis) -> Finding | None:
    """Parameters that the forward uses, but `model.parameters()` does not list."""
    groups = getattr(exam.trial.settings.optimizer, "param_groups", ())
    known = {*exam.weights.values(), *(p for group in groups for p in group["params"])}
    rows = {
        parameter: row
        for node in graph.walk(exam.loss.grad_fn)
        if not graph.is_data_movement(node)
        for parameter in graph.weights_of(node)
        if parameter not in known and (row := exam.clock.row_of(node)) is not None
    }
    if not rows:
        return None
    said = (
        f"Its forward uses {sum(p.numel() for p in rows):,} parameters that are not registered in "
        "the model, so the optimiser lacks them. Keep layers in an nn.ModuleList or nn.ModuleDict, "
        "not in a plain list or dict, and make none inside forward."
    )
    return Finding(next(iter(rows.values())), "not_optimised", "error", said)


def topmost(some: Collection[str], parameters: Sequence[str]) -> list[str]:
    """The highest rows that have no other parameters than these, and any that are left over."""
    mixed = {above for path in parameters if path not in some for above in ancestors(path)}
    tops = (
        [path, *(above for above in ancestors(path) if above not in mixed)][-1]
        for path in parameters
        if path in some
    )
    return list(dict.fromkeys(tops))


def row_of(top: str, parameters: Collection[str]) -> str:
    """One of `topmost` is a row itself, or a parameter of one."""
    return parent_path(top) if top in parameters else top


def _count(course: TrainingResult, lacking: Collection[str], tops: Sequence[str]) -> str:
    within = (path for path in lacking if any(is_within(path, top) for top in tops))
    return f"{sum(course.weights[path].numel() for path in within):,} parameters"


def _freeze(rows: list[str]) -> Fix:
    return Fix(f"Freeze {named(rows)}", (Order("freeze", (rows,)),))


def _is_of_a_library(module: nn.Module) -> bool:
    return is_library(type(module).forward.__module__)


def is_library(name: str) -> bool:
    """Whether a dotted name is in an installed package, other than torch and this one."""
    package = name.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return "-packages" in file and package not in ("torch", "workbench")
