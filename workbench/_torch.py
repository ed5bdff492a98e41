"""Every private name of torch's that Workbench imports or calls.

None of these has a public equivalent. `tests/test_private_torch.py` checks each one's behaviour,
so that a new release of torch fails a test that names what changed. It also lists the private
attributes of modules and tensors, such as `_parameters` and `_version`, which are read in place.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, _utils, _weights_only_unpickler
from torch._ops import OpOverload, OpOverloadPacket
from torch.nn.modules import module as _module
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
from torch.nn.modules.conv import _ConvNd as ConvBase
from torch.nn.modules.conv import _ConvTransposeNd as ConvTransposeBase
from torch.nn.modules.dropout import _DropoutNd as DropoutBase
from torch.nn.modules.module import _has_any_global_hook as has_global_module_hooks
from torch.nn.utils.parametrizations import _OrthMaps as OrthogonalMaps
from torch.nn.utils.parametrizations import _Orthogonal as Orthogonal
from torch.nn.utils.parametrizations import _SpectralNorm as SpectralNorm
from torch.nn.utils.parametrizations import _WeightNorm as WeightNorm
from torch.nn.utils.parametrize import _inject_new_class as inject_parametrized_class
from torch.nn.utils.parametrize import _inject_property as inject_parametrized_property
from torch.utils import _device
from torch.utils import checkpoint as _checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._python_dispatch import _get_current_dispatch_mode as current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

__all__ = [
    "BatchNormBase",
    "ConvBase",
    "ConvTransposeBase",
    "DropoutBase",
    "OpOverload",
    "OpOverloadPacket",
    "Orthogonal",
    "OrthogonalMaps",
    "SpectralNorm",
    "WeightNorm",
    "current_dispatch_mode",
    "has_global_module_hooks",
    "inject_parametrized_class",
    "inject_parametrized_property",
    "tree_leaves",
    "tree_map_only",
    "without_dispatch_modes",
]

# Autograd

# The number of the backward pass that this thread is in, or -1.
current_backward_id: Callable[[], int] = torch._C._current_graph_task_id
# The node that the backward pass is running, or None.
current_autograd_node: Callable[[], Any] = torch._C._current_autograd_node
backward_keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
# Runs a function when the current backward pass ends.
after_backward: Callable[[Callable[[], None]], None] = (
    torch.autograd.Variable._execution_engine.queue_callback
)
# Autograd numbers the nodes that a thread makes. This is the number of the next one.
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]
is_forward_ad_enabled: Callable[[], bool] = torch._C._is_fwd_grad_enabled
# The function that `backward` and `grad` call, however they were imported: its owner and name.
RUN_BACKWARD = torch.autograd, "_engine_run_backward"


def node_number(node: Any) -> int:
    """The value that `next_node_number` had when autograd made this node."""
    number: int = node._sequence_nr()
    return number


@contextmanager
def no_recomputation() -> Iterator[None]:
    """Have this thread's non-reentrant checkpoints save their tensors, as plain code does."""
    module: Any = _checkpoint
    thread, hook = threading.get_ident(), module._checkpoint_hook
    module._checkpoint_hook = lambda frame: (
        nullcontext() if threading.get_ident() == thread else hook(frame)
    )
    try:
        yield
    finally:
        module._checkpoint_hook = hook


# Profiling

is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


@contextmanager
def allocator_events() -> Iterator[list[tuple[str, int, int]]]:
    """After the block, the list has each range's name and each allocation's CPU and CUDA bytes.

    This is the profiler without Kineto, which would print to stderr and load CUDA's tracer.
    """
    profiler, found = torch._C._profiler, list[tuple[str, int, int]]()
    options = False, True, False, False, False  # The second is `profile_memory`.
    config = profiler.ProfilerConfig(
        profiler.ProfilerState.CPU, *options, profiler._ExperimentalConfig()
    )
    torch._C._autograd._enable_profiler_legacy(config)
    try:
        yield found
    finally:
        threads: list[list[Any]] = torch._C._autograd._disable_profiler_legacy()
    events = [event for thread in threads for event in thread if event.kind() != "pop"]
    events.sort(key=events[0].cpu_elapsed_us)
    found += [(e.name(), e.cpu_memory_usage(), e.cuda_memory_usage()) for e in events]


# Modes and transforms

is_jit_tracing: Callable[[], bool] = torch._C._is_tracing
is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
is_functorch_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
is_functorch_tensor: Callable[[Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor
# In this context, operations reach a dispatch mode before autograd has decomposed them.
below_autograd: Callable[[], AbstractContextManager[Any]] = (
    torch._C._AutoDispatchBelowADInplaceOrView
)


class DispatchMode(TorchDispatchMode):
    """A mode that neither imports the compiler, which takes seconds, nor pays to switch it off."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def without_function_modes(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function with no torch function mode on. Tensor subclasses work as usual."""
    count = torch._C._len_torch_function_stack()
    modes = [torch._C._pop_torch_function_stack() for _ in range(count)]
    try:
        return function(*args)
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


def add_function_mode(mode: Any) -> None:
    """Put a mode below this thread's others, so that their `with` blocks still end in order."""
    if not _function_mode_count():
        torch._C._push_on_torch_function_stack(mode)
        return
    remove_function_mode(mode)
    modes = [torch._C._pop_torch_function_stack() for _ in range(_function_mode_count())]
    # The mode of `torch.set_default_device` insists on being the lowest.
    lowest = [modes.pop()] if modes and _device.CURRENT_DEVICE is not None else []
    for each in (*lowest, mode, *reversed(modes)):
        torch._C._push_on_torch_function_stack(each)


def remove_function_mode(mode: Any) -> bool:
    """Take a mode off this thread's stack, wherever it is. Returns whether it was there."""
    if not _function_mode_count():
        return False
    modes = [torch._C._pop_torch_function_stack() for _ in range(_function_mode_count())]
    for each in reversed(modes):
        if each is not mode:
            torch._C._push_on_torch_function_stack(each)
    return mode in modes


_function_mode_count: Callable[[], int] = torch._C._len_torch_function_stack


def composite_kernel(operator: Any) -> Callable[..., Any] | None:
    """The code that defines an operator in terms of others, if there is any."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)
    return partial(operator._op_dk, key) if has_kernel else None


def is_compiler_loaded() -> bool:
    """Whether anything may have been compiled. Asking `torch.compiler` would import it."""
    return "torch._dynamo" in sys.modules


_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """Have the function and all that it calls run as plain Python after a graph break.

    `torch.compiler.disable` would import the compiler, and break the graphs that it is traced in.
    """
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def is_compiled_function(function: Any) -> bool:
    """Whether `torch.compile` made this function around another."""
    return bool(function.__globals__.get("__name__") == "torch._dynamo.eval_frame")


# Optimisers

# What `clip_grad_norm_` and `clip_grad_value_` call, however they were imported: owner and name.
CLIP_BY_NORM = torch.nn.utils.clip_grad, "_clip_grads_with_norm_"
GROUP_FOR_CLIPPING = torch.nn.utils.clip_grad, "_group_tensors_by_device_and_dtype"


def has_scheduler(optimizer: Any) -> bool:
    """Whether one of torch's schedulers, other than ReduceLROnPlateau, has been made for it."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


# Tensor subclasses

_NOT_WEIGHTS = ("torch.distributed.", "torch.nested.", "torch._subclasses.")
no_torch_function: Any = torch._C._disabled_torch_function_impl
make_wrapper_subclass: Callable[..., Any] = Tensor._make_wrapper_subclass
# Makes code that asks for a tensor's memory raise an error instead of crashing.
forbid_data_pointer: Callable[[Tensor], None] = torch._C._set_throw_on_mutable_data_ptr

# In this context, operations reach their kernels, whatever the modes and the subclasses.
without_dispatch: Callable[[], AbstractContextManager[Any]] = torch._C._DisableTorchDispatch
# Makes the first tensor a view of the second's memory, and leaves its shape and dtype.
share_storage: Callable[[Tensor, Tensor], None] = torch._functionalize_unsafe_set


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is made of other tensors, as a quantised weight is. A DTensor is only a shard."""
    cls = type(tensor)
    return hasattr(cls, "__tensor_unflatten__") and not cls.__module__.startswith(_NOT_WEIGHTS)


def flatten_wrapper(tensor: Any) -> tuple[dict[str, Tensor], Any]:
    """The tensors that it is made of, by name, and whatever else it takes to make it again."""
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def unflatten_wrapper(
    cls: Any, parts: dict[str, Tensor], context: Any, shape: torch.Size, stride: tuple[int, ...]
) -> Tensor:
    made: Tensor = cls.__tensor_unflatten__(parts, context, shape, stride)
    return made


def parts_of_sparse(tensor: Tensor) -> list[Tensor]:
    """The indices and values that a sparse tensor holds, even if it is not coalesced."""
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []


# Raises a RuntimeError with a message unless a condition holds. Pickles can refer to it.
check: Callable[..., None] = torch._check


# A number that changes with any write to a dict that is not empty. Compiled code is guarded by it.
dict_version: Callable[[dict[Any, Any]], int] = torch._C._dynamo.guards.dict_version

# The hooks that apply to all modules, by key.
global_forward_hooks: dict[Any, Callable[..., Any]] = _module._global_forward_hooks
global_forward_pre_hooks: dict[Any, Callable[..., Any]] = _module._global_forward_pre_hooks
global_forward_hooks_with_kwargs: dict[Any, bool] = _module._global_forward_hooks_with_kwargs


def names_safe_to_unpickle() -> set[str]:
    """What `torch.load` builds with `weights_only=True`, with the names that were added to that."""
    unpickler: Any = _weights_only_unpickler
    return {*unpickler._get_allowed_globals(), *unpickler._get_user_allowed_globals()}


def pickled_name(module: str, name: str) -> str:
    """A global's name in a pickle as torch reads it. Its protocol has Python 2's spellings."""
    renamed = _utils.IMPORT_MAPPING.get(module, module), name
    return ".".join(_utils.NAME_MAPPING.get((module, name), renamed))


# The method that gives a DataLoader's next batch: its owner and name.
LOADER_NEXT = torch.utils.data.dataloader._BaseDataLoaderIter, "__next__"


def loader_layout(iterator: Any) -> tuple[Any, int | None, bool]:
    """The data set and batch size of a loader's iterator, and whether it has several batches."""
    sampler = iterator._index_sampler
    try:
        has_several = len(sampler) > 1
    except TypeError:  # A stream has no length.
        has_several = False
    return iterator._dataset, getattr(sampler, "batch_size", None), has_several


def shuffling_at_start(iterator: Any) -> tuple[Any, int] | None:
    """After a shuffling loader's first batch: its sampler, and a number that fixes the order."""
    sampler = getattr(iterator._index_sampler, "sampler", None)
    if iterator._num_yielded != 1:
        return None
    if isinstance(sampler, DistributedSampler):
        return (sampler, hash((sampler.seed, sampler.epoch))) if sampler.shuffle else None
    # The iterator draws its seed from the global generator just before the sampler does.
    is_random = type(sampler) in (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
    is_global = is_random and vars(sampler).get("generator") is None
    return (sampler, iterator._base_seed) if is_global else None


def order_at_start(iterator: Any) -> tuple[Any, bool] | None:
    """After a loader's first batch: its data set, and whether it goes through that in order."""
    if iterator._num_yielded != 1:
        return None
    sampler = getattr(iterator._index_sampler, "sampler", None)
    return iterator._dataset, type(sampler) is SequentialSampler


def default_store() -> Any:
    """The key-value store through which the processes of a distributed job met."""
    return torch.distributed.distributed_c10d._get_default_store()


def version_of(tensor: Tensor) -> int:
    """The counter that torch increases on each write in place."""
    try:
        return tensor._version
    except RuntimeError:  # A tensor that was made in inference mode has no counter.
        return 0


is_copy_on_write: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_storage_users = torch._C._storage_Use_Count


def flag_copy_on_write(tensor: Tensor) -> bool:
    """Try to set the flag that torch clears before any write. With no clone left, none copies."""
    # Whoever else holds the memory, such as a NumPy array, may have its address already.
    pair: Any = tensor, torch.empty(1, device="cpu")
    if len({(_storage_users(t.untyped_storage()._cdata), t._use_count()) for t in pair}) > 1:
        return False
    with suppress(RuntimeError):  # It refuses memory that is mapped, shared or NumPy's.
        tensor.detach().numpy()  # It forbids `resize_`, which ruins a flagged storage.
        torch._lazy_clone(tensor)
    return is_copy_on_write(tensor)


# oneDNN's kernels, which have no gradient


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, gelu: bool = False) -> Tensor:
    """As `F.linear`, which uses MKL and takes twice as long on AMD's processors."""
    kernel = torch.ops.mkldnn._linear_pointwise.default._op  # Its wrapper costs 3% of a small pass.
    result: Tensor = kernel(x, weight, bias, "gelu" if gelu else "none", [], "none")
    return result


def onednn_pack(weight: Tensor, *form: Any) -> Tensor:
    """A matrix for a batch size, or a convolution's weight for a window and an input shape."""
    kind = "linear" if weight.ndim == 2 else "convolution"
    packed: Tensor = getattr(torch.ops.mkldnn, f"_reorder_{kind}_weight")(weight, *form)
    return packed


def onednn_conv(x: Tensor, packed: Tensor, bias: Tensor | None, window: tuple[Any, ...]) -> Tensor:
    """As `F.conv2d`, with the channels last. `window` is padding, stride, dilation and groups."""
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    result: Tensor = convolve(x, packed, bias, *window, "none", [], "")
    return result


def has_dual_level() -> bool:
    """Whether forward-mode differentiation is under way, as in `torch.func.jvp`."""
    return bool(torch.autograd.forward_ad._current_level >= 0)


@contextmanager
def traced_as(op: OpOverload, shapes: Callable[..., Any]) -> Iterator[None]:
    """Have `torch.export` get an operation's outputs from a function. The graph keeps the op."""
    keys = torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd
    usual = dict(op.py_kernels)
    try:
        op.py_kernels.update(dict.fromkeys(keys, shapes))
        op._dispatch_cache.clear()
        yield
    finally:
        op.py_kernels.clear()
        op.py_kernels.update(usual)
        op._dispatch_cache.clear()
