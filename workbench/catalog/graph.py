"""A container whose rows read and write named values, as a U-Net's or an ONNX file's do."""

from collections import defaultdict
from functools import lru_cache
from heapq import heappop, heappush
from typing import Any, NamedTuple

from workbench.catalog.chain import Container
from workbench.errors import TableError

Names = tuple[str, ...]
# For each child: its name, what it reads, what it writes, and what graphs below it read by name.
# An empty name is an optional input that is not given, or an output that is not kept.
Wiring = tuple[tuple[str, Names, Names, Names], ...]


class Plan(NamedTuple):
    """The order in which a graph runs its rows."""

    # The wiring in an order that can run, each step with the values that it is the last to need.
    steps: tuple[tuple[str, Names, Names, Names, Names], ...]
    # What it reads from the graphs around it.
    captured: Names


class Graph(Container):
    """Rows that read and write named values. It takes its inputs in order or by name."""

    def __init__(self, inputs: Names = ("x",), outputs: Names = ()) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, outputs
        self.wiring: Wiring = ()

    def forward(self, /, *args: Any, **named: Any) -> Any:
        plan, rows = plan_of(self.inputs, self.outputs, self.wiring), self._modules
        values = given_values(self.inputs, plan.captured, args, named)
        for name, reads, writes, outer, dead in plan.steps:
            row: Any = rows[name]
            try:
                given = map(values.__getitem__, reads)
                result = row(*given, **{value: values[value] for value in outer})
                values.update(_by_name(result, writes))
            except Exception as error:
                name_row(error, name)
                raise
            values[""] = result = None
            for value in dead:
                del values[value]
        results = tuple(values[name] for name in self.outputs)
        return results[0] if len(results) == 1 else results

    def extra_repr(self) -> str:
        return f"inputs={self.inputs}, outputs={self.outputs}"


@lru_cache(maxsize=256)
def plan_of(inputs: Names, outputs: Names, wiring: Wiring) -> Plan:
    """Rows run in the table's order, as far as their inputs allow. A cycle is left out."""
    made = [writes for _, _, writes, _ in wiring]
    producers = {v: at for at, writes in enumerate(made) for v in writes if v}
    wanted = [(*reads, *outer) for _, reads, _, outer in wiring]
    needs = [{producers[v] for v in each if v in producers} for each in wanted]
    waiting = defaultdict(list)
    for at, earlier in enumerate(needs):
        for producer in earlier:
            waiting[producer].append(at)
    ready, order = [at for at, earlier in enumerate(needs) if not earlier], []
    while ready:
        order.append(wiring[done := heappop(ready)])
        for at in waiting[done]:
            needs[at].remove(done)
            if not needs[at]:
                heappush(ready, at)
    steps, later = [], {"", *outputs}
    for name, reads, writes, outer in reversed(order):
        dead = {*reads, *writes, *outer} - later
        later |= dead
        steps.append((name, reads, writes, outer, tuple(dead)))
    captured = later - {"", *inputs, *producers}
    return Plan(tuple(reversed(steps)), tuple(sorted(captured)))


def steps_of(graph: Graph) -> tuple[tuple[str, Names, Names, Names, Names], ...]:
    return plan_of(graph.inputs, graph.outputs, graph.wiring).steps


def given_values(
    inputs: Names, captured: Names, args: Any, named: dict[str, Any]
) -> dict[str, Any]:
    """Bind a call's arguments to the names of the graph's inputs."""
    values = dict(zip(inputs, args, strict=False))
    takes = f"It takes {len(inputs)} inputs ({', '.join(inputs)})"
    if len(args) > len(inputs):
        raise TableError(f"{takes}, not {len(args)}.")
    for name in named:
        if name in values or name not in (*inputs, *captured):
            raise TableError(f"{takes}, and has no place for {name!r}.")
    values |= named
    for at, name in enumerate((*inputs, *captured)):
        if name not in values:
            raise TableError(f"{takes}, and input {at} ({name}) is missing.")
    return values | {"": None}


def _by_name(result: Any, names: Names) -> Any:
    is_several = len(names) != 1 and isinstance(result, tuple | list)
    parts = result if is_several else (result,)
    if len(parts) < len(names):
        cause = f"It has {len(names)} outputs in its options, but returns {len(parts)}."
        raise TableError(cause)
    return zip(names, parts, strict=False)


def name_row(error: Any, name: str) -> None:
    """Add the row's name to an error, since a traceback shows only the loop."""
    if hasattr(error, "row"):
        error.row = f"{name}.{error.row}" if error.row else name
    else:
        error.add_note(f"In the graph's row {name!r}.")
