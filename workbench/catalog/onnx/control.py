"""Operators whose subgraphs are their rows, and the stand-in for one that cannot run."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any

import torch
from torch import Tensor

from workbench.catalog.graph import Graph, name_row, plan_of, steps_of
from workbench.catalog.onnx.operator import LATEST, Operator, operator
from workbench.catalog.onnx.sequences import on_one_device
from workbench.catalog.onnx.types import Anything, Bool, Int, OperatorError, wrong_shape
from workbench.catalog.registry import kind_of
from workbench.errors import TableError
from workbench.rows import limits

_ROLES = {"If": ("then_branch", "else_branch"), "Loop": ("body",)}
# Counts the trips of the outermost loop that is running, and of all within it.
_TRIPS: ContextVar[Iterator[int] | None] = ContextVar("trips", default=None)


class WithGraphs(Operator):
    """An operator with subgraphs. It gets the outer values that they read as keywords."""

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
        graphs = [_Subgraph(name, graph, outer) for name, graph in self.graphs().values()]
        values = self.arguments(inputs)
        try:
            results = type(self).function(*values, graphs=graphs)
        except OperatorError as error:
            raise self._explained(error, values) from None
        return results[0] if len(results) == 1 else results


class _Subgraph:
    """A subgraph bound to the outer values that it reads. A call returns a tuple."""

    def __init__(self, name: str, graph: Graph, outer: dict[str, Any]) -> None:
        self._name, self._graph, self.count = name, graph, len(graph.outputs)
        captured = plan_of(graph.inputs, graph.outputs, graph.wiring).captured
        self._outer = {value: outer[value] for value in captured if value in outer}

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        try:
            results = self._graph(*inputs, **self._outer)
        except Exception as error:
            name_row(error, self._name)
            raise
        return (results,) if self.count == 1 else results

    def has_fixed_condition(self) -> bool:
        """Whether a loop body's first output, its condition, is the same on every trip."""
        graph = self._graph
        varying = {*graph.inputs[:1], *graph.inputs[2:]}
        for name, reads, writes, outer, _ in steps_of(graph):
            row = graph._modules[name]
            kind = kind_of(type(row)) if isinstance(row, Operator) and not row._modules else None
            if not (kind and kind.deterministic) or varying.intersection(reads + outer):
                varying.update(filter(None, writes))
        return varying.isdisjoint(graph.outputs[:1])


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
    with _counting() as made:
        while (M is None or len(trips) < M) and _truth("cond", goes_on):
            # Exporters give a `while` the largest M, so a large one alone says nothing.
            is_long = M is None or limits.MAX_TRIPS < M
            if len(trips) == 1 and is_long and body.has_fixed_condition():
                number = "endless" if M is None else f"{M:,}"
                raise _too_many(f"It would take {number} trips")
            if (total := next(made)) > limits.MAX_TRIPS:
                raise _too_many(f"It takes {total:,} trips or more, with the loops around it")
            goes_on, *results = body(torch.tensor(len(trips), device="cpu"), goes_on, *carried)
            carried = results[: len(carried)]
            trips.append(results[len(carried) :])
    if trips:
        scans = [torch.stack(on_one_device(list(each))) for each in zip(*trips, strict=True)]
    else:
        scans = _no_trips(body, carried) if body.count > 1 + len(carried) else []
    return (*carried, *scans)


@contextmanager
def _counting() -> Iterator[Iterator[int]]:
    token = _TRIPS.set(made := _TRIPS.get() or count(1))
    try:
        yield made
    finally:
        _TRIPS.reset(token)


def _too_many(what: str) -> TableError:
    fix = "Give it a smaller trip count M, or a condition that turns false."
    return limits.exceeded(what, limits.MAX_TRIPS, fix)


def _no_trips(body: Any, carried: list[Any]) -> list[Tensor]:
    """The empty scan outputs of a loop that never ran. One trial trip gives their shapes."""
    trip, goes_on = torch.tensor(0, device="cpu"), torch.tensor(True, device="cpu")
    try:
        results = body(trip, goes_on, *carried)[1 + len(carried) :]
    except TableError:
        return [torch.empty(0, device="cpu")] * (body.count - 1 - len(carried))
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
