"""A fast path through a graph of operators, for calls that no hook or tracer is watching.

The first call with inputs of some shapes checks every row, and computes all that depends only on
those shapes. Later calls run just the functions that are left. `fusion.py` puts single kernels in
the place of some groups of rows.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from inspect import signature
from itertools import chain, count
from operator import attrgetter, is_, itemgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from workbench import _torch
from workbench.catalog.graph import Graph, given_values, steps_of
from workbench.catalog.onnx.fusion import Call, Fuser, Fusion, Source
from workbench.catalog.onnx.operator import Operator
from workbench.catalog.onnx.packing import PackedWeight
from workbench.catalog.onnx.types import OperatorError
from workbench.catalog.registry import kind_of
from workbench.errors import TableError

_MAX_PROGRAMS = 64
# A larger value is worked out each time rather than kept.
_MAX_KEPT_SIZE = 1024
# What these return has a shape that depends on values which are not plain settings.
_BY_VALUES = {"NonZero", "NonMaxSuppression", "Range", "SplitToSequence", "Compress", "Unique"}
_RESHAPING = {"Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_OF_SHAPES = {"Shape", "Size"}
# These return new memory. Without gradients, some can instead write into their first input.
_FRESH = {"Conv", "Gemm", "MatMul", "BatchNormalization", "ReduceMean", "Pow", "Softmax"}
_FRESH |= {"LayerNormalization", "Gelu", "MaxPool"}
_IN_PLACE = {
    op: getattr(Tensor, f"{op.lower()}_") for op in ("Add", "Sub", "Mul", "Div", "Relu", "Erf")
}
_HOOKS = attrgetter("_forward_hooks", "_forward_pre_hooks")
_BACKWARD_HOOKS = attrgetter("_backward_hooks", "_backward_pre_hooks")
_STORES = attrgetter("_parameters", "_buffers")
_TENSOR_META = attrgetter("shape", "dtype", "device")
_MODES = torch.is_grad_enabled, torch.is_inference_mode_enabled, _torch.is_any_autocast_enabled
_NOT_FUSED = _torch.is_any_autocast_enabled, _torch.has_dual_level


class OperatorGraph(Graph):
    """A graph of ONNX operators without subgraphs, which can take the fast path."""

    def forward(self, /, *args: Any, **named: Any) -> Any:
        is_traced = torch.compiler.is_compiling() or _torch.is_jit_tracing()
        if not (is_traced or _torch.has_global_module_hooks()):
            if not ((known := _PROGRAMS.get(self)) and known.is_current(self)):
                known = _PROGRAMS[self] = _Programs(self)
            # After a failure, the ordinary pass below fails too, and says in which row and why.
            with suppress(OperatorError, TableError, RuntimeError, ValueError, IndexError):
                if (results := known.run(self, args, named)) is not None:
                    return results[0] if len(results) == 1 else results
        return super().forward(*args, **named)

    def _get_name(self) -> str:
        return "Graph"


class _Step(NamedTuple):
    """One function call, which reads and writes positions in a program's list of values."""

    function: Callable[..., Any]
    reads: list[int]
    settings: dict[str, Any]
    writes: list[int]
    dead: list[int]


class _Program(NamedTuple):
    """The steps that run a graph for inputs of one shape, dtype and device."""

    # The list to start with, which begins with places for the inputs and the rows' tensors.
    values: list[Any]
    steps: list[_Step]
    results: list[int]

    def run(self, tensors: list[Tensor]) -> tuple[Any, ...]:
        values = tensors + self.values[len(tensors) :]
        for function, reads, settings, writes, dead in self.steps:
            result = function(*[values[at] for at in reads], **settings)
            if type(result) is tuple:
                for at, part in zip(writes, result, strict=False):
                    values[at] = part
            else:
                values[writes[0]] = result
            for at in dead:
                values[at] = None
        return tuple(values[at] for at in self.results)


class _Programs:
    """A graph's programs, which are valid for as long as its rows stay as they are."""

    def __init__(self, graph: Graph) -> None:
        self._rows: list[Any] = graph.parts()
        self._dicts = list(map(vars, self._rows))
        self._size = sum(map(len, self._dicts))
        self._hooks = list(chain.from_iterable(map(_HOOKS, self._rows)))
        self._backward_hooks = list(chain.from_iterable(map(_BACKWARD_HOOKS, self._rows)))
        self._is_plain = all(
            isinstance(r, Operator) and not vars(r).keys() & {"forward", "_compiled_call_impl"}
            for r in self._rows
        )
        # Each call checks these, so leave out the rows that can have no such thing.
        rows: dict[str, Any] = graph._modules if self._is_plain else {}
        wired = {name: len(reads) for name, reads, _, _ in graph.wiring}
        holders = {row: None for name, row in rows.items() if _may_hold(row, wired.get(name, 0))}
        self._stores = list(chain.from_iterable(map(_STORES, holders)))
        editable = (row for row in rows.values() if row in holders or _has_options(row.function))
        self._with_options = list(map(vars, editable))
        self._with_settings = [
            vars(r) for r in rows.values() if any(s.spec.read for s in r.slots())
        ]
        self._parts = list(self._parts_of(graph))
        self._by_key: dict[Any, _Program] = {}
        self._packed = defaultdict[Operator, PackedWeight](PackedWeight)

    def _parts_of(self, graph: Graph) -> Iterable[Any]:
        """The objects that an edit of the graph would replace."""
        return chain(
            (graph.inputs, graph.outputs, graph.wiring),
            graph._modules.values(),
            map(itemgetter("attributes"), self._with_options),
            map(itemgetter("given"), self._with_settings),
        )

    def is_current(self, graph: Graph) -> bool:
        # Replacing a row's forward, or compiling it, adds an attribute.
        if sum(map(len, self._dicts)) != self._size or len(graph._modules) != len(self._rows):
            return False
        return all(map(is_, self._parts, self._parts_of(graph)))

    def run(self, graph: Graph, args: Any, named: dict[str, Any]) -> tuple[Any, ...] | None:
        is_hooked = any(self._hooks) or (torch.is_grad_enabled() and any(self._backward_hooks))
        if is_hooked or not self._is_plain:
            return None
        given = given_values(graph.inputs, (), args, named)
        inputs = [given[name] for name in graph.inputs]
        if any(type(value) is not Tensor for value in inputs):
            return None
        tensors = [*inputs, *chain.from_iterable(map(dict.values, filter(None, self._stores)))]
        modes = [is_enabled() for is_enabled in _MODES]
        # Rows that hold the same tensor read it from one place.
        places = map(dict[int, int]().setdefault, map(id, tensors), count())
        is_observed = _torch.current_dispatch_mode() or has_torch_function(tensors)
        constants = {} if is_observed else _constants(tensors, len(inputs))
        may_fuse = not (is_observed or any(is_enabled() for is_enabled in _NOT_FUSED))
        key = (*modes, may_fuse, *map(_TENSOR_META, tensors), *places, *constants.items())
        if program := self._by_key.get(key):
            return program.run(tensors)
        if len(self._by_key) == _MAX_PROGRAMS:
            del self._by_key[next(iter(self._by_key))]
        compiler = _Compiler(graph, tensors, constants)
        self._by_key[key], results = compiler.compile(self._packed if may_fuse else None)
        return results


@cache
def _has_options(function: Callable[..., Any]) -> bool:
    return any(p.kind is p.KEYWORD_ONLY for p in signature(function).parameters.values())


def _may_hold(row: Operator, wired: int) -> bool:
    """Whether it has tensors, or an input that is left for one."""
    slots = row.slots()
    is_full = wired == len(slots) and all(s.is_required and not s.is_variadic for s in slots)
    return bool(row._parameters or row._buffers) or not is_full


def _constants(tensors: list[Tensor], start: int) -> dict[int, Any]:
    """By place, the values of the rows' single numbers and sizes, which a program relies on."""
    return {
        at: tuple(t.tolist()) if t.ndim else t.item()
        for at, t in enumerate(tensors[start:], start)
        if type(t) is Tensor and t.is_cpu and not t.requires_grad
        if not t.ndim or (t.ndim == 1 and t.dtype is torch.int64 and len(t) <= _MAX_KEPT_SIZE)
    }


_PROGRAMS: WeakKeyDictionary[Graph, _Programs] = WeakKeyDictionary()


def _calls(graph: Graph) -> list[Call]:
    """The rows in an order that can run. Constants come first, for the patterns that use them."""
    rows: Any = graph._modules
    calls = [
        Call(rows[name], reads, writes, rows[name].by_slot([value or None for value in reads]))
        for name, reads, writes, _, _ in steps_of(graph)
    ]
    is_source = ("Constant", "Identity")
    return sorted(calls, key=lambda call: bool(call.reads) or call.row.op_type not in is_source)


class _Compiler:
    """Runs the graph once, and notes what a later call must do again."""

    def __init__(self, graph: Graph, tensors: list[Tensor], constants: Iterable[int]) -> None:
        self._graph, self._values = graph, list[Any](tensors)
        self._held = {id(tensor): at for at, tensor in enumerate(tensors)}
        self._places = {name: at for at, name in enumerate(graph.inputs)}
        # Places whose value, or whose shape, follows from the inputs' shapes alone.
        self._kept: dict[int, Any] = {at: tensors[at] for at in constants}
        self._given = len(tensors)
        self._shaped = set(range(len(tensors)))
        # Places whose memory no other value shares.
        self._own: set[int] = set()
        self._places[""] = self._keep(None)

    def compile(
        self, packed: defaultdict[Operator, PackedWeight] | None
    ) -> tuple[_Program, tuple[Any, ...]]:
        """With `packed`, which keeps the packed weights for all programs, rows are fused."""
        graph, calls, steps = self._graph, _calls(self._graph), list[_Step]()
        fuser = None if packed is None else Fuser(calls, graph.outputs, self, packed)
        readers = Counter(chain(("", *graph.outputs), *(call.reads for call in calls)))
        absorbed: set[int] = set()
        for first in (call for call in calls if id(call) not in absorbed):
            fusion = fuser.match(first) if fuser else None
            group = fusion.calls if fusion else [first]
            writes = [v for call in (fusion and fusion.ends) or group[-1:] for v in call.writes]
            absorbed.update(map(id, group))
            if fusion:
                places = list(map(self._find, fusion.sources))
                result = fusion.function(*(self._values[at] for at in places))
            else:
                places = [self._places[value] for value in first.reads]
                result = first.row.forward(*(self._values[at] for at in places))
            parts = result if type(result) is tuple else (result,)
            outputs = list(range(len(self._values), len(self._values) + len(parts)))
            self._values += parts
            self._places |= {v: at for v, at in zip(writes, outputs, strict=False) if v}
            readers.subtract(reads := [value for call in group for value in call.reads])
            ended = (v for v in {*reads, *writes} if v and v in self._places and not readers[v])
            dead = [self._places[value] for value in ended]
            if fusion:
                steps.append(self._fused(fusion, places, outputs, dead))
            else:
                is_output = not {*first.writes}.isdisjoint(graph.outputs)
                steps += self._steps(first.row, places, outputs, dead, is_output)
            for at in dead:
                self._values[at] = None
        results = [self._places[name] for name in graph.outputs]
        for at in results if packed else ():  # Fused convolutions put the channels last.
            if isinstance(self._values[at], Tensor):
                steps.append(_Step(Tensor.contiguous, [at], {}, [at], []))
                self._values[at] = self._values[at].contiguous()
        start = [
            None if at < self._given else self._kept.get(at) for at in range(len(self._values))
        ]
        return _Program(start, steps, results), tuple(self._values[at] for at in results)

    def tensor(self, source: Source) -> Tensor | None:
        is_there = source in self._places if isinstance(source, str) else id(source) in self._held
        value = (
            self._values[at] if is_there and (at := self._find(source)) in self._shaped else None
        )
        return value if isinstance(value, Tensor) else None

    def constant(self, source: Source) -> Any:
        if not isinstance(source, str | Tensor):
            return source
        is_kept = self.tensor(source) is not None and self._find(source) in self._kept
        return self._kept[self._find(source)].tolist() if is_kept else None

    def _find(self, source: Source) -> int:
        return self._held[id(source)] if isinstance(source, Tensor) else self._places[source or ""]

    def _fused(self, fusion: Fusion, reads: list[int], writes: list[int], dead: list[int]) -> _Step:
        self._shaped.update(writes)
        self._own.update(writes)
        return _Step(fusion.function, reads, {}, writes, dead)

    def _steps(
        self, row: Operator, reads: list[int], writes: list[int], dead: list[int], is_output: bool
    ) -> list[_Step]:
        """The step for one row, or none if its results are constant and can be kept."""
        inputs, results = ([self._values[at] for at in places] for places in (reads, writes))
        held = {**row._parameters, **row._buffers}
        layout = row.layout(held | row.given, len(reads))
        wired: dict[int | None, int] = dict(enumerate(reads))
        own = {name: self._held[id(tensor)] for name, tensor in held.items()}
        sources = [own.get(slot.name, wired.get(at, self._places[""])) for slot, at in layout]
        settings = (at for (slot, _), at in zip(layout, sources, strict=True) if slot.spec.read)
        is_set = self._kept.keys() >= {*settings}
        is_shaped = is_set and self._shaped.issuperset(reads) and row.op_type not in _BY_VALUES
        is_shaped &= all(isinstance(result, Tensor) for result in results)
        self._shaped.update(writes if is_shaped else ())

        kind = kind_of(type(row))
        is_known = self._kept.keys() >= {*sources} or (is_shaped and row.op_type in _OF_SHAPES)
        is_small = all(isinstance(r, Tensor) and r.numel() <= _MAX_KEPT_SIZE for r in results)
        if is_known and is_small and kind and kind.deterministic and not is_output:
            # A view would follow a buffer that is later changed.
            self._kept.update(zip(writes, map(torch.clone, results), strict=True))
            self._shaped.update(writes)
            left = [at for at in dead if at not in self._kept]
            return [_Step(tuple, [], {}, [], left)] if left else []  # It only frees them.

        arguments = row.arguments(inputs)
        pairs = zip(sources, arguments, strict=True)
        places = [self._place_of(at, value) for at, value in pairs]
        # Where a value has to be read or moved each time, the row sees to that.
        is_direct = all(map(is_, arguments, map(self._values.__getitem__, places)))
        overwrite = self._in_place(row, places, results, dead) if is_shaped and is_direct else None
        if row.op_type in _FRESH or row.op_type in _IN_PLACE:
            self._own.update(writes)
        else:
            self._own.difference_update(reads)
        if overwrite:
            return [_Step(overwrite[0], overwrite[1], {}, writes, dead)]
        if is_direct and is_shaped and row.op_type in _RESHAPING:
            return [
                _Step(torch.reshape, [places[0], self._keep(results[0].shape)], {}, writes, dead)
            ]
        if is_direct and row.op_type == "Transpose" and (order := row.attributes.get("perm")):
            return [_Step(torch.permute, [places[0], self._keep(order)], {}, writes, dead)]
        if is_direct:
            return [_Step(type(row).kernel, places, row.attributes, writes, dead)]
        return [_Step(row.forward, reads, {}, writes, dead)]

    def _in_place(
        self, row: Operator, places: list[int], results: Sequence[Tensor], dead: list[int]
    ) -> tuple[Callable[..., Tensor], list[int]] | None:
        can_overwrite = row.op_type in _IN_PLACE and results[0].is_floating_point()
        if torch.is_grad_enabled() or not can_overwrite:
            return None
        for order in (places, places[::-1]) if row.op_type in ("Add", "Mul") else (places,):
            is_free = order[0] in self._own and order[0] in dead
            if is_free and _TENSOR_META(self._values[order[0]]) == _TENSOR_META(results[0]):
                return _IN_PLACE[row.op_type], order
        return None

    def _place_of(self, at: int, argument: Any) -> int:
        """Where later calls find an argument, which may have been read or moved from `at`."""
        is_held = at < self._given and argument is self._values[at]
        return self._keep(argument) if at in self._kept and not is_held else at

    def _keep(self, value: Any) -> int:
        self._kept[at := len(self._values)] = value
        self._values.append(value)
        self._shaped.add(at)
        return at
