"""Keeps a pass's outputs and their gradients, as far as a budget of memory allows."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, Self

from torch import Tensor

from workbench.analysis.attention.weights import Attention
from workbench.errors import TableError, suggest
from workbench.execution.gradient_hooks import on_gradient
from workbench.execution.statistics import Summary, pool, summarise
from workbench.memory import format_bytes, require_memory, size_of
from workbench.model.nested import map_tensors, tensors_in

BUDGET = 2e9
# Autograd holds most outputs until the backward pass. After so many bytes, ask if more will fit.
_MEMORY_CHECK_INTERVAL = 2**27


@dataclass(frozen=True)
class Budget:
    """The rows in `keep` count against `size`, but are never left out."""

    size: float = BUDGET
    keep: Collection[str] = ()

    @classmethod
    def of(cls, size: float, keep: str | Iterable[str]) -> Self:
        if not (isinstance(size, Real) and size >= 0):
            raise TableError(f"budget is a number of bytes, such as 2e9, not {size!r}.")
        return cls(size, frozenset([keep] if isinstance(keep, str) else keep))

    def require_rows(self, paths: Collection[str]) -> None:
        for path in self.keep:
            if path not in paths:
                raise TableError(f"There is no row {path!r} to keep{suggest(str(path), paths)}")

    def refusal(self, path: str) -> TableError:
        cause = f"Its tensors were left out, to stay within {format_bytes(self.size)}."
        return TableError(f"{cause} Pass keep=[{path!r}], or a larger budget=.", row=path)


@dataclass(frozen=True)
class Record:
    """A value, and its gradient in the same structure, with None where no gradient arrived."""

    value: Any
    gradient: Any
    # In place of those two, where they were left out.
    figures: tuple[Summary | None, Summary | None] | None = None

    def summaries(self) -> tuple[Summary | None, Summary | None]:
        return self.figures or (
            _summary(_activations_in(self.value)),
            _summary(tensors_in(self.gradient)),
        )


class TensorRecorder:
    """The tensors in a value as they are now, and their gradients once those arrive."""

    def __init__(self, value: Any, *, keeps: bool = True) -> None:
        self._gradients: list[Tensor | Summary | None] = []
        self._keeps = keeps
        self._value = map_tensors(self._tap, value)
        if not keeps:
            self.reduce()

    def _tap(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            on_gradient(tensor, partial(self._arrived, len(self._gradients)))
        self._gradients.append(None)
        # `detach` shares storage, so a later in-place ReLU would overwrite the record.
        return tensor.detach().clone() if self._keeps else tensor.detach()

    def _arrived(self, position: int, gradient: Tensor) -> None:
        if self._gradients[position] is None:
            self._gradients[position] = gradient if self._keeps else summarise([gradient])

    def reduce(self) -> None:
        """From now on, only figures."""
        self._value, self._keeps = _summary(_activations_in(self._value)), False

    def record(self) -> Record:
        if not self._keeps:
            arrived = [each for each in self._gradients if isinstance(each, Summary)]
            return Record(None, None, (self._value, pool(arrived) if arrived else None))
        gradients = iter(self._gradients)
        return Record(self._value, map_tensors(lambda _: next(gradients), self._value))


class ActivationStore:
    """The largest rows go first, so that the most remain. The model's own output goes last."""

    def __init__(self, budget: Budget) -> None:
        self.taps: dict[str, list[TensorRecorder]] = defaultdict(list)
        self.left_out: set[str] = set()
        self._budget = budget
        self._sizes: Counter[str] = Counter()
        self._attentions: Counter[str] = Counter()
        self._largest: list[tuple[bool, int, str]] = []
        self._total = self._unchecked = 0

    def add(self, path: str, output: Any, attentions: list[Attention]) -> None:
        """`attentions` are all so far. They count with their row, and are taken out with it."""
        tensors = [tensor for tensor in tensors_in(output) if not tensor.is_nested]
        size = size_of([*tensors, *(tensor for tensor in tensors if tensor.requires_grad)])
        self._require_room(size, tensors)
        if path not in self.left_out:
            own = [found for found in attentions if found.row == path]
            new, self._attentions[path] = own[self._attentions[path] :], len(own)
            self._make_room(path, size + size_of(tensors_in([found.weights for found in new])))
        if self.left_out:
            attentions[:] = [found for found in attentions if found.row not in self.left_out]
        self.taps[path].append(TensorRecorder(output, keeps=path not in self.left_out))

    def _make_room(self, path: str, size: int) -> None:
        self._sizes[path] += size
        self._total += size
        if path not in self._budget.keep:
            heapq.heappush(self._largest, (not path, -self._sizes[path], path))
        if not path and size > self._budget.size and path not in self._budget.keep:
            self._leave_out(path)  # The others need not go for one that cannot stay.
        while self._total > self._budget.size and self._largest:
            self._leave_out(heapq.heappop(self._largest)[-1])

    def _leave_out(self, path: str) -> None:
        if path not in self.left_out:
            self.left_out.add(path)
            self._total -= self._sizes[path]
            for tap in self.taps.get(path, ()):
                tap.reduce()

    def _require_room(self, size: int, tensors: list[Tensor]) -> None:
        self._unchecked += size
        if self._unchecked > _MEMORY_CHECK_INTERVAL:
            self._unchecked = 0
            fix = "Try a smaller batch."
            require_memory(
                max(size, _MEMORY_CHECK_INTERVAL),
                tensors[0].device,
                "The pass needs a further",
                fix,
            )


def _activations_in(value: Any) -> list[Tensor]:
    """Masks and indices beside an activation would only blur its figures."""
    tensors = tensors_in(value)
    return [tensor for tensor in tensors if tensor.is_floating_point()] or tensors


def _summary(tensors: list[Tensor]) -> Summary | None:
    return summarise(tensors) if tensors else None
