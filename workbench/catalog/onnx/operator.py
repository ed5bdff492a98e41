"""Turns a function into a kind, with its parameters as inputs and its keywords as attributes.

An input comes from one of three places: a tensor that the row holds under that name, an option of
that name, or else the next of the values that the row is called with.
"""

import inspect
import sys
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar, Union, get_args, get_origin

import torch
from torch import Tensor

from workbench.catalog.chain import Container
from workbench.catalog.onnx.portable import to_one_device
from workbench.catalog.onnx.resizing import resized_tensors
from workbench.catalog.onnx.types import (
    SEQUENCE,
    InputSpec,
    OperatorError,
    category_of,
    dtype_of,
    wrong_shape,
)
from workbench.catalog.onnx.weights import LAYERS, width_names
from workbench.catalog.option import Option, to_python_value
from workbench.catalog.registry import register
from workbench.errors import TableError, first_line
from workbench.library_errors import Symptom, has_symptom
from workbench.memory import is_out_of_memory
from workbench.rows.options import format_options, format_shape

FAMILY = "onnx"
# The attribute in which a row keeps what its file says besides the computation.
METADATA = "onnx_facts"
CLASSES: dict[str, type["Operator"]] = {}
# For a function whose meaning once changed, `opset` says which is wanted.
LATEST = sys.maxsize

# For the attributes that are required.
_EXAMPLES = {
    "axis": 0,
    "blocksize": 2,
    "equation": "ij->ji",
    "kernel_shape": (2, 2),
    "shape": (2, 4),
    "size": 3,
    "num_scan_inputs": 1,
    "num_heads": 2,
    "direction": "LEFT",
    "K": 32,
    "N": 4,
    "block_size": 32,
    "opset": 13,
    "op": "Custom",
    "to": torch.float16,
}

Function = TypeVar("Function", bound=Callable[..., Any])


class Slot(NamedTuple):
    """One input of an operator."""

    name: str
    spec: InputSpec
    is_required: bool
    # Whether it stands for any number of inputs, which are then `name_0`, `name_1` and so on.
    is_variadic: bool


class Operator(Container):
    """The base class of ONNX's operators. `operator` makes a subclass for each function."""

    function: ClassVar[Callable[..., Any]]
    # Computes the same as `function`, which may only wrap one of torch's to annotate its inputs.
    kernel: ClassVar[Callable[..., Any]]
    op_type: ClassVar[str]
    domain: ClassVar[str]
    max_outputs: ClassVar[int]

    def __init__(self, **options: Any) -> None:
        super().__init__()
        names = {slot.name for slot in self.slots()}
        self.given = {k: v for k, v in options.items() if k in names and v is not None}
        names.update(width_names(self.op_type))  # Only its weight keeps those.
        self.attributes = {k: v for k, v in options.items() if k not in names and v is not None}

    def forward(self, *inputs: Any) -> Any:
        values = self.arguments(inputs)
        try:
            result = type(self).function(*values, **self.attributes)
        except (OperatorError, RuntimeError, ValueError, IndexError) as error:
            if isinstance(error, TableError) or is_out_of_memory(error):
                raise
            raise self._explained(error, values) from error
        if type(result) is tuple:
            count = self.attributes.get("results", 1)
            return result[0] if count == 1 else result[:count]
        return result

    def settings_among(self, inputs: Sequence[Any]) -> list[Any]:
        """The inputs that are read as plain numbers, and so get no gradient."""
        layout = self.layout({**self._parameters, **self._buffers, **self.given}, len(inputs))
        places = {at for slot, at in layout if slot.spec.read}
        return [value for at, value in enumerate(inputs) if at in places]

    def widths(self) -> dict[str, int]:
        """The widths of the weight that it holds, such as `out_channels`."""
        held: Any = self._parameters | self._buffers
        shapes = {name: tensor.shape for name, tensor in held.items()}
        layer = LAYERS.get(self.op_type)
        return layer.widths(self.attributes, shapes) if layer else {}

    def by_slot(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """What it holds, and what stands for each of its other inputs, by the inputs' names."""
        held: dict[str, Any] = {**self._parameters, **self._buffers, **self.given}
        return {
            slot.name: held[slot.name] if at is None else inputs[at]
            for slot, at in self.layout(held, len(inputs))
            if at is None or at < len(inputs)
        }

    def extra_repr(self) -> str:
        return format_options(self.widths() | self.given | self.attributes)

    @classmethod
    @cache
    def slots(cls) -> tuple[Slot, ...]:
        return tuple(
            Slot(p.name, _spec_of(p.annotation), p.default is p.empty, p.kind is p.VAR_POSITIONAL)
            for p in inspect.signature(cls.function).parameters.values()
            if p.kind < p.KEYWORD_ONLY
        )

    @classmethod
    def slots_for(cls, count: int) -> list[Slot]:
        """The slots for a call with `count` inputs, with a variadic one spelled out."""
        slots = list(cls.slots())
        if slots and slots[-1].is_variadic:
            many = slots.pop()
            # Only a slot that is typed as one tensor needs at least one, and each that it has.
            loose = many.spec.categories[-1] == SEQUENCE
            more = range(max(count - len(slots), not loose))
            slots += (many._replace(name=f"{many.name}_{n}", is_required=not loose) for n in more)
        return slots

    @classmethod
    def layout(cls, held: Collection[str], count: int) -> list[tuple[Slot, int | None]]:
        """Each slot, with its place among `count` given values unless its input is `held`."""
        slots = cls.slots()
        starts = tuple(f"{slot.name}_" if slot.is_variadic else slot.name for slot in slots)
        own = [n for n in held if n in starts or n.rstrip("0123456789") in starts[-1:]]
        places = iter(range(count + len(slots) + 1))
        every = cls.slots_for(count + len(own))
        return [(slot, None if slot.name in own else next(places)) for slot in every]

    @classmethod
    def require_fit(cls, held: Collection[str], given: Sequence[Any], outputs: int = 1) -> None:
        """Refuse missing or surplus inputs or outputs. `given` is true for each input."""
        layout = cls.layout(held, len(given))
        for at, (slot, place) in enumerate(layout):
            if slot.is_required and place is not None and not any(given[place : place + 1]):
                hint = " A kind such as conv2d or lstm makes weights of its own."
                cause = f"Input {at} ({slot.name}) is missing. {cls._usage()}"
                raise TableError(cause + hint * (slot.name == "W"))
        if len(given) > (most := sum(place is not None for _, place in layout)):
            besides = " besides those that it holds" * (most < len(layout))
            cause = f"Wrong number of inputs: {len(given)}, for at most {most}{besides}."
            raise TableError(f"{cause} {cls._usage()}")
        if outputs > cls.max_outputs:
            raise TableError(f"{cls.op_type} has at most {cls.max_outputs} outputs, not {outputs}.")

    @classmethod
    def _usage(cls) -> str:
        slots = cls.slots()
        words = (s.name + "…" * s.is_variadic if s.is_required else f"[{s.name}]" for s in slots)
        return f"{cls.op_type} takes {', '.join(words) or 'none'}."

    def arguments(self, inputs: Sequence[Any]) -> list[Any]:
        """The function's arguments: type-checked, on one device, and with sizes as numbers."""
        held: dict[str, Any] = self.given
        if self._parameters or self._buffers:
            held = {**self._parameters, **self._buffers, **held}
        values = [*inputs, *held.values(), None]
        cls: Any = type(self)
        dtypes: Any = tuple([v.dtype if isinstance(v, Tensor) else type(v) for v in values])
        places, readers = _call_plan(cls, tuple(held), dtypes)
        values = [values[place] for place in places]
        for at, slot in readers:
            try:
                values[at] = slot.spec.read(values[at])
            except ValueError:
                error = wrong_shape(slot.name, "it is not a single number")
                raise self._explained(error, values) from None
        return to_one_device(values)

    def _explained(self, error: Exception, values: Sequence[Any]) -> TableError:
        """A TableError that says which inputs the function failed on."""
        slots = self.slots_for(len(values))
        labels = {slot.name: f"input {at} ({slot.name})" for at, slot in enumerate(slots)}
        if isinstance(error, OperatorError):
            label = labels.get(error.name, f"its {error.name}")
            return TableError(f"{label[0].upper()}{label[1:]} {error.cause}.")
        message = first_line(error).rstrip(".")
        if has_symptom(error, Symptom.NO_KERNEL):
            cause, is_typed = "Valid but not supported", True
        else:
            is_typed = has_symptom(error, Symptom.WRONG_DTYPE)
            cause = "Wrong type" if is_typed else "Incompatible shapes"
        shown = (
            (v.dtype if is_typed else format_shape(v.shape)) if isinstance(v, Tensor) else v
            for v in values
        )
        pairs = zip(labels.values(), shown, strict=False)
        parts = (f"{label} is {v}" for label, v in pairs if not isinstance(v, list | NoneType))
        return TableError(f"{cause}, where {' and '.join(parts) or 'it has no input'}: {message}.")


@cache
def _call_plan(
    cls: type[Operator], held: tuple[str, ...], dtypes: tuple[Any, ...]
) -> tuple[list[int], list[tuple[int, Any]]]:
    """Where each argument is among the given values, the held ones and None.

    The second list has the arguments that must be read as plain numbers.
    """
    count = len(dtypes) - len(held) - 1
    cls.require_fit(held, [dtype is not NoneType for dtype in dtypes[:count]])
    places, readers, first = [], [], None
    for at, (slot, place) in enumerate(cls.layout(held, count)):
        place = count + held.index(slot.name) if place is None else place if place < count else -1
        places.append(place)
        dtype, spec = dtypes[place], slot.spec
        is_tensor = isinstance(dtype, torch.dtype)
        if dtype is NoneType or (spec.read and not is_tensor):
            continue
        category = category_of(dtype) if is_tensor else category_of(None) if dtype is list else ""
        wanted = "" if category in spec.categories else " or ".join(spec.categories)
        if spec.must_match and not wanted:
            first = first or (at, category)
            wanted = "" if category == first[1] else f"{first[1]}, as input {first[0]} is"
        if wanted:
            found = dtype if is_tensor else category or f"a {dtype.__name__}"
            raise TableError(f"Input {at} ({slot.name}) has the wrong type: {found}, not {wanted}.")
        readers += [(at, slot)] if spec.read else []
    return places, readers


def _without_none(annotation: Any) -> Any:
    is_optional = get_origin(annotation) in (Union, UnionType) and NoneType in get_args(annotation)
    return get_args(annotation)[0] if is_optional else annotation


def _spec_of(annotation: Any) -> InputSpec:
    annotation = _without_none(annotation)
    return get_args(annotation)[1] if get_origin(annotation) is Annotated else InputSpec()


def _as_tuple(option: Option, value: Any) -> Any:
    """Check a tuple option. `strides=2` means `(2,)`, since the number of axes is unknown."""
    value = to_python_value(value)
    return option.check(value if value is None or isinstance(value, tuple) else (value,))


def operator(
    op_type: str,
    *,
    domain: str = "",
    outputs: int = 1,
    base: type = Operator,
    kernel: Callable[..., Any] | None = None,
    **fields: Any,
) -> Callable[[Function], Function]:
    """Register the decorated function as the kind `onnx.<op_type>`.

    A function with several `outputs` may take `results`, the number of them that is wanted.
    """

    def make(function: Function) -> Function:
        prefix = "microsoft." * (domain == "com.microsoft")
        name = f"Onnx{prefix.title().rstrip('.')}{op_type}"
        members = {
            "op_type": op_type,
            "domain": domain,
            "max_outputs": outputs,
            "function": staticmethod(function),
            "kernel": staticmethod(kernel or function),
        }
        about = {"__doc__": getattr(function, "func", function).__doc__, "__module__": __package__}
        cls = CLASSES[name] = type(name, (base,), members | about)
        options, convert = _options(function)
        widths = [
            inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=int)
            for n in width_names(op_type)
        ]
        read = {p.name: partial(_read, p.name, p.default) for p in options}
        usual = {
            "signature": inspect.Signature(widths + options),
            "convert": convert,
            "read": read | {p.name: partial(_read_width, p.name) for p in widths},
            "resize": partial(resized_tensors, LAYERS[op_type]) if op_type in LAYERS else None,
            "inputs": (),
            "example": {p.name: _EXAMPLES[p.name] for p in options if p.default is p.empty},
        }
        register(f"onnx.{prefix}{op_type}", cls, FAMILY, **usual | fields)
        return function

    return make


def _read(name: str, default: Any, module: Operator) -> Any:
    return module.given.get(name, module.attributes.get(name, default))


def _read_width(name: str, module: Operator) -> int | None:
    return module.widths().get(name)


def _options(function: Callable[..., Any]) -> tuple[list[inspect.Parameter], dict[str, Any]]:
    """The row's options, and the converters for some of them."""
    options, convert = [], dict[str, Any]()
    for parameter in inspect.signature(function).parameters.values():
        annotation = _without_none(parameter.annotation)
        if parameter.name == "graphs":  # Those are rows.
            continue
        if parameter.kind < parameter.KEYWORD_ONLY:
            if not _spec_of(annotation).read:
                continue
            parameter = parameter.replace(default=None)
        if get_origin(annotation) is Annotated:
            annotation = get_args(annotation)[0]
        options.append(parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=annotation))
        if annotation is torch.dtype:
            convert[parameter.name] = dtype_of
        elif get_origin(annotation) is tuple:
            convert[parameter.name] = partial(_as_tuple, Option.from_parameter(options[-1], ()))
    return options, convert
