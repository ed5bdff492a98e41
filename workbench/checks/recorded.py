"""The rules that a watched run's figures can support."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from workbench.checks import fixes
from workbench.checks.course import final_loss
from workbench.checks.finding import Finding, Fix, Severity, and_others, named
from workbench.checks.rules import depth, rate, reach, units
from workbench.probe.live.record import FIGURES, StepRecord
from workbench.probe.live.timeline import Timeline
from workbench.rows.row import parent_path

# A unit is dead if it was silent in this many of the latest records.
_LATEST = 5
_BETWEEN = 16
# Rates and gradients settle in this many steps.
_LEAST_STEPS = 5
# A run cannot tell whether the model was trained before, and so asks for more than a trial does.
_SATURATED = 0.75
_SQUASHES = re.compile(r"(hard)?(sigmoid|tanh)|softsign", re.IGNORECASE)
_LAYERS = re.compile(r"linear|conv", re.IGNORECASE)


def findings(run: Timeline) -> list[Finding]:
    """Of the steps since the last edit."""
    since = run.marks[-1][0] if run.marks else 0
    records = [record for record in run.records if record.step >= since]
    return list(filter(None, _Stretch(run, records, since).findings())) if records else []


def _figures(record: StepRecord, what: str, figure: str) -> dict[str, float]:
    values = record.rms if figure == "rms" else record.figures[:, FIGURES.index(figure)]
    pairs = zip(record.keys, values.tolist(), strict=True)
    return {path: value for (path, call, kind), value in pairs if kind == what and not call}


class _Stretch:
    def __init__(self, run: Timeline, records: Sequence[StepRecord], since: int) -> None:
        self._modules, self._steps = run.modules, run.steps - since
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
        self._weighted = set(map(parent_path, _figures(records[0], "weight", "norm")))

    def findings(self) -> Iterator[Finding | None]:
        if not self._records:
            yield self._nonfinite()
            return
        pace, in_depth = self._learning_rate(), self._depth()
        flow = self._dead() or in_depth
        # A rate that is too large kills units, and a fault of the flow distorts the updates.
        cause = pace if pace and not in_depth and pace.severity == "error" else flow or pace
        yield cause
        if not (cause and cause.rule in ("learning_rate", "exploding")):
            yield self._nonfinite()
        yield from self._unreached(zeros_count=not (cause or self._fault))

    def _nonfinite(self) -> Finding | None:
        if (record := self._fault) is None:
            if self._spoilt_at is None:
                return None
            said = f"At step {self._spoilt_at:,} the loss is NaN or infinite."
            return Finding(
                "", "nonfinite", "error", f"{said} wb.diagnose can tell where it arises."
            )
        path, _, what = record.first_fault()
        counts = _figures(record, what, "nonfinite")
        rows = list(_figures(record, "gradient", "norm"))
        if what == "activation" and self._records:
            before = _figures(self._records[-1], what, "nonfinite")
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
        for path in _figures(self._records[-1], "activation", "norm"):
            found += [last] if path in paths and last is not None else []
            last = path if path in self._weighted else last
        return found

    def _hidden(self) -> list[str]:
        """The rows that ran before the last one with weights."""
        order = list(_figures(self._records[-1], "activation", "norm"))
        end = max((at for at, path in enumerate(order) if path in self._weighted), default=0)
        return order[:end]

    def _is_squash(self, path: str) -> bool:
        return bool(_SQUASHES.fullmatch(self._modules.get(path, "").rpartition(".")[2]))

    def _dead(self) -> Finding | None:
        last, found = self._records[-1], {}
        sizes, gradients = _figures(last, "activation", "count"), _figures(last, "gradient", "norm")
        for (path, call), shares in last.units.items():
            seen = [r.units.get((path, call), shares[:0]) for r in self._records[-_LATEST:]]
            table = np.array([each for each in seen if each.shape == shares.shape])
            off, on = int((table == 0).all(0).sum()), int((table == 1).all(0).sum())
            is_told = sizes.get(path, 0) * len(table) >= 64 * len(shares) and path in gradients
            is_most = off >= units.NEARLY_ALL * len(shares) and units.is_lopsided(off, on)
            if is_told and is_most and not self._is_squash(path):
                found[path] = f"{off:,} of its {len(shares):,} units", len(table)
        if not found:
            return None
        (count, steps), paths = next(iter(found.values())), list(found)
        said = f"{count} never fired in the last {steps} recorded steps.{and_others(paths)}"
        return Finding(paths[0], "dead", "warning", said, fixes.initialise(self._feeders(paths)))

    def _saturated(self) -> Finding | None:
        first, last = self._records[0], self._records[-1]
        # The output of a model that is sure of its answers is saturated, and rightly.
        flat = {
            path: 1 - max(float(r.units.get((path, 0), np.ones(1)).mean()) for r in (first, last))
            for path in filter(self._is_squash, self._hidden())
        }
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
        sizes = _figures(record, "activation", "rms")
        gradients = _figures(record, "gradient", "norm")
        return [
            depth.Level(path, path in self._weighted, size, gradients.get(path, 0))
            for path, size in sizes.items()
        ]

    def _cure(self, only: str | None) -> Fix | None:
        trained = map(parent_path, _figures(self._records[-1], "weight_gradient", "norm"))
        layers = [
            p for p in trained if only in (None, p) and _LAYERS.match(self._modules.get(p, ""))
        ]
        kinds = {path: self._modules.get(path) for path in self._hidden()}
        squashes = [path for path, kind in kinds.items() if kind == "sigmoid"]
        return depth.balanced(layers, squashes, "tanh" if "tanh" in kinds.values() else "relu")

    def _ratios(self, record: StepRecord) -> list[float]:
        """Of each row's largest parameter."""
        weights, counts = _figures(record, "weight", "norm"), _figures(record, "weight", "count")
        updates = _figures(record, "update", "norm")
        moving = updates.keys() & weights & _figures(record, "weight_gradient", "norm").keys()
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
        records = [record for record in self._records if _figures(record, "update", "norm")]
        if len(records) < 2:
            return
        updates = [_figures(record, "update", "norm") for record in records]
        zeros = [_figures(record, "weight_gradient", "zeros") for record in records]
        trainable, steps = list(updates[-1]), f"in {len(records)} recorded steps"
        lacking = set(trainable).difference(*zeros)
        if zeros_count and self._steps >= _LEAST_STEPS:
            norms = (_figures(record, "weight_gradient", "norm") for record in records)
            live = {parent_path(path) for each in norms for path, norm in each.items() if norm}
            lacking.update(path for path in trainable if parent_path(path) not in live)
        if tops := reach.topmost(lacking, trainable):
            owners = (self._modules.get(parent_path(top), "") for top in tops)
            severity: Severity = "note" if all(map(reach.is_library, owners)) else "warning"
            row = reach.row_of(tops[-1], trainable)
            said = f"No gradient reached the trainable parameters of {named(tops)} {steps}."
            yield Finding(row, "no_gradient", severity, said)
        # A sample can miss the few rows of a table that moved, a tiny update is lost in rounding,
        # and another optimiser moves its weights between this one's steps.
        before, after = (_figures(record, "weight", "norm") for record in (records[0], records[-1]))
        pulls = _figures(records[-1], "weight_gradient", "norm")
        pulls = {path: pull / (after[path] or math.inf) for path, pull in pulls.items()}
        least = min(
            (pull for path, pull in pulls.items() if updates[-1].get(path)), default=math.inf
        )
        still = {
            path
            for path in pulls
            if path in trainable and pulls[path] > 0.01 * least
            if before.get(path) == after[path] and zeros[-1][path] < 1
            if not any(each.get(path) for each in updates)
        }
        is_visible = max(self._ratios(records[-1]), default=0) > 1e-4
        if is_visible and (tops := reach.topmost(still, trainable)):
            row = reach.row_of(tops[0], trainable)
            said = f"The optimiser lacks {named(tops)}: despite gradients, nothing moved {steps}."
            yield Finding(row, "not_optimised", "warning", said)


def _is_spoilt(record: StepRecord) -> bool:
    if record.is_finite:
        return False
    counts = zip(record.keys, record.figure("nonfinite"), strict=True)
    return any(count and key[2] != "activation" for key, count in counts)
