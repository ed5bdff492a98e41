"""What Workbench assumes of torch's private parts. A failure here names what a release changed."""

import re
import subprocess
import sys

import pytest
import torch
from torch import fx, nn
from torch.distributed.tensor import DTensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.utils import parametrizations, parametrize, prune

from tests.support.paths import ROOT
from workbench import _torch

PRIVATE = re.compile(
    r"(?<![\w`])(torch|Tensor|dist|nn|F|fx|parametriz\w+|prune)(\.\w+)*\._(?!_)\w"
    r"|from torch\S* import .*\b_[A-Za-z]"
)


def test_no_other_file_imports_or_calls_a_private_name():
    uses = [
        f"{file.relative_to(ROOT)}: {line.strip()}"
        for file in (ROOT / "workbench").rglob("*.py")
        if file.name != "_torch.py"
        for line in file.read_text(encoding="utf-8").splitlines()
        if PRIVATE.search(line)
    ]
    assert uses == []


@pytest.mark.parametrize(
    ("owner", "names"),
    [
        (nn.Linear(1, 1), "_modules _parameters _buffers _non_persistent_buffers_set"),
        (
            nn.Linear(1, 1),
            "_forward_hooks _forward_pre_hooks _backward_hooks _is_full_backward_hook",
        ),
        (nn.Linear(1, 1), "_load_state_dict_pre_hooks _call_impl _compiled_call_impl"),
        (nn.Linear(1, 1), "_backward_pre_hooks _state_dict_hooks _state_dict_pre_hooks"),
        (nn.Linear(1, 1), "_load_state_dict_post_hooks _register_state_dict_hook"),
        (nn.MultiheadAttention(1, 1), "_reset_parameters"),
        (prune.Identity.apply(nn.Linear(1, 1), "weight"), "_tensor_name"),
        (torch.optim.LBFGS([nn.Parameter(torch.ones(1))]), "_numel_cache"),
        (torch.utils.data.DataLoader([0]), "_iterator"),
        (fx.Graph(), "_codegen"),
        (causal_lower_right(1, 2), "_materialize"),
        (nn.LSTM(1, 1), "_flat_weights _flat_weights_names"),
        (torch.ones(1), "_version _base _use_count _backward_hooks _post_accumulate_grad_hooks"),
        (torch.ops.aten.add.Tensor, "_schema"),
        (fx.symbolic_trace(nn.ReLU()), "_graph _code _lineno_map"),
    ],
)
def test_the_attributes_that_are_read_in_place_exist(owner, names):
    assert [name for name in names.split() if not hasattr(owner, name)] == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_attributes_of_wrapped_modules_exist():
    module = nn.BatchNorm1d(1)
    assert torch.compile(module)._orig_mod is module
    assert "running_mean" in torch.jit.script(module)._concrete_type.get_attributes()
    assert "_local_tensor" in DTensor.__slots__

    def hook(*_):
        pass

    module.register_state_dict_post_hook(hook)
    assert hook._from_public_api


def test_a_module_calls_its_compiled_slot_instead_of_its_forward():
    module = nn.Identity()
    module._compiled_call_impl = lambda x: module._call_impl(x) + 1
    assert module(1) == 2


@pytest.mark.parametrize("retain_graph", [False, True])
def test_what_a_hook_can_learn_of_its_backward_pass(retain_graph):
    number, seen = _torch.next_node_number(), []
    y = torch.ones(1, requires_grad=True).exp()

    def hook(_):
        _torch.after_backward(lambda: seen.append("the end"))
        is_inside = _torch.current_backward_id() >= 0
        seen.extend([is_inside, _torch.current_autograd_node(), _torch.backward_keeps_graph()])

    y.register_hook(hook)
    y.backward(retain_graph=retain_graph)

    assert seen == [True, y.grad_fn, retain_graph, "the end"]
    assert _torch.node_number(y.grad_fn) == number == _torch.next_node_number() - 1
    assert (_torch.current_backward_id(), _torch.current_autograd_node()) == (-1, None)


def test_forward_ad_is_off_inside_a_custom_function():
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.tensor(_torch.is_forward_ad_enabled())

    assert _torch.is_forward_ad_enabled()
    assert not Probe.apply(torch.ones(1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("question", "context"),
    [
        (lambda x: _torch.is_functorch_active(), torch.vmap),
        (_torch.is_functorch_tensor, torch.vmap),
        (lambda x: _torch.is_any_autocast_enabled(), torch.autocast("cpu")),
        (lambda x: _torch.is_jit_tracing(), lambda f: lambda x: torch.jit.trace(f, x)),
    ],
    ids=["is_functorch_active", "is_functorch_tensor", "is_any_autocast_enabled", "is_jit_tracing"],
)
def test_a_mode_is_seen_only_from_inside(question, context):
    answers = []

    def ask(x):
        answers.append(question(x))
        return x + 1

    ask(torch.ones(2))
    context(ask)(torch.ones(2))
    assert answers[:2] == [False, True]


class Names(_torch.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert isinstance(func, _torch.OpOverload)
        assert isinstance(func.overloadpacket, _torch.OpOverloadPacket)
        self.seen.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


def test_below_autograd_a_dispatch_mode_sees_whole_operations():
    x = torch.ones(2, 2)
    with _torch.below_autograd(), Names() as names:
        nn.functional.linear(x, x)
        assert _torch.current_dispatch_mode() is names
        with _torch.without_dispatch_modes():
            x.exp()
    assert names.seen == ["linear"]


def test_composite_kernel():
    x = torch.randn(2, 2)
    assert torch.equal(_torch.composite_kernel(torch.ops.aten.linear.default)(x, x), x @ x.T)
    assert _torch.composite_kernel(torch.ops.aten.mm.default) is None


def test_only_compiling_loads_the_compiler():
    program = """
import torch
from workbench import _torch
class Mode(_torch.DispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})
with Mode():
    torch.ones(1)
assert not _torch.is_compiler_loaded(), "DispatchMode imports the compiler"
def plain(): pass
assert _torch.is_compiled_function(torch.compile(plain)) and not _torch.is_compiled_function(plain)
assert _torch.is_compiler_loaded()
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


def test_a_wrapper_subclass_has_a_shape_and_no_memory():
    class Hollow(torch.Tensor):
        __torch_function__ = _torch.no_torch_function
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    tensor = _torch.make_wrapper_subclass(Hollow, (10**6, 10**6))
    _torch.forbid_data_pointer(tensor)
    assert tensor.shape == (10**6, 10**6)
    with pytest.raises(RuntimeError):
        tensor.data_ptr()


def test_the_global_hook_dicts_are_the_ones_that_modules_use():
    registry = nn.modules.module
    assert not _torch.has_global_module_hooks()
    with (
        registry.register_module_forward_hook(print),
        registry.register_module_forward_pre_hook(id),
    ):
        assert _torch.has_global_module_hooks()
        assert [*_torch.global_forward_hooks.values()] == [print]
        assert [*_torch.global_forward_pre_hooks.values()] == [id]


def test_injection_makes_a_module_parametrized():
    source, module = (
        parametrize.register_parametrization(nn.Linear(2, 2), "bias", nn.Tanh()),
        nn.Identity(),
    )
    module.parametrizations = source.parametrizations
    _torch.inject_parametrized_class(module)
    _torch.inject_parametrized_property(module, "bias")
    assert torch.equal(module.bias, source.bias)


def test_the_base_classes_cover_their_families():
    assert issubclass(nn.SyncBatchNorm, _torch.BatchNormBase)
    assert issubclass(nn.Conv3d, _torch.ConvBase)
    assert issubclass(nn.ConvTranspose1d, _torch.ConvTransposeBase)
    assert issubclass(nn.AlphaDropout, _torch.DropoutBase)


def test_the_classes_of_torchs_parametrizations():
    def made_by(function):
        return function(nn.Linear(2, 2)).parametrizations.weight[0]

    assert type(made_by(parametrizations.weight_norm)) is _torch.WeightNorm
    assert type(made_by(parametrizations.spectral_norm)) is _torch.SpectralNorm
    assert type(made_by(parametrizations.orthogonal)) is _torch.Orthogonal
    assert type(made_by(parametrizations.orthogonal).orthogonal_map) is _torch.OrthogonalMaps


def test_pytrees():
    tree = _torch.tree_map_only(int, str, {"a": [1, (2.0,)]})
    assert (tree, _torch.tree_leaves(tree)) == ({"a": ["1", (2.0,)]}, ["1", 2.0])


def test_check_raises_its_message():
    with pytest.raises(RuntimeError, match="the reason"):
        _torch.check(False, lambda: "the reason")


def test_a_checkpoint_can_be_kept_from_recomputing():
    calls, x = [], torch.ones(1, requires_grad=True)
    with _torch.no_recomputation():
        y = torch.utils.checkpoint.checkpoint(
            lambda: calls.append(1) or x.sin(), use_reentrant=False
        )
    y.backward()
    assert (calls, x.grad) == ([1], x.cos())


def test_the_default_store_is_the_process_groups():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        _torch.default_store().set("key", "value")
        assert _torch.default_store().get("key") == b"value"
    finally:
        torch.distributed.destroy_process_group()


def test_function_modes_can_be_set_aside_and_come_back_in_order():
    with torch.device("cpu"), torch.device("meta"):
        assert _torch.without_function_modes(torch.zeros, 1).is_cpu
        assert torch.zeros(1).is_meta


def test_a_function_mode_can_outlast_the_blocks_of_others():
    class Passive(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    mode = Passive()
    with torch.device("meta"):
        _torch.add_function_mode(mode)
    assert not torch.empty(0).is_meta
    torch.set_default_device("cpu")
    _torch.add_function_mode(mode)
    torch.set_default_device(None)
    assert [_torch.remove_function_mode(mode) for _ in range(2)] == [True, False]


def test_a_loaders_iterator_tells_its_layout():
    iterator = iter(torch.utils.data.DataLoader(data := range(5), 4))
    assert type(iterator).__next__ is getattr(*_torch.LOADER_NEXT)
    assert _torch.loader_layout(iterator) == (data, 4, True)


def test_a_loaders_iterator_tells_what_fixes_its_order():
    loader, seen = torch.utils.data.DataLoader(range(9), 4, shuffle=True), set()
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        batch = next(iterator := iter(loader))
        seen.add((_torch.shuffling_at_start(iterator), *batch.tolist()))
    assert len(seen) == len({each[0] for each in seen}) == 2
    next(iterator)
    assert _torch.shuffling_at_start(iterator) is None


def test_the_allocators_events_come_in_order_with_the_ranges():
    with _torch.allocator_events() as events:
        assert _torch.is_profiling()
        kept = torch.empty(25)
        with torch.profiler.record_function("between"):
            del kept
    ours = [(name, size) for name, size, _ in events if size or name == "between"]
    assert (ours, _torch.is_profiling()) == ([("", 100), ("between", 0), ("", -100)], False)


def test_sharing_a_storage_leaves_the_shape():
    view, base = torch.empty(2), torch.arange(6.0)
    _torch.share_storage(view, base)
    assert view.untyped_storage() is base.untyped_storage()
    assert view.tolist() == [0, 1]


def test_without_dispatch_hides_an_operation_from_a_mode():
    class Refusing(_torch.DispatchMode):
        def __torch_dispatch__(self, *_):
            raise AssertionError

    tensor = torch.ones(2, 3)
    with Refusing(), _torch.without_dispatch():
        tensor.t_()
    assert tensor.shape == (3, 2)


def test_the_parts_of_a_sparse_tensor_are_its_own_memory():
    for sparse in (torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr()):
        _torch.parts_of_sparse(sparse)[-1].mul_(3)
        assert sparse.to_dense().sum() == 6


def test_the_names_that_weights_only_builds():
    assert "collections.OrderedDict" in _torch.names_safe_to_unpickle()
    with torch.serialization.safe_globals([(nn.Linear, "some.Layer")]):
        assert "some.Layer" in _torch.names_safe_to_unpickle()
    assert "some.Layer" not in _torch.names_safe_to_unpickle()
    assert _torch.pickled_name("__builtin__", "xrange") == "builtins.range"


@pytest.mark.parametrize(
    ("place", "call"),
    [
        (_torch.RUN_BACKWARD, lambda p: p.sum().backward()),
        (_torch.RUN_BACKWARD, lambda p: torch.autograd.grad(p.sum(), p)),
        (_torch.CLIP_BY_NORM, lambda p: nn.utils.clip_grad_norm_(p, 1.0)),
        (_torch.GROUP_FOR_CLIPPING, lambda p: nn.utils.clip_grad_value_(p, 1.0)),
    ],
)
def test_public_functions_call_those_that_a_watch_wraps(place, call, monkeypatch):
    monkeypatch.setattr(*place, lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        call(nn.Parameter(torch.ones(1)))


def test_a_scheduler_marks_its_optimiser():
    optimizer = torch.optim.SGD([nn.Parameter()])
    assert not _torch.has_scheduler(optimizer)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert _torch.has_scheduler(optimizer)


def test_the_copy_on_write_flag_lasts_until_a_write_and_moves_nothing():
    tensor = torch.ones(8)
    address = tensor.data_ptr()
    assert _torch.flag_copy_on_write(tensor)
    assert tensor.sum() == 8
    assert _torch.is_copy_on_write(tensor)
    tensor.data.add_(1)
    assert not _torch.is_copy_on_write(tensor)
    assert tensor.data_ptr() == address
    for export in (torch.Tensor.numpy, torch.utils.dlpack.to_dlpack):
        view = export(tensor)
        assert not _torch.flag_copy_on_write(tensor)
        del view


@pytest.mark.parametrize(
    "write",
    [dict.clear, dict.popitem, lambda d: d.update(a=2), lambda d: d.setdefault("b")],
)
def test_any_write_gives_a_dict_another_version(write):
    first = _torch.dict_version(values := {"a": 1})
    assert _torch.dict_version(values) == first
    write(values)
    assert _torch.dict_version(values) != first


def test_a_flagged_storage_refuses_to_be_resized_and_stays_whole():
    tensor = torch.ones(8)
    assert _torch.flag_copy_on_write(tensor)
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    assert tensor.add_(1).sum() == 16
