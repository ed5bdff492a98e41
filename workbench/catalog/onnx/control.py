"""Operators whose subgraphs are their rows, and the stand-in for one that cannot run."""

from collections.abc import Iterator
from contextvars import ContextVar
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor

from workbench.catalog.graph import Graph, steps_of
from workbench.catalog.onnx.operator import LATEST, Operator, operator
from workbench.catalog.onnx.portable import Subgraph
from workbench.catalog.onnx.sequences import on_one_device
from workbench.catalog.onnx.types import (
    Anything,
    Bool,
    Int,
    Ints,
    OperatorError,
    invalid,
    unsupported,
    wrong_shape,
)
from workbench.catalog.registry import kind_of
from workbench.errors import TableError
from workbench.rows import limits

_ROLES = {"If": ("then_branch", "else_branch"), "Loop": ("body",), "Scan": ("body",)}
# Counts the trips of the outermost loop that is running, and of all within it.
_TRIPS: ContextVar[Iterator[int] | None] = ContextVar("trips", default=None)


class WithGraphs(Operator):
    """An operator with subgraphs. It gets the outer values that they read as keywords."""

    # In the second pass of a width edit, an If takes the branch that the example does not.
    is_flipped = False

    def branches_on_weights(self) -> bool:
        tensors = chain(self.parameters(), (t for t in self.buffers() if t.ndim > 1))
        return self.op_type == "If" and next(tensors, None) is not None

    def graphs(self) -> dict[str, tuple[str, Graph]]:
        """By role, each with its row's name. Rows that are not named for one go by their order."""
        roles = _ROLES[self.op_type]
        others = (name for name in self._modules if name not in roles)
        found = {}
        for role in roles:
            name = role if role in self._modules else next(others, "")
            if not isinstance(graph := self._modules.get(name), Graph):
                raise TableError(f"It needs a graph below it as its {role}.", column="depth")
            found[role] = name, graph
        return found

    def forward(self, /, *inputs: Any, **outer: Any) -> Any:
        graphs = [_Bounded(name, graph, outer) for name, graph in self.graphs().values()]
        graphs = graphs[::-1] if self.is_flipped else graphs
        values = self.arguments(inputs)
        token = _TRIPS.set(_TRIPS.get() or count(1))
        try:
            results = type(self).function(*values, **self.attributes, graphs=graphs)
        except OperatorError as error:
            raise self._explained(error, values) from None
        finally:
            _TRIPS.reset(token)
        return results[0] if len(results) == 1 else results


class _Bounded(Subgraph):
    """A subgraph that refuses more trips than the limit, since a file may ask for endless ones."""

    def begin_trip(self, number: int, most: int | None) -> None:
        # Exporters give a `while` the largest M, so a large one alone says nothing.
        is_long = most is None or most > limits.MAX_TRIPS
        if number == 1 and is_long and self._has_fixed_condition():
            raise _too_many(f"It would take {'endless' if most is None else f'{most:,}'} trips")
        if (total := next(_TRIPS.get() or count(1))) > limits.MAX_TRIPS:
            raise _too_many(f"It takes {total:,} trips or more, with the loops around it")

    def _has_fixed_condition(self) -> bool:
        """Whether a loop body's first output, its condition, is the same on every trip."""
        graph = self.graph
        varying = {*graph.inputs[:1], *graph.inputs[2:]}
        for name, reads, writes, outer, _ in steps_of(graph):
            row = graph._modules[name]
            kind = kind_of(type(row)) if isinstance(row, Operator) and not row._modules else None
            if not (kind and kind.deterministic) or varying.intersection(reads + outer):
                varying.update(filter(None, writes))
        return varying.isdisjoint(graph.outputs[:1])


def _too_many(what: str) -> TableError:
    fix = "Give it a smaller trip count M, or a condition that turns false."
    return limits.exceeded(what, limits.MAX_TRIPS, fix)


def _truth(name: str, value: Tensor) -> bool:
    if value.numel() != 1:
        raise wrong_shape(name, f"it has {value.numel()} values, not 1")
    return bool(value)


_CONTROL: Any = {"base": WithGraphs, "outputs": LATEST, "container": True}


@operator("If", **_CONTROL)
def if_(cond: Bool, *, graphs: Any = ()) -> Any:
    """Runs the graph `then_branch` or `else_branch` below it."""
    return graphs[not _truth("cond", cond)]()


@operator("Loop", **_CONTROL)
def loop(
    M: Int | None = None, cond: Bool | None = None, *v_initial: Anything, graphs: Any = ()
) -> Any:
    """Runs the graph `body` below it on the trip's number, the condition and the carried values."""
    body, carried = graphs[0], list(v_initial)
    goes_on = torch.tensor(True, device="cpu") if cond is None else cond
    trips: list[list[Tensor]] = []
    while (M is None or len(trips) < M) and _truth("cond", goes_on):
        body.begin_trip(len(trips), M)
        goes_on, *results = body(torch.tensor(len(trips), device="cpu"), goes_on, *carried)
        carried = results[: len(carried)]
        trips.append(results[len(carried) :])
    if trips:
        return *carried, *_stacked(trips)
    start = torch.tensor(0, device="cpu"), torch.tensor(True, device="cpu")
    return *carried, *_no_trips(body, [*start, *carried], 1 + len(carried))


@operator("Scan", **_CONTROL)
def scan(
    *initial_state_and_scan_inputs: Anything,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
    directions: Ints | None = None,
    opset: int = LATEST,
    graphs: Any = (),
) -> Any:
    """Runs the graph `body` below it on the state and on one slice of each scanned input."""
    values, body = initial_state_and_scan_inputs, graphs[0]
    if opset < 9:  # It takes the lengths of a batch's sequences first, and scans each by itself.
        if values[0] is not None:
            raise unsupported("opset", "sequences of different lengths need opset 9 or later")
        options: Any = {"num_scan_inputs": num_scan_inputs, "scan_input_directions": directions}
        samples = zip(*values[1:], strict=True)
        return tuple(_stacked([scan(*each, **options, graphs=graphs) for each in samples]))
    if not 0 < num_scan_inputs <= len(values):
        raise invalid("num_scan_inputs", f"it must be from 1 to {len(values)}")
    state, scanned = values[:-num_scan_inputs], list(values[-num_scan_inputs:])
    for at, x in enumerate(scanned):
        x = x.movedim(scan_input_axes[at], 0) if scan_input_axes else x
        scanned[at] = x.flip(0) if scan_input_directions and scan_input_directions[at] else x
    if len(set(map(len, scanned))) > 1:
        raise invalid("num_scan_inputs", "the scanned inputs differ in their lengths")
    trips = []
    for number in range(len(scanned[0])):
        body.begin_trip(number, 0)
        results = body(*state, *(x[number] for x in scanned))
        state = results[: len(state)]
        trips.append(results[len(state) :])
    slices = (x.new_zeros(x.shape[1:]) for x in scanned)
    outputs = _stacked(trips) if trips else _no_trips(body, [*state, *slices], len(state))
    for at, y in enumerate(outputs):
        y = y.flip(0) if scan_output_directions and scan_output_directions[at] else y
        outputs[at] = y.movedim(0, scan_output_axes[at]) if scan_output_axes else y
    return *state, *outputs


def _stacked(trips: list[Any]) -> list[Tensor]:
    return [torch.stack(on_one_device(list(each))) for each in zip(*trips, strict=True)]


def _no_trips(body: Any, inputs: list[Any], skipped: int) -> list[Tensor]:
    """The empty scan outputs of a loop that never ran. One trial trip gives their shapes."""
    try:
        results = body(*inputs)[skipped:] if body.count > skipped else ()
    except (OperatorError, RuntimeError, ValueError, IndexError):
        return [torch.empty(0, device="cpu")] * (body.count - skipped)
    return [result.new_empty(0, *result.shape) for result in results]


class Unknown(Operator):
    """Stands for a node that cannot run, and keeps it so that it can be written back."""

    @property
    def problem(self) -> str:
        reason = self.attributes.get("reason", "it is unknown")
        return f"{self.attributes['op']} cannot run: {reason}."

    def forward(self, *inputs: Any) -> Any:
        raise TableError(f"{self.problem} Replace or remove this row.")


@operator("Unknown", domain="none", base=Unknown, outputs=LATEST)
def unknown(*inputs: Anything, op: str, reason: str = "it is unknown") -> None:
    """A file's node that cannot run here. It is written back as it was."""
