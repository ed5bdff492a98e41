"""The rules about a loop's batches: what they hold, and how they follow each other."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

import numpy as np

from workbench.diagnostics.evidence import Evidence
from workbench.diagnostics.finding import Finding
from workbench.diagnostics.registry import rule
from workbench.execution.sums import Array
from workbench.monitoring.batch_samples import BatchSample

_MIN_BATCHES = 4
# Labels are judged in runs of at least so many, however small the batches are.
_WINDOW = 16
# Cohen's kappa for two labels of one batch. It is 0 for shuffled data, and 1 for sorted data.
_SORTED = 0.4
# The share of the inputs' variance within a batch. It is 1 for shuffled data.
_CORRELATED = 0.4
# So many equal targets are no chance, unless the loop has come round to the same inputs before.
_MANY, _SOME = 2000, 64
# Limits on evaluation inputs beside training inputs: the ratio of their deviations, and the
# distance of their means in deviations.
_RESCALED, _SHIFTED = 1.8, 2.0


@rule(of_data=True, unless=["constant_inputs"])
def same_batch(evidence: Evidence) -> Finding | None:
    return _repeated_in_training(evidence.batches) or _repeated_in_evaluation(
        evidence.evaluated_batches
    )


def _repeated_in_evaluation(batches: Sequence[BatchSample]) -> Finding | None:
    for _, group in groupby(batches, lambda batch: batch.step):
        one = list(group)
        is_same = len({(batch.rows.tobytes(), batch.targets.tobytes()) for batch in one}) == 1
        if (
            len(one) > 2
            and is_same
            and all(batch.drawer for batch in one)
            and len(set(_keys(one))) > 1
        ):
            message = (
                f"An evaluation draws {len(one)} batches, and all are the same one, so its figures "
                "cover only those samples. Make the iterator once, or go through the loader with "
                "`for`."
            )
            return Finding("", "same_batch", "warning", message).see(one[-1].place)
    return None


def _repeated_in_training(batches: Sequence[BatchSample]) -> Finding | None:
    if len(batches) < _MIN_BATCHES or len({b.rows.tobytes() for b in batches}) > 1:
        return None
    # Noise may be drawn afresh for one batch, but its labels are not.
    is_labelled = all(b.is_alone and b.drawer and b.kind == "class" for b in batches[1:])
    if len({batch.others for batch in batches}) > 1 and not is_labelled:
        return None
    # With nothing else at hand, it is full-batch training, or one batch is overfitted on purpose.
    if 2 * sum(batch.has_more for batch in batches[1:]) < len(batches):
        return None
    message = (
        f"The first {len(batches)} batches are all the same one, though the loop has more data, so "
        "the model learns only those samples. Go through the loader with `for`, or advance the "
        "index. To overfit one batch on purpose, take it once, before the loop."
    )
    return Finding("", "same_batch", "warning", message).see(batches[-1].place)


@rule(of_data=True)
def constant_inputs(evidence: Evidence) -> Finding | None:
    batches = evidence.batches
    if not batches or not all(batch.is_alone for batch in batches):
        return None
    is_labelled = any(len(np.unique(batch.targets)) > 1 for batch in batches)
    is_drawn = all(batch.drawer for batch in batches) and len(batches) >= _MIN_BATCHES
    count = sum(len(batch.rows) for batch in batches)
    if (
        count < _WINDOW
        or not (is_labelled or is_drawn)
        or min(len(b.rows) for b in batches[:2]) < 4
    ):
        return None
    if not all((batch.rows == batch.rows[0]).all() for batch in batches):
        return None
    what = "has the same input" if batches[0].rows.any() else "has an input of zeros"
    message = (
        f"Every sample of a batch {what}, in all {len(batches)} batches that were looked at, so "
        "the model can learn only the average target. Check that the data set uses its index and "
        "returns a fresh array, and that no cast or division rounds the values away."
    )
    return Finding("", "constant_inputs", "error", message).see(batches[0].place)


@rule(of_data=True, unless=["constant_inputs", "same_batch"])
def constant_targets(evidence: Evidence) -> Finding | None:
    batches = evidence.batches
    # Contrastive losses put the positive first, and compare several inputs.
    if not batches or not all((b.kind or b.has_mask) and b.is_alone for b in batches):
        return None
    # A mask's checksum stands for its values only where that is 0.
    values = (
        b.targets if b.kind else [np.nan if b.others[0] else 0] * len(b.rows) for b in batches
    )
    targets = np.concatenate(list(values))
    if (targets != targets[:1]).any():
        return None
    distinct = len(set(rows := list(_keys(batches))))
    if not (distinct >= _MANY or (distinct >= _SOME and len(rows) >= 1.5 * distinct)):
        return None
    message = (
        f"All {len(targets):,} targets so far are {targets[0]:g}, so the model learns to give that "
        "for any input. Shuffle the data if it is sorted, and check how the targets are made: a "
        "cast to integers or an argmax over one column makes them all 0."
    )
    caller = batches[0].loss_caller
    return Finding("", "constant_targets", "warning", message).see(caller.place if caller else None)


@rule(of_data=True, unless=["constant_inputs"])
def one_class_batches(evidence: Evidence) -> Finding | None:
    batches = evidence.batches
    if not batches or not all(b.kind in ("class", "binary") or b.has_labels for b in batches):
        return None
    windows = list(_windows(batches))
    if len(windows) < 2 or len({batch.rows.tobytes() for batch in batches}) < 2:
        return None
    within, overall = np.mean(list(map(_agreement, windows))), _agreement(np.concatenate(windows))
    commonest = [Counter(window.tolist()).most_common(1)[0] for window in windows]
    if overall == 1 or (within - overall) / (1 - overall) < _SORTED:
        return None
    # A critic may be stepped on real and on generated samples in turn.
    changes = sum(a[0] != b[0] for a, b in pairwise(commonest))
    if batches[0].kind == "binary" and changes > 0.6 * (len(windows) - 1):
        return None
    share = sum(count for _, count in commonest) / sum(map(len, windows))
    message = (
        f"The data comes sorted by class: {share:.0%} of a batch's samples have the same label, of "
        f"{len(np.unique(np.concatenate(windows)))} that were seen. Each step then undoes the "
        "steps of other classes. Shuffle the data, with `shuffle=True` for a DataLoader."
    )
    return Finding("", "one_class_batches", "warning", message).see(batches[0].place)


@rule(of_data=True, unless=["constant_inputs", "same_batch", "one_class_batches", "input_drift"])
def correlated_batches(evidence: Evidence) -> Finding | None:
    batches = [b for b in evidence.batches if b.is_normed and b.is_float and len(b.rows) >= 4]
    if len(batches) < 4 * _MIN_BATCHES or len({b.rows.shape[1] for b in batches}) > 1:
        return None
    within = np.mean([batch.rows[:, :-1].var(0, ddof=1) for batch in batches])
    overall = np.concatenate([batch.rows[:, :-1] for batch in batches]).var(0).mean()
    if not within < _CORRELATED * overall:
        return None
    message = (
        f"The samples within a batch are much alike: they show {within / overall:.0%} of the "
        "inputs' variance. The batch norms then remove what sets the batch apart, and learn "
        "statistics that do not hold in eval mode. Shuffle the samples across batches."
    )
    return Finding("", "correlated_batches", "warning", message).see(batches[0].place)


def _windows(batches: Sequence[BatchSample]) -> Iterator[Array]:
    """The labels of each step, or of several steps where one has too few."""
    waiting: list[Array] = []
    for _, group in groupby(batches, lambda batch: batch.step):
        waiting += [batch.targets[batch.targets >= 0].round() for batch in group]
        if sum(map(len, waiting)) >= _WINDOW:
            yield np.concatenate(waiting)
            waiting = []


def _agreement(labels: Array) -> float:
    """The chance that two different samples have the same label."""
    counts = np.unique(labels, return_counts=True)[1]
    return float((counts * (counts - 1)).sum() / (len(labels) * (len(labels) - 1)))


def _keys(batches: Sequence[BatchSample]) -> Iterator[bytes]:
    return (row.tobytes() for batch in batches for row in batch.rows)


@rule(of_data=True, unless=["constant_inputs", "same_batch"])
def unpaired_targets(evidence: Evidence) -> Finding | None:
    batches = evidence.batches
    if not batches or not all(b.kind and b.is_alone for b in batches):
        return None
    # A contrastive loss has the same labels in every batch.
    if len({batch.targets[:4].tobytes() for batch in batches}) < 2:
        return _stale_targets(batches)
    # Targets that are worked out from the labels may be those of pairs within the batch.
    if any(batch.label_sum not in (None, batch.targets.sum()) for batch in batches):
        return None
    seen: dict[bytes, list[float]] = defaultdict(list)
    for batch in batches:
        for row, target in zip(batch.rows, batch.targets.tolist(), strict=False):
            seen[row.tobytes()].append(target)
    # Inputs that recur within a batch are discrete, and their targets may rightly vary.
    repeats = sum(len(b.rows) - len(set(_keys([b]))) for b in batches) / sum(
        map(len, seen.values())
    )
    pairs = [pair for targets in seen.values() for pair in pairwise(targets)]
    if len(pairs) < _SOME or len(seen) < _SOME or repeats > 0.01 or not _has_epochs(seen):
        return None
    targets = np.array([target for each in seen.values() for target in each])
    # An agent's targets are worked out afresh, and so do not recur.
    if batches[0].kind == "real" and len(np.unique(targets)) > 1.1 * len(seen):
        return None
    chance, changed = 1 - _agreement(targets), sum(a != b for a, b in pairs) / len(pairs)
    if chance < 0.1 or changed < 0.8 * chance:
        return None
    message = (
        f"When an input comes round again, it has another target {changed:.0%} of the time, which "
        "is as good as chance. The inputs and the targets are shuffled or indexed apart. Use one "
        "permutation for both, or one data set that holds both."
    )
    return Finding("", "unpaired_targets", "error", message).see(batches[0].place)


def _stale_targets(batches: Sequence[BatchSample]) -> Finding | None:
    """Samplers that balance the classes give the same labels too, but in a regular order."""
    labels = batches[0].targets
    is_drawn = sum(bool(batch.drawer) for batch in batches) >= 2 * _MIN_BATCHES
    if not is_drawn or len(labels) < _WINDOW or _has_period(labels):
        return None
    if len({batch.rows.tobytes() for batch in batches}) < _MIN_BATCHES:
        return None
    if len({batch.targets.tobytes() for batch in batches if len(batch.targets) == len(labels)}) > 1:
        return None
    message = (
        f"All {len(batches)} batches have other inputs, but the very same targets. Check that the "
        "loss gets this batch's targets, and not a variable from before the loop."
    )
    caller = batches[0].loss_caller
    return Finding("", "unpaired_targets", "error", message).see(caller.place if caller else None)


def _has_period(labels: Array) -> bool:
    """Whether the labels come in runs of one length, or repeat themselves."""
    runs = {len(list(run)) for _, run in groupby(labels.tolist())}
    shifts = range(1, len(labels) // 2 + 1)
    is_ordered = len(runs) == 1 and (runs != {1} or bool((np.diff(labels) == 1).all()))
    return is_ordered or any(np.array_equal(labels[at:], labels[:-at]) for at in shifts)


def _has_epochs(seen: dict[bytes, list[float]]) -> bool:
    """Whether inputs recur about equally often, unlike the contexts of a text."""
    counts = np.array([len(targets) for targets in seen.values()])
    return bool(counts.max() <= 4 * counts.mean() + 4)


@rule(of_data=True, unless=["constant_inputs"])
def validation_inputs(evidence: Evidence) -> Finding | None:
    if not (trained := [b for b in evidence.batches if b.is_float and b.is_alone]):
        return None
    first = trained[0]
    alike = [b for b in evidence.evaluated_batches if b.is_float and _layout(b) == _layout(first)]
    # A dummy input has no spread.
    evaluated = [batch for batch in alike if batch.rows[:, :-1].std() > 0]
    if min(sum(len(b.rows) for b in batches) for batches in (trained, evaluated)) < 2 * _WINDOW:
        return None
    (mean, std), (other_mean, other_std) = _moments(trained), _moments(evaluated)
    # A model of one or two inputs is often drawn over a grid that goes beyond its data.
    margin = 5 if first.rows.shape[1] <= 4 else 1
    ratio = max(std, other_std) / max(min(std, other_std), 1e-30)
    shift = abs(mean - other_mean) / max(std, other_std)
    if not (ratio > margin * _RESCALED or shift > margin * _SHIFTED):
        return None
    message = (
        f"The training inputs have a mean of {mean:.3g} and a deviation of {std:.3g}, but the "
        f"evaluated ones have {other_mean:.3g} and {other_std:.3g}. Scale and normalise both in "
        "the same way, with the statistics of the training data."
    )
    return Finding("", "validation_inputs", "warning", message).see(evaluated[0].place)


@rule(of_data=True, unless=["one_class_batches", "constant_targets"])
def unseen_classes(evidence: Evidence) -> Finding | None:
    batches = evidence.batches
    if not (batches and evidence.evaluated_batches) or any(b.kind != "class" for b in batches):
        return None
    seen, counts = np.unique(np.concatenate([b.targets for b in batches]), return_counts=True)
    labels = np.concatenate([[], *(batch.targets for batch in evidence.evaluated_batches)])
    rows = list(_keys(batches))
    # Only a second epoch shows that training has no more classes to come.
    if counts.min() < _WINDOW or len(rows) < 1.5 * len(set(rows)):
        return None
    what = "the evaluated samples are of classes that training never sees"
    if len(labels) < _WINDOW:
        labels, what = np.array(batches[0].classes), "the data set's classes never come in training"
    # Metric learning is evaluated on other classes on purpose, and has many.
    if not len(labels) or (share := 1 - np.isin(labels, seen).mean()) < 0.2 or len(seen) > _SOME:
        return None
    message = (
        f"{share:.0%} of {what}. The data was probably sorted by class when it was split. Shuffle "
        "it before the split."
    )
    place = evidence.evaluated_batches[0].place
    return Finding("", "unseen_classes", "warning", message).see(place)


@rule(of_data=True)
def scrambled_inputs(evidence: Evidence) -> Finding | None:
    for batch in evidence.batches[:1]:
        # The input may be all of the tensor that it is a view of, or some of its rows.
        for given, made in (
            (batch.base_shape, batch.shape),
            (batch.base_shape[1:], batch.shape[1:]),
        ):
            sizes = [[size for size in shape if size > 1] for shape in (given, made)]
            if sizes[0] != sizes[1] and sorted(sizes[0]) == sorted(sizes[1]):
                message = (
                    f"The input of shape {batch.shape} is a view of one of {batch.base_shape}. "
                    "A view or a reshape keeps the values in their old order, so it scrambles the "
                    "axes instead of swapping them. Use `permute` or `transpose` for the swap."
                )
                return Finding("", "scrambled_inputs", "warning", message).see(batch.place)
    return None


def _layout(batch: BatchSample) -> tuple[int, ...]:
    """Pictures may be evaluated at another size."""
    return batch.module, len(batch.shape), *batch.shape[1:][: 1 if len(batch.shape) > 3 else None]


def _moments(batches: Sequence[BatchSample]) -> tuple[float, float]:
    values = np.concatenate([batch.rows[:, :-1].ravel() for batch in batches], dtype=float)
    return float(values.mean()), float(values.std())
