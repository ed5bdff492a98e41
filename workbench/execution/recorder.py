"""Records the operations of a pass, and runs them on fake tensors or on real ones."""

import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from workbench import _torch
from workbench._torch import DispatchMode
from workbench.execution.fake import LAZY, FakeTensor, NeedsValues, TensorMeta, aten, run_on_meta
from workbench.execution.flops import own_flops
from workbench.execution.observers import Execution
from workbench.execution.ops import Op, Value, signature_of
from workbench.model.nested import is_real_or_complex, tensors_in

# Masks and positions depend on no weight, and forwards branch on them. Up to this many elements
# they are computed for real.
MAX_CONSTANT = 2**24
# For operations that take tokens or labels: the axis of the first operand that these index.
_COUNTS = {"embedding": 0, "cross_entropy_loss": 1, "nll_loss_nd": 1}
_CPU = torch.device("cpu")
_NO_DISPATCH = Tensor.__torch_dispatch__
# How `parameter.data = ...` announces itself.
_SET_DATA = aten._has_compatible_shallow_copy_type.default


class Recorder(DispatchMode):
    """Lists a pass's operations. `originals` are the model's tensors, by their stand-ins' ids."""

    def __init__(self, execution: Execution, originals: Mapping[int, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops: list[Op] = []
        # The operations of a pass from before an edit, whose values this one may reuse.
        self.previous_ops: Sequence[Op] = ()
        # Not the execution, which refers to the recorder: a cycle would keep the model alive.
        self._stack = execution.stack
        self._originals = originals
        self._values: dict[int, Value] = {}
        # Whether no tensor so far was sparse, quantised or of a subclass.
        self._is_plain = True

    def value(self, tensor: Tensor) -> Value:
        """The `Value` that stands for a tensor in the recorded operations."""
        found = self._values.get(id(tensor))
        if found is None or found.ref() is not tensor:
            source = self._originals.get(id(tensor), tensor)
            found = Value(tensor, TensorMeta.of(tensor), self._is_known(tensor), source)
            self._values[id(tensor)] = found
        return found

    def bind(self, tensor: Tensor, value: Value) -> None:
        """Make an existing `Value` stand for this tensor."""
        value.ref, self._values[id(tensor)] = weakref.ref(tensor), value

    def add_input(self, tensor: Tensor) -> Value:
        """Register an input. Integer tensors, such as tokens and masks, keep their real values."""
        value = self._values[id(tensor)] = Value(tensor, TensorMeta.of(tensor), False, tensor)
        value.is_known = not (is_real_or_complex(tensor) or tensor.is_meta)
        self._is_plain &= _is_plain(tensor)
        return value

    def _is_known(self, tensor: Tensor) -> bool:
        self._is_plain &= _is_plain(tensor)
        if type(tensor) is not Tensor or tensor.is_meta:
            return False
        is_quantised_weight = tensor.dtype in (torch.int8, torch.uint8) and tensor.ndim > 1
        return not is_quantised_weight and tensor.numel() <= MAX_CONSTANT

    def _run(self, op: Op, args: Any, kwargs: Any, key: tuple[Any, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _SET_DATA:
            return self._set_data(*args)
        op = Op(func, signature_of(func), [], {}, [], self._stack[-1].path if self._stack else "")
        self.ops.append(op)
        frozen = self._freeze(args, op.args, op.operands)
        named: tuple[Any, ...] = ()
        if kwargs:
            values: list[Any] = []
            keys = self._freeze(kwargs.values(), values, op.operands)
            named = tuple(zip(kwargs, keys, strict=True))
            op.kwargs = dict(zip(kwargs, values, strict=True))
        result = self._run(op, args, kwargs or {}, (frozen, named))
        if op.outputs is None:
            op.outputs = [self._made(tensor) for tensor in tensors_in(result)]
        return result

    def _set_data(self, tensor: Tensor, data: Tensor) -> Any:
        """The tensor may be a lazy one, and is about to have another shape."""
        self._values.pop(id(tensor), None)
        return _SET_DATA(tensor, data)

    def _made(self, tensor: Tensor) -> Value:
        before = self._values.get(id(tensor))
        if before is not None and before.source is not None and before.ref() is tensor:
            return before  # A model's tensor stays itself through `to` and writes in place.
        value = Value(tensor, TensorMeta.of(tensor), type(tensor) is not FakeTensor, None)
        self._values[id(tensor)] = value
        return value

    def _freeze(self, args: Iterable[Any], into: list[Any], operands: list[Value]) -> Any:
        """The arguments in the hashable form that `run_on_meta` takes.

        `into` receives the arguments with a `Value` for each tensor, and `operands` those values.
        """
        frozen: list[Any] = []
        for arg in args:
            cls = type(arg)
            if cls is list and arg and type(arg[0]) is int:
                frozen.append((list, tuple(arg)))
            elif cls is list:
                items: list[Any] = []
                frozen.append(self._freeze(arg, items, operands))
                arg = items
            elif issubclass(cls, Tensor):
                arg = self.value(arg)
                operands.append(arg)
                frozen.append(arg.meta)
            else:
                frozen.append((cls, arg))
            into.append(arg)
        return tuple(frozen)


class FakeRecorder(Recorder):
    """Computes only shapes for whatever depends on a parameter or a floating-point input.

    Constants such as masks and positions are computed for real. No existing tensor is changed.
    """

    def __init__(self, execution: Execution, originals: Mapping[int, Tensor]) -> None:
        super().__init__(execution, originals)
        self._copies: dict[int, Tensor] = {}
        # Real tensors that a fake one was written into, by their storage.
        self._invalidated: dict[int, Tensor] = {}

    def _run(self, op: Op, args: Any, kwargs: Any, key: tuple[Any, Any]) -> Any:
        func = op.func
        if func is aten.lift_fresh.default:  # `torch.tensor`: a constant of the forward's own.
            op.operands.clear()
            del self._values[id(args[0])]
            return args[0]
        if type(func) is not _torch.OpOverload or not self._is_plain:
            raise NeedsValues
        is_known = not op.operands or op.operands[0].is_known
        if is_known and all(map(self._has_values, op.operands)) and not _is_large(func, key):
            real = {name: self._real(value) for name, value in kwargs.items()}
            return func(*map(self._real, args), **real)
        reads_value = op.name in ("item", "is_nonzero")
        if reads_value and type(args[0]) is nn.Parameter and not args[0].is_meta:
            return func(*args)
        if op.name in _COUNTS and self._has_values(op.args[1]):
            _require_in_range(op, self._real(args[1]))
        found = run_on_meta(func, *key)
        op.flops = found.flops
        device = _device(op)
        if op.signature.is_mutable:
            target = kwargs.get("out", args[0])
            if isinstance(target, Tensor) and self.value(target).is_known:
                written = self._real(target)
                self._invalidated[_storage(written)] = written
        if isinstance(kwargs.get("out"), Tensor):
            return kwargs["out"]
        is_itself = found.is_operand and args[0].device == device
        if is_itself and type(args[0]) is not FakeTensor:
            return args[0]
        if type(found.result) is not TensorMeta:
            return _fakes(found.result, device)
        fake = args[0] if is_itself else FakeTensor(found.result, device)
        op.outputs = [self._as_before(found.result) or Value(fake, found.result, False, None)]
        self.bind(fake, op.outputs[0])
        return fake

    def _set_data(self, tensor: Tensor, data: Tensor) -> Any:
        raise NeedsValues

    def _as_before(self, meta: TensorMeta) -> Value | None:
        """The previous pass's value for this operation, which lets later calls be copied."""
        at = len(self.ops) - 1
        if at < len(self.previous_ops) and self.previous_ops[at].func is self.ops[at].func:
            for value in self.previous_ops[at].outputs or ():
                if value.meta == meta and not value.is_known and value.source is None:
                    return value
        return None

    def _has_values(self, value: Value) -> bool:
        if not (value.is_known and self._invalidated):
            return value.is_known
        return _storage(self._real(value.ref())) not in self._invalidated

    def _real(self, arg: Any) -> Any:
        """An argument to compute with: existing tensors are copied, and meta becomes the CPU."""
        if isinstance(arg, Tensor) and self.value(arg).source is not None:
            if id(arg) not in self._copies:
                self._copies[id(arg)] = arg.clone()
            return self._copies[id(arg)]
        if isinstance(arg, torch.device) and arg.type == "meta":
            return _CPU
        return list(map(self._real, arg)) if type(arg) is list else arg


class RealRecorder(Recorder):
    """Runs each operation as it is."""

    def _run(self, op: Op, args: Any, kwargs: Any, key: tuple[Any, Any]) -> Any:
        op.is_backward = _torch.current_backward_id() != -1
        result = op.func(*args, **kwargs)
        if (flops := own_flops(op.func, args, result)) is not None:
            op.flops = flops
        elif len(op.operands) > 1 and (found := _outcome_if_any(op.func, key)):
            op.flops = found.flops
        return result


def _outcome_if_any(func: Any, key: tuple[Any, Any]) -> Any:
    """The result of `run_on_meta`, or None if that fails."""
    with suppress(Exception):  # A meta kernel may be missing, or raise anything without values.
        return run_on_meta(func, *key)
    return None


def _is_large(func: Any, key: tuple[Any, Any]) -> bool:
    found = _outcome_if_any(func, key)
    meta = found.result if found else None
    return isinstance(meta, TensorMeta) and math.prod(meta.shape) > MAX_CONSTANT


def _require_in_range(op: Op, numbers: Tensor) -> None:
    sizes = op.args[0].shape
    count = sizes[min(_COUNTS[op.name], len(sizes) - 1)]
    if not numbers.is_floating_point():
        beyond = numbers[(numbers >= count) & (numbers != op.arg("ignore_index", -1))]
        if len(beyond):
            raise IndexError(f"index {int(beyond.max())} is out of range for {count}")


def _device(op: Op) -> torch.device:
    device: torch.device | None = op.arg("device")
    if device is None:
        for value in op.operands:  # A number on the CPU may meet a tensor from elsewhere.
            if (tensor := value.ref()) is not None and not tensor.is_cpu:
                return _CPU if tensor.is_meta else tensor.device
        return _CPU
    return _CPU if device.type == "meta" else device


def _fakes(result: Any, device: torch.device) -> Any:
    if isinstance(result, TensorMeta):
        return FakeTensor(result, device)
    if isinstance(result, list | tuple):
        return type(result)(_fakes(item, device) for item in result)
    return result


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    # A subclass of Parameter is plain too, unless it takes over the operations.
    cls = type(tensor)
    is_parameter = issubclass(cls, nn.Parameter) and cls not in LAZY
    return is_dense and (cls is Tensor or (is_parameter and cls.__torch_dispatch__ is _NO_DISPATCH))


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if _is_plain(tensor) else 0
