"""Finds rows that one faster or more accurate kernel can stand for, in a pass without hooks."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from workbench.catalog.onnx.operator import Operator
from workbench.catalog.onnx.packing import PackedWeight, multiply
from workbench.catalog.onnx.reductions import log_softmax

# With fewer weights in a matrix, calling oneDNN takes longer than it saves.
_MIN_WEIGHTS = 4096
# A packed matrix takes as much memory again, so only a graph's first ones are packed.
_MAX_PACKED_BYTES = 2**28

# An input of a row: the name of a value, a tensor that the row holds, an option, or None.
Source = Any


class Call(NamedTuple):
    """A row with the values that it reads and writes, and with all of its inputs by slot."""

    row: Operator
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    inputs: dict[str, Source]


class Fusion(NamedTuple):
    """`function` takes the `sources`, and returns the output of the last call in new memory.

    With `ends`, it returns the outputs of those calls instead.
    """

    calls: Sequence[Call]
    function: Callable[..., Any]
    sources: Sequence[Source]
    ends: Sequence[Call] = ()


class _Product(NamedTuple):
    """A product with a matrix, and the calls that add its bias and apply a GELU."""

    calls: Sequence[Call]
    weight: Source
    bias: Source
    nbytes: int
    # Whether the weight is transposed, and whether there is a GELU and a bias.
    form: tuple[bool, bool, bool]


class Known(Protocol):
    """What holds for every pass with inputs of the same shapes."""

    def tensor(self, source: Source) -> Tensor | None:
        """A source's tensor in this pass, if it is there already and its shape is always this."""

    def constant(self, source: Source) -> Any:
        """A source's numbers, if they are always these, and else None."""


def _attention(
    scale: float, query: Tensor, keys: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    # Where a mask leaves nothing to attend to, a Softmax gives NaN, and torch's attention zeros.
    if mask is not None and not mask.min().item() > -math.inf:
        return (query @ keys * scale + mask).softmax(-1) @ value
    return F.scaled_dot_product_attention(query, keys.mT, value, mask, scale=scale)


def _layer_norm(epsilon: float, x: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], gain, bias, epsilon)


class Fuser:
    """Matches patterns from their first call on. No value inside one may be read elsewhere."""

    def __init__(
        self,
        calls: Iterable[Call],
        outputs: Collection[str],
        known: Known,
        packed: defaultdict[Operator, PackedWeight],
    ) -> None:
        self._outputs, self._known, self._packed = outputs, known, packed
        self._packed_bytes = 0
        # The rows that have had their turn, or that a fusion has run ahead of it.
        self._taken: set[Operator] = set()
        self._readers: dict[str, list[Call]] = defaultdict(list)
        for call in calls:
            for value in call.reads:
                self._readers[value].append(call)
        self._patterns: dict[str, Callable[[Call, Tensor], Fusion | None]] = {}
        self._patterns["ReduceMax"] = self._log_softmax
        if not torch.is_grad_enabled():
            self._patterns |= dict.fromkeys(("Gemm", "MatMul"), self._products)
            self._patterns |= {"Conv": self._conv, "ReduceMean": self._norm, "Div": self._gelu}

    def match(self, call: Call) -> Fusion | None:
        self._taken.add(call.row)
        if (pattern := self._patterns.get(call.row.op_type)) is None:
            return None
        x = self._known.tensor(next(iter(call.inputs.values())))
        is_usual = x is not None and x.is_floating_point() and x.ndim and x.numel()
        fusion = pattern(call, x) if x is not None and is_usual else None
        given = (self._known.tensor(s) for s in fusion.sources if s is not None) if fusion else ()
        is_alike = (t is not None and x is not None and _placed(t) == _placed(x) for t in given)
        if fusion is None or not all(is_alike):
            return None
        self._taken.update(each.row for each in fusion.calls)
        return fusion

    def _conv(self, call: Call, x: Tensor) -> Fusion | None:
        weight, options = self._known.tensor(call.inputs["W"]), call.row.attributes
        if weight is None or not (_suits_onednn(x) and x.ndim == weight.ndim == 4):
            return None
        pads, groups = options.get("pads") or (0,) * 4, options.get("group", 1)
        steps = [options.get(name) or (1, 1) for name in ("strides", "dilations")]
        is_plain = options.get("auto_pad", "NOTSET") == "NOTSET" and pads[:2] == pads[2:]
        if not is_plain or not self._is_vector(bias := call.inputs.get("B"), len(weight)):
            return None
        # The row's own function refuses what is wrong, which oneDNN would not always notice.
        type(call.row).function(x[:0], weight, **options)
        convolve = partial(self._packed[call.row].convolve, (pads[:2], *steps, groups))
        return Fusion([call], convolve, [call.inputs["X"], call.inputs["W"], bias])

    def _products(self, call: Call, x: Tensor) -> Fusion | None:
        """With the products of the same form that read this input, such as the keys and values."""
        weight = self._known.tensor(call.inputs["B"])
        if weight is not None and weight.ndim == x.ndim == 4 and call.row.op_type == "MatMul":
            return self._attention(call, x, weight)
        if not (first := self._product(call, x)):
            return None
        source, group = call.inputs["A"], [first]
        readers = self._readers[source] if isinstance(source, str) else []
        for other in readers:
            is_new = other.row is not call.row and other.row not in self._taken
            is_product = other.row.op_type in ("Gemm", "MatMul") and is_new
            if is_product and _is_same(other.inputs["A"], source):
                found = self._product(other, x)
                group += [found] if found and found.form == first.form else []
        calls = [each for product in group for each in product.calls]
        self._packed_bytes += sum(product.nbytes for product in group)
        is_packed = self._packed_bytes <= _MAX_PACKED_BYTES
        function = self._packed[call.row].multiply if is_packed else multiply
        sources = [source, *(each for product in group for each in (product.weight, product.bias))]
        ends = [product.calls[-1] for product in group]
        return Fusion(calls, partial(function, *first.form[:2]), sources, ends)

    def _product(self, call: Call, x: Tensor) -> _Product | None:
        weight, options = self._known.tensor(call.inputs["B"]), call.row.attributes
        is_plain = options.get("alpha", 1) == options.get("beta", 1) == 1 and x.ndim > 1
        if weight is None or weight.ndim != 2 or options.get("transA") or not is_plain:
            return None
        is_transposed = bool(options.get("transB"))
        reads, writes = weight.T.shape if is_transposed else weight.shape
        calls, bias = [call], call.inputs.get("C")
        if bias is None:
            bias = self._take_vector(calls, "Add", writes)
        is_large = weight.numel() >= _MIN_WEIGHTS and reads == x.shape[-1]
        if not (_suits_onednn(x) and is_large and self._is_vector(bias, writes)):
            return None
        gelu = self._gelu_after(calls[-1])
        form = is_transposed, bool(gelu), bias is not None
        return _Product([*calls, *gelu], call.inputs["B"], bias, weight.nbytes, form)

    def _gelu_after(self, call: Call) -> Sequence[Call]:
        if (gelu := self._next(call, "Gelu")) and gelu.row.attributes.get("approximate") != "tanh":
            return [gelu]
        first, *others = self._readers_of(call) or [call]
        is_start = len(others) == 1 and first.row.op_type == "Div" and first.reads[0] in call.writes
        return fusion.calls if is_start and (fusion := self._gelu(first)) else []

    def _attention(self, call: Call, query: Tensor, keys: Tensor) -> Fusion | None:
        """Queries times transposed keys, a scale and a mask if any, a Softmax, and the values."""
        calls, scale, mask = [call], 1.0, None
        if step := self._next(call, "Div") or self._next(call, "Mul"):
            if not (number := self._number(step.inputs["B"])):
                return None
            scale = 1 / number if step.row.op_type == "Div" else number
            calls.append(step)
        if step := self._next(calls[-1], "Add"):
            mask = _other(step, calls[-1])
            calls.append(step)
        softmax = self._next(calls[-1], "Softmax")
        if not (softmax and (last := self._next(softmax, "MatMul"))):
            return None
        options, value = softmax.row.attributes, self._known.tensor(last.inputs["B"])
        is_last = options.get("axis", 1 if "opset" in options else -1) in (-1, 3)
        scores = *query.shape[:3], keys.shape[3]
        has_heads = value is not None and value.shape == keys.mT.shape and keys.numel() > 0
        masked = getattr(self._known.tensor(mask), "shape", ()) if mask is not None else scores
        fits = len(masked) == 4 and all(n in (1, m) for n, m in zip(masked, scores, strict=True))
        if not (is_last and has_heads and fits and query.shape[:2] == keys.shape[:2]):
            return None
        sources = *call.inputs.values(), last.inputs["B"], mask
        return Fusion([*calls, softmax, last], partial(_attention, scale), sources)

    def _norm(self, call: Call, x: Tensor) -> Fusion | None:
        """A layer norm as exporters spell it out before opset 17."""
        if not (found := self._centred(call, "Pow", "Div")):
            return None
        data, (centre, readers) = call.inputs["data"], found
        square, scaled = readers["Pow"], readers["Div"]
        calls = [call, centre, square]
        if not self._extend(calls, "ReduceMean", "Add", "Sqrt", "Div"):
            return None
        variance, shifted = calls[3:5]
        epsilon = self._number(_other(shifted, variance))
        is_standard = self._number(square.inputs["Y"]) == 2 and calls[-1] is scaled
        is_last = all(self._axis_of(each, x.ndim) == x.ndim - 1 for each in (call, variance))
        if epsilon is None or not (is_standard and is_last and scaled.reads[:1] == centre.writes):
            return None
        affine = [self._take_vector(calls, op_type, x.shape[-1]) for op_type in ("Mul", "Add")]
        return Fusion(calls, partial(_layer_norm, epsilon), [data, *affine])

    def _log_softmax(self, call: Call, x: Tensor) -> Fusion | None:
        """As ONNX spells it out before opset 29, where the likeliest class's rounds to 0."""
        if not (found := self._centred(call, "Exp", "Sub")):
            return None
        data, (shift, readers) = call.inputs["data"], found
        calls = [call, shift, readers["Exp"]]
        if not self._extend(calls, "ReduceSum", "Log", "Sub") or calls[-1] is not readers["Sub"]:
            return None
        axis = self._axis_of(call, x.ndim)
        is_same = axis == self._axis_of(calls[3], x.ndim) and calls[-1].reads[:1] == shift.writes
        if axis is None or not is_same:
            return None
        return Fusion(calls, partial(log_softmax, axis=axis), [data])

    def _gelu(self, call: Call, _: Tensor | None = None) -> Fusion | None:
        """`x * (erf(x / sqrt(2)) + 1) * 0.5`, as exporters spell it out before opset 20."""
        calls, data = [call], call.inputs["A"]
        if not self._extend(calls, "Erf", "Add", "Mul", "Mul"):
            return None
        one, *factors = (_other(calls[at], calls[at - 1]) for at in (2, 3, 4))
        halves = [self._number(factor) for factor in factors if not _is_same(factor, data)]
        is_root = math.isclose(self._number(call.inputs["B"]) or 0, math.sqrt(2), rel_tol=1e-7)
        is_gelu = is_root and self._number(one) == 1 and halves == [0.5]
        return Fusion(calls, F.gelu, [data]) if is_gelu else None

    def _centred(self, call: Call, *op_types: str) -> tuple[Call, dict[str, Call]] | None:
        """The Sub of a reduction from its own input, and its two readers, if of these types."""
        centre = self._next(call, "Sub")
        if not (centre and _is_same(centre.inputs["A"], call.inputs["data"])):
            return None
        readers = {each.row.op_type: each for each in self._readers_of(centre)}
        is_found = len(self._readers_of(centre)) == 2 and readers.keys() == {*op_types}
        return (centre, readers) if is_found else None

    def _readers_of(self, call: Call) -> list[Call]:
        """The calls that read a call's output, or none if the graph returns it."""
        (value,) = call.writes or ("",)
        return [] if not value or value in self._outputs else self._readers[value]

    def _next(self, call: Call, op_type: str) -> Call | None:
        readers = self._readers_of(call)
        return readers[0] if len(readers) == 1 and readers[0].row.op_type == op_type else None

    def _extend(self, calls: list[Call], *op_types: str) -> bool:
        """Add the calls that follow to `calls`, and return whether they are of these types."""
        for op_type in op_types:
            if not (following := self._next(calls[-1], op_type)):
                return False
            calls.append(following)
        return True

    def _take_vector(self, calls: list[Call], op_type: str, size: int) -> Source:
        """If the next call applies a vector, add that call to `calls` and return the vector."""
        following = self._next(calls[-1], op_type)
        if following and self._is_vector(vector := _other(following, calls[-1]), size):
            calls.append(following)
            return vector
        return None

    def _is_vector(self, source: Source, size: int) -> bool:
        """Whether it is absent, or a vector of this size."""
        return source is None or getattr(self._known.tensor(source), "shape", ()) == (size,)

    def _number(self, source: Source) -> float | None:
        value = self._known.constant(source)
        return value if isinstance(value, int | float) else None

    def _axis_of(self, call: Call, rank: int) -> int | None:
        """A reduction's axis, if it has only one and keeps it."""
        axes = self._known.constant(call.inputs.get("axes"))
        is_single = isinstance(axes, Sequence) and len(axes) == 1 and -rank <= axes[0] < rank
        return axes[0] % rank if is_single and call.row.attributes.get("keepdims", 1) else None


def _other(call: Call, before: Call) -> Source:
    """Of a call's two inputs, the one that is not the output of the call before."""
    first, second = call.inputs.values()
    return second if _is_same(first, before.writes[0]) else first


def _is_same(one: Source, other: Source) -> bool:
    return one == other if isinstance(one, str) and isinstance(other, str) else one is other


def _placed(tensor: Tensor) -> tuple[torch.dtype, torch.device]:
    return tensor.dtype, tensor.device


def _suits_onednn(x: Tensor) -> bool:
    is_offered = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return is_offered and x.is_cpu and x.dtype is torch.float32
