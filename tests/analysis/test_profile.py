"""`wb.profile` on real tensors. Time is read from a clock that only the models move."""

import gc
import pickle
import weakref

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.support.costs import allocator_peak, saved_bytes
from tests.support.models import Block, Net, Tied, fingerprint, mlp
from workbench.analysis.profiling import allocations, timing
from workbench.analysis.profiling.segments import Segment

X = torch.randn(256, 4)


@pytest.fixture(autouse=True)
def three_rounds(monkeypatch):
    monkeypatch.setattr(timing, "_ENOUGH", ((3, 0.0),))


class Clock:
    now = 0.0


class Spend(torch.autograd.Function):
    @staticmethod
    def forward(context, x, forward, backward):
        Clock.now += forward
        context.seconds = backward
        context.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        (_,) = context.saved_tensors
        Clock.now += context.seconds
        return gradient, None, None


class Slow(nn.Linear):
    """Takes known times, and a hundred seconds more on its first call."""

    def __init__(self, forward, backward):
        super().__init__(4, 4)
        self.seconds, self.is_warm = (forward, backward), False

    def forward(self, x):
        Clock.now += 100 * (not self.is_warm)
        self.is_warm = True
        return Spend.apply(F.linear(x, self.weight), *self.seconds)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timing, "perf_counter", lambda: Clock.now)


def times(profile, *paths):
    return profile.loc[list(paths), ["forward", "backward"]].to_numpy().tolist()


def test_each_row_has_the_time_of_all_its_calls_after_a_warm_up(clock):
    layers = nn.ModuleList([Slow(1, 2), Slow(4, 8)])
    model = Net(
        lambda m, x: m.layers[0](m.layers[1](m.layers[0](x))), layers=layers, idle=Slow(9, 9)
    )
    found = times(wb.profile(model, X), "", "layers", "layers.0", "layers.1", "idle")
    assert found == [[6, 12], [6, 12], [2, 4], [4, 8], [0, 0]]


@pytest.mark.parametrize("reentrant", [False, True])
def test_what_a_checkpoint_computes_again_is_backward_time_of_those_rows(clock, reentrant):
    parts = {"first": nn.Linear(4, 4), "block": nn.Sequential(Slow(1, 10), Slow(2, 20), nn.Tanh())}
    model = Net(lambda m, x: checkpoint(m.block, m.first(x), use_reentrant=reentrant), **parts)
    assert times(wb.profile(model, X), "", "block.0", "block.1") == [[3, 33], [1, 11], [2, 22]]


def test_operations_get_their_share_of_what_a_checkpoint_computes_again(clock):
    def spend(x, seconds):
        if torch.overrides.has_torch_function_unary(x):
            return torch.overrides.handle_torch_function(spend, (x,), x, seconds)
        Clock.now += seconds
        return x.sin()

    block = Net(lambda m, x: spend(m.slow(spend(x, 3)), 4), slow=Slow(1, 10))
    model = Net(
        lambda m, x: checkpoint(m.block, m.first(x), use_reentrant=False),
        first=nn.Linear(4, 4),
        block=block,
    )
    found = times(wb.profile(model, X), "block", "block:spend", "block.slow", "block:spend_2")
    assert found == [pytest.approx(row) for row in ([8, 18], [3, 3], [1, 11], [4, 4])]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.floats(1e-3, 1), min_size=1, max_size=5), st.floats(0, 1), st.floats(0, 1))
def test_the_cost_of_observing_is_taken_from_the_caller(children, own, overhead):
    true = {Segment("forward", str(at)): time for at, time in enumerate(children)}
    root = Segment("forward")
    observed = true | {root: own + overhead * len(children)}
    found = timing.without_overhead(observed, {root: own + sum(children)}, {"": len(children)})
    assert found == pytest.approx(true | {root: own}, abs=1e-9)


def test_the_rows_are_those_of_shapes_and_children_add_up():
    model = nn.Sequential(Block(), nn.Dropout(), Block())
    profile = wb.profile(model, X)
    assert list(profile.index) == list(wb.shapes(model, X, operations=True).index)
    assert list(profile.columns) == ["forward", "backward", "saved", "peak"]
    assert (profile.loc[["0:mul", "0:add", "2.act"], ["forward", "backward"]] > 0).all(axis=None)
    children = profile.loc[profile.index.str.match(r"0[.:]")]
    assert children["saved"].sum() == profile.at["0", "saved"]
    assert children["forward"].sum() <= profile.at["0", "forward"] * (1 + 1e-9)
    assert children["peak"].max() <= profile.at["0", "peak"] <= profile.at["", "peak"]


def checkpointed(reentrant):
    def forward(m, x):
        return checkpoint(
            m.b, checkpoint(m.b, m.a(x), use_reentrant=reentrant), use_reentrant=False
        )

    wide = nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 4))
    return Net(forward, a=nn.Linear(4, 4), b=wide), X


def in_place(last):
    first = nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)
    return nn.Sequential(*first, nn.Linear(8, 32), last), torch.randn(8, 16, 8, 8)


def frozen():
    model = mlp()
    model[:3].requires_grad_(False)
    return model, X


CASES = {
    "in place": lambda: in_place(nn.ReLU(inplace=True)),
    "gelu": lambda: in_place(nn.GELU()),
    "silu": lambda: in_place(nn.SiLU()),
    "softmax": lambda: (nn.Sequential(nn.Linear(4, 64), nn.Softmax(-1)), X),
    "upsample": lambda: in_place(nn.Upsample(scale_factor=2)),
    "group norm": lambda: in_place(nn.GroupNorm(2, 16)),
    "layer norm": lambda: (nn.Sequential(nn.Linear(4, 64), nn.LayerNorm(64)), X),
    "called twice": lambda: (Block(), X),
    "tied": lambda: (Tied(), torch.arange(700) % 7),
    "views": lambda: (Net(lambda m, x: torch.mul(*m.a(x).chunk(2)).sin()), X),
    "frozen": frozen,
    "checkpoint": lambda: checkpointed(False),
    "reentrant": lambda: checkpointed(True),
    "input gradient": lambda: (nn.Sequential(nn.Tanh(), nn.GELU()), X.clone().requires_grad_()),
    "attention": lambda: (nn.TransformerEncoderLayer(4, 2, 16), X.view(32, 8, 4)),
    "view in place": lambda: (Net(lambda m, x: m.a(x).relu_()), X.view(32, 8, 4)),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_memory_agrees_with_the_hooks_and_the_allocator(case, autocast):
    model, x = CASES[case]()
    make = torch.optim.Adam if list(model.parameters()) else None
    with torch.autocast("cpu", enabled=autocast):
        root = wb.profile(model, x, optimizer=make).loc[""]
    assert root["saved"] == saved_bytes(model, x, autocast)
    assert root["peak"] == pytest.approx(allocator_peak(model, x, make, autocast), rel=0.06)


def test_a_device_without_an_allocator_to_ask_follows_the_storages():
    meter = allocations.meter_for({torch.device("mps")})
    with meter.recording():
        made = X * 2
        view = made.t().relu_()
        del made
        meter.mark()
        del view
    assert meter.changes == [X.nbytes, None, -X.nbytes]


def test_a_temporary_shows_in_the_peak_of_its_own_row_only():
    spike = Net(lambda m, x: x + x.detach().repeat(100, 1).sum())
    peaks = wb.profile(nn.Sequential(nn.Linear(4, 4), spike, nn.Tanh()), X)["peak"]
    assert peaks["1:repeat"] > 100 * X.nbytes > 10 * max(peaks["0"], peaks["2"])


def test_your_own_optimizer_counts_with_its_options_and_stays_as_it_was():
    model, other = mlp(), nn.Parameter(torch.ones(3))
    other.grad = torch.ones(3)
    optimizer = torch.optim.SGD([*model[0].parameters(), other], lr=1, momentum=0.9)
    before = fingerprint(model)
    parts = wb.profile(model, X, optimizer=optimizer).attrs["peak"]
    assert parts["optimizer"] == sum(p.nbytes for p in model[0].parameters())
    assert (fingerprint(model), dict(optimizer.state), other.tolist()) == (before, {}, [1, 1, 1])


@pytest.mark.parametrize("name", ["adagrad", "adafactor", "rmsprop"])
def test_an_optimizer_that_has_a_state_already_gives_the_peak_of_a_new_one(name):
    model = mlp()
    optimizer = wb.training.optimizers.OPTIMIZERS[name](model.parameters())
    model(X).sum().backward()
    optimizer.step()
    peaks = [wb.profile(model, X, optimizer=each).attrs["peak"] for each in (optimizer, name)]
    assert peaks[0] == peaks[1]


def test_a_forward_pass_alone_saves_nothing():
    profile = wb.profile(mlp(), X, backward=False)
    assert (profile["saved"] == 0).all()
    assert profile["backward"].isna().all()
    assert 0 < profile.at["", "peak"] < wb.profile(mlp(), X).at["", "peak"]


def test_a_state_that_leads_into_the_last_graph_does_not_stop_the_repeats():
    def forward(m, x):
        m.state = torch.tanh(m.a(x) + m.state)
        return m.state

    model = Net(forward)
    model.state = 0
    assert wb.profile(model, X).at[":tanh", "saved"] == X.nbytes
    assert model.state == 0


def test_a_sparse_gradient_and_a_functional_transform_are_profiled():
    sparse = wb.profile(nn.Embedding(10**4, 4, sparse=True), torch.arange(8), optimizer="sgd")
    assert 0 < sparse.attrs["peak"]["gradients"] < 1000
    field = wb.profile(Net(lambda m, x: torch.func.grad(lambda v: m.a(v).sin().sum())(x)), X)
    assert field["saved"].isna().all()
    assert field.at["a", "forward"] > 0
    assert "torch.func" in field.attrs["summary"]


def test_a_compiled_model_has_its_rows_and_says_that_they_ran_eagerly():
    model = mlp()
    profile = wb.profile(torch.compile(model, backend="eager"), X)
    pd.testing.assert_series_equal(profile["saved"], wb.profile(model, X)["saved"])
    assert "without torch.compile" in repr(profile)


def test_too_many_operations_leave_the_modules(monkeypatch):
    monkeypatch.setattr("workbench.execution.calls.MAX_OPERATIONS", 2)
    for profile in (wb.profile(Block(), X), wb.Workbench(Block(), X).profile()):
        assert list(profile.index) == ["", "inner", "act"]
        assert "not listed" in profile.attrs["summary"]


def test_the_result_is_data_that_keeps_no_model_alive():
    model = mlp()
    profile, alive = wb.profile(model, X, target=[0, 1] * 128), weakref.ref(model)
    del model
    assert gc.isenabled()
    assert alive() is None
    assert type(profile.sort_values("forward")) is pd.DataFrame
    (bars,) = pickle.loads(pickle.dumps(profile)).icicle("saved").data
    widths, starts = (
        dict(zip(bars.ids, bars.x, strict=True)),
        dict(zip(bars.ids, bars.base, strict=True)),
    )
    assert widths == {path: size for path, size in profile["saved"].items() if size}
    assert starts["3"] == widths["0"] + widths["1"]
    areas = profile.memory_timeline().data
    assert max(map(sum, zip(*(area.y for area in areas), strict=True))) == profile.at["", "peak"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"example": torch.ones(2, 5)}, 'Row "0"'),
        ({"optimizer": "adamx"}, "no optimiser 'adamx'"),
        ({"optimizer": "lbfgs"}, "grows with its history"),
        ({"optimizer": torch.optim.SGD(mlp().parameters())}, "none of this model's"),
        ({"loss": "ce"}, "needs a target"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises(wb.TableError, match=message):
        wb.profile(mlp(), **{"example": X} | arguments)
    assert wb.profile(mlp(), X).at["", "peak"] > 0
