"""Applies the rules that need a batch or a pass to a watched run, and stores what they find."""

import math
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from workbench.diagnostics import diagnosis  # noqa: F401 (It registers the rules.)
from workbench.diagnostics.activations import ELUS
from workbench.diagnostics.evidence import Activation, Evidence, NeedsModel, TrainingSummary
from workbench.diagnostics.finding import Finding
from workbench.diagnostics.inspection.first_nonfinite import NonfiniteCheck
from workbench.diagnostics.inspection.replay import Replay, undisturbed
from workbench.diagnostics.registry import DATA_RULES, LOOP_RULES, RULES, findings_of
from workbench.diagnostics.run_evidence import INSPECTED
from workbench.diagnostics.trial import Trial
from workbench.diagnostics.trial_evidence import TrialEvidence
from workbench.errors import first_line
from workbench.execution import autograd_graph as graph
from workbench.memory import require_copy_memory, size_of
from workbench.model import progress
from workbench.model.distributed import SHARDED, is_sharded
from workbench.monitoring import readings
from workbench.monitoring.batch_samples import BatchSample, BatchSampler
from workbench.monitoring.events import LoopObserver
from workbench.monitoring.facts import Fact
from workbench.monitoring.guard import Guard
from workbench.monitoring.loss_passes import LossPass
from workbench.monitoring.tape import Caller, Entry, data_of, entries_behind
from workbench.monitoring.watcher import Watcher

# A look takes about as long as five steps. That is no time at all for a model with so few bytes of
# weights and of input, and a hundredth of the time after so many steps.
_SMALL, _AFFORDABLE_STEP = 2**23, 500
# A look waits for the device, so a GPU first gets these steps to fill its queue.
_DEVICE_STEP = 20
# A look copies the weights several times over. With more bytes of them, the user must ask for it.
_LARGE = 2**30
# A loop with several losses, as a GAN's is, gets a look at so many of those of its first steps.
_MAX_LOOKS, _FIRST_STEPS = 3, 8
# The autograd nodes between the last weights and the loss where that is of the usual kind.
_USUAL = {"nll_loss", "nll_loss2d", "log_softmax", "mse_loss", "binary_cross_entropy_with_logits"}
_USUAL |= {"addmm", "mm", "convolution", "add", "mul", "div", "constant_pad_nd"}


class Inspector(LoopObserver):
    """Looks once at a pass, again after each edit, and at the batches as their samples come in.

    It runs the model only where the loop cannot: in the loop's own thread, or once that has ended.
    """

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._timeline = watcher, watcher.timeline
        self._samples = BatchSampler(
            watcher.losses, watcher.transfers, lambda: len(watcher.optimizers)
        )
        self.nonfinite = NonfiniteCheck(watcher, self._can_run_model)
        self._thread: threading.Thread | None = None
        # The latest edit, the step at which the look after it is due, and whether it was taken.
        self._edit: object = None
        self._due: float | None = None
        self._has_looked = False
        # For each loss that has been looked at since then, the lines that called the model for it.
        self._looked: set[tuple[Caller | None, ...]] = set()
        # The numbers of samples, and the edit, with which the batches were last judged.
        self._judged = 0, 0
        self._judged_edit: object = None
        for observer in (self._samples, self, self.nonfinite):
            watcher.events.add(observer)

    def look_now(self) -> None:
        """Take what looks are outstanding. A loop in another thread does so at its next step."""
        self._note_edit()
        if self._can_run_model():
            self._look()
        else:
            self._due = 0
        self._judge_batches()

    def forward_began(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._thread = threading.current_thread()

    def backward_ended(self, losses: Sequence[Tensor]) -> None:
        self._note_edit()
        if (latest := self._latest()) is None:
            return
        if self._has_looked:
            is_early = self._timeline.steps < self._since + _FIRST_STEPS
            is_game = len(self._watcher.optimizers) > 1 and len(self._looked) < _MAX_LOOKS
            if not (is_early and is_game and _callers(latest) not in self._looked):
                return
            self._has_looked = False
        if self._due is None and (model := self._watcher.model()) is not None:
            self._due = self._since + _delay(model, latest, losses)
        if self._due is not None and self._timeline.steps >= self._due:
            self._look()

    def step_ended(self) -> None:
        trained, evaluated = self._counts
        if trained >= max(2 * self._judged[0], 8) or evaluated >= 2 * self._judged[1] + 1:
            self._judge_batches()

    def collect(self) -> None:
        self._judge_batches()

    def close(self) -> None:
        # A short loop on a GPU may end before the look that it would have had on the CPU.
        if self._due == self._since + _DEVICE_STEP and self._can_run_model():
            self._look()
        self._judge_batches()
        if self._has_looked or self._watcher.model() is None:
            self._watcher.losses.latest = None

    @property
    def _counts(self) -> tuple[int, int]:
        return len(self._samples.trained), len(self._samples.evaluated)

    @property
    def _since(self) -> int:
        return self._timeline.marks[-1][0] if self._timeline.marks else 0

    def _can_run_model(self) -> bool:
        thread = self._thread
        return thread in (None, threading.current_thread()) or not (thread and thread.is_alive())

    def _note_edit(self) -> None:
        if self._timeline.marks and self._timeline.marks[-1] is not self._edit:
            self._edit, self._due, self._has_looked = self._timeline.marks[-1], None, False
            self._looked.clear()

    def _latest(self) -> LossPass | None:
        latest = self._watcher.losses.latest
        return latest if latest and latest.step >= self._since else None

    def _look(self) -> None:
        model, latest = self._watcher.model(), self._latest()
        if self._has_looked or model is None or latest is None or latest.value is None:
            return
        self._has_looked = True
        self._looked.add(_callers(latest))
        names = [name for name in RULES if name not in (*LOOP_RULES, *DATA_RULES)]
        try:
            weights = list(model.parameters()) * 2
            require_copy_memory(weights, "Its copies need", "Use wb.diagnose on a smaller model.")
            # A bar from a loop in the background would land in whichever cell is running.
            is_in_cell = threading.current_thread() is threading.main_thread()
            with progress.task("Looking at a step", alone=is_in_cell), undisturbed(model):
                trial, entries = Replay.of(model, latest.value, self._samples.loader_size)
                is_initial = self._timeline.steps <= latest.step == 0
                evidence = _PassEvidence(trial, self._watcher.guard, is_initial=is_initial)
                findings_of(evidence, *names)
        except Exception as error:  # The training matters more, whatever its code does.
            cause = f"{SHARDED}." if is_sharded(model.modules()) else first_line(error)
            note = f"No rule that runs the model was applied. {cause}"
            self._watcher.guard.note(note, warn=False)
        else:
            for found in evidence.findings.values():
                found[:] = [_with_place(finding, evidence, entries[0]) for finding in found]
            is_first = len(self._looked) == 1
            self._store(evidence, [name for name in names if is_first or evidence.findings[name]])

    def _judge_batches(self) -> None:
        if self._samples.trained and (self._counts, self._edit) != (
            self._judged,
            self._judged_edit,
        ):
            self._judged, self._judged_edit = self._counts, self._edit
            evidence = _SampleEvidence(self._samples)
            findings_of(evidence, *DATA_RULES)
            self._store(evidence, DATA_RULES)

    def _store(self, evidence: Evidence, names: Sequence[str]) -> None:
        timeline = self._timeline
        for name in names:
            findings: list[Finding] = evidence.findings[name]
            stored = [fact for fact in timeline.facts if fact.name == INSPECTED + name]
            current = {fact.path for fact in stored if fact.step >= self._since}
            if current == {finding.path for finding in findings} and name in DATA_RULES:
                continue  # Only its figures would change.
            timeline.drop_fact(INSPECTED + name)
            for finding in findings:
                details = {"severity": finding.severity, "message": finding.message}
                fact = Fact(INSPECTED + name, timeline.steps, finding.path, finding.place, details)
                timeline.unsaved[fact.name, fact.path] = finding
                timeline.add_fact(fact)


def _callers(found: LossPass) -> tuple[Caller | None, ...]:
    entries = entries_behind(found.value) if found.value else []
    return tuple(entry.caller for entry in entries if entry.is_row)


def _with_place(finding: Finding, evidence: Evidence, first: Entry) -> Finding:
    """One without a line of the user's gets the line that calls its row, or else the model."""
    if finding.place or finding.operation or finding.severity == "note":
        return finding
    calls = (call for call in evidence.first_pass.calls.calls if call.row == finding.path)
    caller = next((call.caller for call in calls if call.caller and finding.path), first.caller)
    return finding.see(caller.place if caller else None)


def _delay(model: nn.Module, latest: LossPass, losses: Sequence[Tensor]) -> float:
    """After how many steps a look is worth its time."""
    size, entries = (
        size_of(model.parameters()),
        entries_behind(latest.value) if latest.value else [],
    )
    if size > _LARGE:
        return math.inf
    is_small = size + size_of(constant.tensor for constant in data_of(entries)) <= _SMALL
    is_time_first = any(getattr(row, "batch_first", None) is False for row in model.modules())
    if is_small or is_time_first or not all(map(_is_usual, losses)):
        is_on_device = isinstance(latest.loss, Tensor) and readings.stays_on_device(latest.loss)
        return _DEVICE_STEP * is_on_device
    return _AFFORDABLE_STEP


def _is_usual(loss: Tensor) -> bool:
    nodes = list(graph.walk(loss.grad_fn, lambda node: not _is_layer(node)))
    names = {graph.name_of(node) for node in nodes if not graph.is_data_movement(node)}
    is_broadcast = any(map(graph.named("Expand"), nodes))
    has_logs = "log_softmax" in names or not names & {"nll_loss", "nll_loss2d"}
    return bool(names) and names <= _USUAL and has_logs and not is_broadcast


def _is_layer(node: graph.Node) -> bool:
    """Whether it takes weights. Frozen ones, as in a head above adapters, are not in the graph."""
    is_product = graph.named("Addmm", "Mm", "Convolution")(node)
    return bool(graph.weights_of(node)) or (is_product and len(graph.sources(node)) == 1)


class _PassEvidence(TrialEvidence):
    """Evidence from passes alone. How the training goes is for the run to say."""

    def __init__(self, trial: Trial, guard: Guard, *, is_initial: bool) -> None:
        super().__init__(trial)
        self._guard, self.is_initial = guard, is_initial

    def failed(self, rule: str, error: Exception) -> None:
        self._guard.note(f"The rule {rule} was not applied. {first_line(error)}", warn=False)

    @property
    def training(self) -> TrainingSummary:
        raise NeedsModel

    def outputs(self, when: str) -> Any:
        raise NeedsModel

    @cached_property
    def activations(self) -> list[Activation]:
        """An optimiser may soon bring an ELU off its flat part, which the run would show."""
        return [each for each in super().activations if each.name not in ELUS]

    @property
    def _fails_at_once(self) -> bool:
        return False

    def has_fallen_to(self, share: float) -> bool:
        return False

    @property
    def has_stalled(self) -> bool:
        return True

    @property
    def last_weights(self) -> dict[str, nn.Parameter]:
        return self.first_pass.weights


class _SampleEvidence(Evidence):
    """The samples of a run's batches, which is all that the rules about data read."""

    starts_finite = True

    def __init__(self, samples: BatchSampler) -> None:
        self._trained, self._evaluated = list(samples.trained), list(samples.evaluated)

    @property
    def batches(self) -> list[BatchSample]:
        return self._trained

    @property
    def evaluated_batches(self) -> list[BatchSample]:
        return self._evaluated

    def _unknown(self, *args: Any, **kwargs: Any) -> Any:
        raise NeedsModel

    training = calls = activations = property(_unknown)
    outputs = has_matrix = is_recurrent = _unknown
