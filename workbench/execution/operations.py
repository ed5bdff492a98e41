"""What a `forward` computes itself: which calls of torch count, and what they are named."""

from collections import Counter
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

from torch import nn

from workbench.execution.source_lines import SourceLine, is_library_code

# The calls of operations in one pass. A Llama of 80 layers makes about 5,000.
MAX_OPERATIONS = 50_000

# They only rearrange, select or convert values.
RESHAPES = frozenset(
    {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "t", "T", "mT"}
    | {"squeeze", "unsqueeze", "transpose", "permute", "movedim", "moveaxis", "swapaxes"}
    | {"swapdims", "expand", "expand_as", "broadcast_to", "contiguous", "clone", "getitem"}
    | {"narrow", "select", "split", "split_with_sizes", "tensor_split", "chunk", "unbind"}
    | {"to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool"}
    | {"cpu", "cuda"}
)

# Python's operators, where torch's function has another name than the method.
_OPERATORS = {
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "invert": "bitwise_not",
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    **{name: name for name in ("add", "sub", "mul", "div", "pow", "matmul")},
}
_TENSOR_PROPERTIES = ("T", "mT", "H", "mH", "real", "imag", "data")
# These take a tensor and compute none. So do all whose names start with `is_`.
_QUERIES = frozenset(
    {"size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset", "dim_order"}
    | {"element_size", "data_ptr", "get_device", "storage", "untyped_storage", "result_type"}
    | {"item", "tolist", "numpy", "equal", "allclose", "has_names", "record_stream"}
    | {"backward", "register_hook", "retain_grad", "requires_grad_", "_assert", "_assert_async"}
    | {f"__{name}__" for name in ("len", "bool", "int", "float", "complex", "index", "contains")}
    | {f"__{name}__" for name in ("format", "repr", "array", "dlpack", "hash", "dir", "iter")}
    | {f"__{name}__" for name in ("set", "delete", "reduce_ex", "setstate")}
)


class Operation(NamedTuple):
    """One place in a row's `forward` that calls torch. In a loop, it has several calls."""

    path: str
    owner: str
    # Torch's plain name, without the number that the path may have.
    name: str
    # From the owner's `forward`, through any helper functions, to the call itself.
    lines: tuple[SourceLine, ...]

    @property
    def is_reshape(self) -> bool:
        return self.name in RESHAPES

    @property
    def place(self) -> tuple[Any, ...]:
        """What it has in common with itself in any other pass, where its number may differ."""
        # A decorator may reach `forward` by another line in each pass, as for a checkpoint.
        names = [line.code.co_name for line in self.lines]
        lines = self.lines[names.index("forward") if "forward" in names else 0 :]
        return self.owner, self.name, *((line.code.co_filename, line.span) for line in lines)

    @property
    def source(self) -> str:
        return str(self.lines[-1])


class OperationNames:
    """Numbers operations as they first run. Passes that share one agree on every path.

    An operation is known by its place in the source, since passes may take different branches.
    """

    def __init__(self, *, lists_all: bool = True) -> None:
        """Unless it `lists_all`, a pass goes on without operations once it has too many."""
        self.lists_all = lists_all
        self.by_path: dict[str, Operation] = {}
        self.by_place: dict[Any, Operation] = {}
        self._counts: Counter[str] = Counter()
        # By the id of the code, which the line keeps alive, and the instruction. One expression
        # runs as different instructions once Python has specialised it.
        self._lines: dict[tuple[int, int], SourceLine] = {}

    def find(self, owner: str, name: str, frames: Sequence[tuple[CodeType, int]]) -> Operation:
        """The operation that these frames, the innermost first, are running."""
        lines = tuple(self._line(*frame) for frame in reversed(frames))
        if (place := Operation("", owner, name, lines).place) not in self.by_place:
            self._counts[path := f"{owner}:{name}"] += 1
            path += f"_{self._counts[path]}" if self._counts[path] > 1 else ""
            self.by_path[path] = self.by_place[place] = Operation(path, owner, name, lines)
        return self.by_place[place]

    def _line(self, code: CodeType, offset: int) -> SourceLine:
        if (key := (id(code), offset)) not in self._lines:
            self._lines[key] = SourceLine.at(code, offset)
        return self._lines[key]


def has_own_forward(module: nn.Module) -> bool:
    """Whether the module can have operations. Torch's layers and the other kinds have none."""
    # A TorchScript module's class has a descriptor there, which fails without an instance.
    forward = next(vars(cls)["forward"] for cls in type(module).__mro__ if "forward" in vars(cls))
    if "forward" in vars(module):
        forward = getattr(vars(module)["forward"], "__func__", forward)
    while hasattr(forward, "__wrapped__"):  # Such as `torch.no_grad`, whose code is torch's.
        forward = forward.__wrapped__
    code = getattr(forward, "__code__", None)
    return code is None or not is_library_code(code)


def operation_name(function: Any, args: Sequence[Any]) -> str | None:
    """`add` for `+`, `+=`, `add_` and `torch.add`. It is None for a query such as `size`."""
    name: str = getattr(function, "__name__", type(function).__name__)
    if name == "__get__":
        attribute = getattr(function.__self__, "__name__", "")
        return attribute if attribute in _TENSOR_PROPERTIES else None
    if name in _QUERIES or name.startswith(("is_", "_is_")) or (name, len(args)) == ("type", 1):
        return None
    plain = name.partition(".")[0].strip("_")
    if name.startswith("__"):
        is_variant = plain not in _OPERATORS and plain[0] in "ri"
        return _OPERATORS.get(plain[1:] if is_variant else plain) or _OPERATORS.get(plain, plain)
    return plain
