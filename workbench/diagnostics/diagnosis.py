"""Applies the rules to a trial, in an order that gives one finding for one cause."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from torch import nn

from workbench.diagnostics import fixes
from workbench.diagnostics.activations import Site, activity
from workbench.diagnostics.finding import Finding, Fix
from workbench.diagnostics.pass_analysis import PassAnalysis, examine
from workbench.diagnostics.rules import depth, inputs, outputs, reach, units
from workbench.diagnostics.rules.broadcast import loss_broadcast
from workbench.diagnostics.rules.mixing import batch_mixing
from workbench.diagnostics.rules.nonfinite import nonfinite
from workbench.diagnostics.rules.rate import SMALL, learning_rate
from workbench.diagnostics.rules.redundant import redundant
from workbench.diagnostics.rules.symmetric import symmetric
from workbench.diagnostics.trial import Trial
from workbench.diagnostics.trial_training import TrainingResult, train


def diagnose(trial: Trial) -> list[Finding]:
    return list(filter(None, _findings(trial)))


def _findings(trial: Trial) -> Iterator[Finding | None]:
    exam = _examined(trial)
    yield from redundant(exam)
    if not math.isfinite(exam.loss.item()):  # Nothing else can be measured.
        yield nonfinite(trial, train(trial, in_depth=True))
        return
    yield batch_mixing(trial)
    yield loss_broadcast(exam)
    misfit = outputs.softmax_twice(exam) or outputs.logits_for_logarithms(exam)
    yield (misfit := misfit or outputs.output_range(exam))

    sites = activity(trial)
    if scale := inputs.input_scale(exam, sites):
        yield scale
        trial = inputs.standardised(trial)
        exam, sites = _examined(trial), activity(trial)

    # Each of these can cause those after it.
    course = train(trial, in_depth=True)
    flow = None if course.has_failed and len(course.losses) == 1 else _flow(exam, sites, course)
    is_data = course.origin is not None and course.origin.is_data
    rate = None if flow or is_data else learning_rate(exam, course)
    if misfit and rate and course.largest_update < SMALL:
        rate = None  # A squashed output passes little gradient.
    yield flow or rate
    if is_data or not (rate or (flow and flow.rule == "exploding")):
        yield nonfinite(trial, course)

    yield reach.unregistered(exam)
    yield (unheld := reach.not_optimised(course))
    is_sound = not (flow or rate or unheld or course.has_failed) and course.largest_update > 0
    yield from reach.no_gradient(exam, course, zeros_count=is_sound or not (flow or course.moved))


def _examined(trial: Trial) -> PassAnalysis:
    with trial.copy() as sandbox:
        return examine(trial, sandbox)


def _flow(exam: PassAnalysis, sites: Sequence[Site], course: TrainingResult) -> Finding | None:
    """The first fault in how signals and gradients get through the layers."""
    found = None if course.has_failed else symmetric(exam, course)
    found = found or units.dead(exam, sites) or units.saturated(exam, sites)
    if found or exam.is_trained:
        return found
    start, cure = _levels(exam), partial(_cure, exam, sites)
    return depth.exploding(start, cure) or depth.vanishing(start, _levels(course.end), cure)


def _levels(exam: PassAnalysis | None) -> list[depth.Level]:
    if exam is None:
        return []
    rows = [depth.Level(s.path, s.has_weights, s.size, s.gradient) for s in exam.calls]
    return [depth.Level(None, False, exam.input.size, exam.input.gradient), *rows]


def _cure(exam: PassAnalysis, sites: Sequence[Site], only: str | None) -> Fix | None:
    modules = exam.trial.modules
    rows = {seen.path: modules[seen.path] for seen in exam.calls if seen.has_weights}
    rows = {
        path: row for path, row in rows.items() if any(p.requires_grad for p in row.parameters())
    }
    last = next(reversed(rows), None)
    rows = {path: row for path, row in rows.items() if only in (None, path)}
    recurrent = [path for path, row in rows.items() if isinstance(row, nn.RNNBase | nn.RNNCellBase)]
    layers = [
        path
        for path, row in rows.items()
        if fixes.has_matrix(row) and path not in recurrent and not isinstance(row, nn.Embedding)
    ]
    # One after the last layer shapes the output, and must stay.
    hidden = [site for site in sites if last not in site.feeders and site.path not in recurrent]
    squashes = [site.path for site in hidden if type(modules[site.path]) is nn.Sigmoid]
    usual = Counter(site.name for site in hidden).most_common(1)
    cure = depth.balanced(layers, list(dict.fromkeys(squashes)), usual[0][0] if usual else "")
    return fixes.together(cure, fixes.initialise(recurrent))
