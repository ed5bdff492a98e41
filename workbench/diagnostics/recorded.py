"""The rules that a watched run's figures can support."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest

import numpy as np

from workbench.diagnostics import fixes
from workbench.diagnostics.finding import Finding, Fix, Severity, and_others, named
from workbench.diagnostics.rules import depth, rate, reach, units
from workbench.diagnostics.trial_training import final_loss
from workbench.monitoring.record import LEVELS, StepRecord
from workbench.monitoring.timeline import Timeline
from workbench.monitoring.units import can_die
from workbench.rows.row import join, parent_path

# A unit is dead if it was silent in this many of the latest records.
_LATEST = 5
_BETWEEN = 16
# Rates and gradients settle in this many steps.
_LEAST_STEPS = 5
# A run cannot tell whether the model was trained before, and so asks for more than a trial does.
_SATURATED = 0.75
_SQUASHES = re.compile(r"(hard)?(sigmoid|tanh)|softsign", re.IGNORECASE)
_ELUS = re.compile(r"(onnx_?)?[cs]?elu", re.IGNORECASE)
# These have a slope below zero, until their outputs are as close to it as `_FLAT`.
_SMOOTH = re.compile(r"gelu|silu|swish|mish|softplus", re.IGNORECASE)
_FLAT = 0.004
_LAYERS = re.compile(r"linear|conv", re.IGNORECASE)


def findings(run: Timeline) -> list[Finding]:
    """Of the steps since the last edit."""
    since = run.marks[-1][0] if run.marks else 0
    records = [record for record in run.records if record.step >= since]
    return list(filter(None, _Stretch(run, records, since).findings())) if records else []


def _is_flat(record: StepRecord, path: str, call: int, kind: str) -> bool:
    """Whether most of an activation's outputs are where it has no slope."""
    quantiles = record.quantiles[record.keys.index((path, call, "activation"))]
    low, median, high = quantiles[np.searchsorted(LEVELS, (0.2, 0.5, 0.8))]
    return bool(low == high or (_SMOOTH.search(kind) and abs(median) < _FLAT))


class _Stretch:
    """The records and metrics since the last edit, with a method for each rule."""

    def __init__(self, run: Timeline, records: Sequence[StepRecord], since: int) -> None:
        self._modules, self._steps = run.modules, run.steps - since
        self._not_optimised = set(run.not_optimised)
        logged = {n: [p for p in s.points if p[0] >= since] for n, s in run.metrics.items()}
        name = next((n for n in sorted(logged, key=len) if "loss" in n and "val" not in n), "")
        self._losses = [value for _, value in logged.get(name, ())]
        spoilt = (step for step, value in logged.get(name, ()) if not math.isfinite(value))
        self._spoilt_at = next(spoilt, None)
        self._rates = {value for _, value in logged.get("lr", ())}
        # A mask puts infinities into healthy activations, so those alone do not count.
        self._fault = next((record for record in records if _is_spoilt(record)), None)
        sound = [r for r in records if not self._fault or r.step < self._fault.step]
        # The first, the latest and some between, since a live view asks again and again.
        between = sound[_LATEST : -_LATEST : len(sound) // _BETWEEN + 1]
        self._records = [*sound[:_LATEST], *between, *sound[_LATEST:][-_LATEST:]]
        self._weighted = set(map(parent_path, records[0].by_path("weight", "norm")))

    def findings(self) -> Iterator[Finding | None]:
        if not self._records:
            yield self._nonfinite()
            return
        pace, in_depth = self._learning_rate(), self._depth()
        flow = self._dead() or self._dead_in_forward() or in_depth
        # A rate that is too large kills units, and a fault of the flow distorts the updates.
        cause = pace if pace and not in_depth and pace.severity == "error" else flow or pace
        yield cause
        if not (cause and cause.rule in ("learning_rate", "exploding")):
            yield self._nonfinite()
        yield from self._unreached(zeros_count=not (cause or self._fault))
        yield self._left_out()

    def _nonfinite(self) -> Finding | None:
        if (record := self._fault) is None:
            if self._spoilt_at is None:
                return None
            said = f"At step {self._spoilt_at:,} the loss is NaN or infinite."
            return Finding(
                "", "nonfinite", "error", f"{said} wb.diagnose can tell where it arises."
            )
        path, _, what = record.first_fault()
        counts = record.by_path(what, "nonfinite")
        rows = list(record.by_path("gradient", "norm"))
        if what == "activation" and self._records:
            before = self._records[-1].by_path(what, "nonfinite")
            path = next((p for p, count in counts.items() if count and not before.get(p)), path)
        count, advice = int(counts.get(path, 1)), ""
        if what == "activation":
            where, advice = "its output", " Look at the input too." * (path == next(iter(counts)))
        elif what != "gradient":
            where, path = f"the {what.replace('_', ' ')} of {path}", parent_path(path)
        elif path not in rows[:-1]:
            where = "the gradient from the loss"
        else:
            where = f"the gradient that comes back to {named([path])}"
            # In a sequential the next row made it. Elsewhere the parent's own code may have.
            is_chain = self._modules.get(parent_path(path)) == "sequential"
            path = rows[rows.index(path) + 1] if is_chain else parent_path(path)
        said = f"At step {record.step:,}, {where} is NaN or infinite in {count:,} of its values."
        return Finding(path, "nonfinite", "error", said + advice)

    def _feeders(self, paths: Sequence[str]) -> list[str]:
        """The last row with weights that ran before each."""
        found: list[str] = []
        last = None
        for path in self._records[-1].by_path("activation", "norm"):
            found += [last] if path in paths and last is not None else []
            last = path if path in self._weighted else last
        return found

    def _hidden(self) -> list[str]:
        """The rows that ran before the last one with weights."""
        order = list(self._records[-1].by_path("activation", "norm"))
        end = max((at for at, path in enumerate(order) if path in self._weighted), default=0)
        return order[:end]

    def _is_squash(self, path: str) -> bool:
        return bool(_SQUASHES.fullmatch(self._modules.get(path, "").rpartition(".")[2]))

    def _dead(self) -> Finding | None:
        last, found = self._records[-1], {}
        sizes, gradients = last.by_path("activation", "count"), last.by_path("gradient", "norm")
        for (path, call), shares in last.units.items():
            seen = [r.units.get((path, call), shares[:0]) for r in self._records[-_LATEST:]]
            table = np.array([each for each in seen if each.shape == shares.shape])
            off, on = int((table == 0).all(0).sum()), int((table == 1).all(0).sum())
            is_told = sizes.get(path, 0) * len(table) >= 64 * len(shares) and path in gradients
            is_most = off >= units.NEARLY_ALL * len(shares) and units.is_lopsided(off, on)
            kind = self._modules.get(path, "")
            if not (is_told and is_most and can_die(kind)) or self._is_squash(path):
                continue
            if _is_flat(last, path, call, kind):
                found[path] = f"{off:,} of its {len(shares):,} units", len(table)
        if not found:
            return None
        (count, steps), paths = next(iter(found.values())), list(found)
        said = f"{count} never fired in the last {steps} recorded steps.{and_others(paths)}"
        return Finding(paths[0], "dead", "warning", said, fixes.initialise(self._feeders(paths)))

    def _dead_in_forward(self) -> Finding | None:
        """A call such as `F.relu` is no row, so it shows only in the layers on either side."""
        if self._steps < _LEAST_STEPS:
            return None
        latest = self._records[-_LATEST:]
        first, *others = (self._before_dead_calls(record) for record in latest)
        if not (paths := [path for path in first if all(path in each for each in others)]):
            return None
        said = (
            f"The activation after it never fired in the last {len(latest)} recorded steps, so no "
            "gradient came back through it."
        )
        return Finding(paths[-1], "dead", "warning", said, fixes.initialise(paths[-1:]))

    def _before_dead_calls(self, record: StepRecord) -> list[str]:
        """The layers that get no gradient, and whose outputs are negative or become zeros."""
        gradients = record.by_path("gradient", "norm")
        highest = record.by_path("activation", "max")
        sizes = record.by_path("weight_gradient", "norm")
        layers = [path for path in gradients if path in self._weighted]
        weights, updates = record.by_path("weight", "norm"), record.by_path("update", "norm")
        before_rows = self._feeders([path for path, _ in record.units])
        found = []
        for path, following in zip_longest(layers, layers[1:], fillvalue=""):
            arriving = gradients.get(following, 0)
            # A weight's gradient is that of the layer's output, times its input.
            passed = sizes.get(join(following, "weight"), math.inf) / arriving if arriving else 1
            is_cut = gradients[path] == 0 and (highest[path] < 0 or passed == 0)
            # Far below zero, a GELU or a SiLU still lets a trace through, in both directions.
            is_faint = highest[path] < -3 and gradients[path] < 1e-3 * arriving and passed < 0.1
            # Adam learns from a trace, and an activation that is a row is judged by its outputs.
            weight = join(path, "weight")
            is_moving = updates.get(weight, 0) > 3e-4 * weights.get(weight, 0)
            if is_cut or (is_faint and not is_moving and path not in before_rows):
                found.append(path)
        return found

    def _is_at_floor(self, path: str, record: StepRecord) -> bool:
        """Whether an ELU's outputs are all within a hundredth of its lower limit."""
        low, high = (record.by_path("activation", end).get(path, 0) for end in ("min", "max"))
        return high < -0.1 and high < 0.99 * low

    def _saturated(self) -> Finding | None:
        first, last = self._records[0], self._records[-1]
        # The output of a model that is sure of its answers is saturated, and rightly.
        flat = {
            path: 1 - max(float(r.units.get((path, 0), np.ones(1)).mean()) for r in (first, last))
            for path in filter(self._is_squash, self._hidden())
        }
        for path in self._hidden():
            is_elu = _ELUS.fullmatch(self._modules.get(path, "").rpartition(".")[2])
            if is_elu and self._is_at_floor(path, first) and self._is_at_floor(path, last):
                flat[path] = 1.0
        if not (paths := [path for path, share in flat.items() if share >= _SATURATED]):
            return None
        said = f"{flat[paths[0]]:.0%} of its values are saturated, and pass next to no gradient."
        said += and_others(paths)
        fix = fixes.initialise(self._feeders(paths))
        return Finding(paths[0], "saturated", "warning", said, fix)

    def _depth(self) -> Finding | None:
        """Only what was so from the start, and still is."""
        start, end = (self._levels(record) for record in (self._records[0], self._records[-1]))
        if depth.exploding(end, self._cure) and (found := depth.exploding(start, self._cure)):
            return found
        if len(self._losses) > 1 and 0 <= final_loss(self._losses) < 0.5 * self._losses[0]:
            return None
        lasts = depth.vanishing(end, end, self._cure)
        return self._saturated() or (lasts and depth.vanishing(start, end, self._cure))

    def _levels(self, record: StepRecord) -> list[depth.Level]:
        sizes = record.by_path("activation", "rms")
        gradients = record.by_path("gradient", "norm")
        return [
            depth.Level(path, path in self._weighted, size, gradients.get(path, 0))
            for path, size in sizes.items()
        ]

    def _cure(self, only: str | None) -> Fix | None:
        trained = map(parent_path, self._records[-1].by_path("weight_gradient", "norm"))
        layers = [
            p for p in trained if only in (None, p) and _LAYERS.match(self._modules.get(p, ""))
        ]
        kinds = {path: self._modules.get(path) for path in self._hidden()}
        squashes = [path for path, kind in kinds.items() if kind == "sigmoid"]
        return depth.balanced(layers, squashes, "tanh" if "tanh" in kinds.values() else "relu")

    def _ratios(self, record: StepRecord) -> list[float]:
        """Of each row's largest parameter that the learning rate has a say in."""
        weights, counts = record.by_path("weight", "norm"), record.by_path("weight", "count")
        updates = record.by_path("update", "norm")
        gradients = record.by_path("weight_gradient", "norm")
        moving = [
            path
            for path in updates
            if path in weights and gradients.get(path) and path not in self._not_optimised
        ]
        largest = {parent_path(path): path for path in sorted(moving, key=counts.__getitem__)}
        return [updates[path] / weights[path] for path in largest.values() if weights[path] > 0]

    def _learning_rate(self) -> Finding | None:
        ratios = [found for record in self._records if (found := self._ratios(record))]
        if not ratios:
            return None
        typical, largest = max(float(np.median(each)) for each in ratios), max(map(max, ratios))
        first, finite = [*self._losses, 0][0], list(filter(math.isfinite, self._losses))
        has_shot_up = bool(finite) and rate.has_risen(max(finite), first, rate.SPIKE)
        has_diverged = has_shot_up and rate.has_risen(final_loss(self._losses), first, 1)
        usual = "where about 1e-3 is usual."
        severity: Severity
        if typical > 10 * rate.LARGE or (typical > rate.LARGE and (has_diverged or self._fault)):
            said = f"A step changes the weights by {typical:.2g} times their size, {usual}"
            said += f" The loss rose from {first:.3g} to {max(finite):.3g}." if has_shot_up else ""
            said += f" By step {self._fault.step:,} it gave NaN or inf." if self._fault else ""
            severity, ratio = "error", float(np.median(ratios[0]))
        elif largest < rate.SMALL / 4 and self._steps >= _LEAST_STEPS and len(self._rates) < 2:
            # There is nothing left to learn, or the loop passes over steps that are not finite.
            if (self._losses and 0 <= first < 0.05) or self._spoilt_at is not None:
                return None
            said = f"No layer's weights changed by more than {largest:.1e} of their size in a step"
            severity, said, ratio = "warning", f"{said}, {usual}", typical
        else:
            return None
        better = max(self._rates, default=0) * 1e-2 / ratio if ratio else 0
        fix = fixes.set_rate(10.0 ** min(round(math.log10(better)), -1)) if better else None
        return Finding("", "learning_rate", severity, said, fix)

    def _unreached(self, *, zeros_count: bool) -> Iterator[Finding]:
        """Only trainable parameters have updates, and only where an optimiser is watched."""
        records = [record for record in self._records if record.by_path("update", "norm")]
        if len(records) < 2:
            return
        trainable = list(records[-1].by_path("update", "norm"))
        norms = [record.by_path("weight_gradient", "norm") for record in records]
        lacking, steps = set(trainable).difference(*norms), f"in {len(records)} recorded steps"
        if zeros_count and self._steps >= _LEAST_STEPS:
            live = {parent_path(path) for each in norms for path, norm in each.items() if norm}
            lacking.update(path for path in trainable if parent_path(path) not in live)
        if tops := reach.topmost(lacking, trainable):
            owners = (self._modules.get(parent_path(top), "") for top in tops)
            severity: Severity = "note" if all(map(reach.is_library, owners)) else "warning"
            row = reach.row_of(tops[-1], trainable)
            said = f"No gradient reached the trainable parameters of {named(tops)} {steps}."
            yield Finding(row, "no_gradient", severity, said)

    def _left_out(self) -> Finding | None:
        """Parameters that have gradients, are not in the optimiser, and are moved by no other."""
        first, last = self._records[0], self._records[-1]
        trainable = list(last.by_path("update", "norm"))
        has_none = self._not_optimised.issuperset(trainable)
        if first is last and not (has_none and self._steps >= _LEAST_STEPS):
            return None
        still = self._not_optimised & last.by_path("weight_gradient", "norm").keys()
        for figure in ("norm", "mean", "min", "max"):
            before, after = (record.by_path("weight", figure) for record in (first, last))
            moved = {path for path in after if path in before and before[path] != after[path]}
            # Another optimiser takes whole rows, even if one of their weights stands still.
            rows = set(map(parent_path, moved & self._not_optimised))
            still = {path for path in still if parent_path(path) not in rows}
            has_none = has_none and not moved
        if not (tops := reach.topmost(still, trainable)):
            return None
        if has_none:
            return Finding("", "not_optimised", "error", reach.OTHER_MODEL)
        said = f"The optimiser lacks {named(tops)}: despite gradients, nothing moved."
        return Finding(reach.row_of(tops[0], trainable), "not_optimised", "warning", said)


def _is_spoilt(record: StepRecord) -> bool:
    if record.is_finite:
        return False
    counts = zip(record.keys, record.figure("nonfinite"), strict=True)
    return any(count and key[2] != "activation" for key, count in counts)
