"""A watched step's figures, against plain PyTorch. Each trap has broken a well-known tool."""

import copy
import gc
import math
import pickle
import weakref
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.support.models import Block, Tied, assert_same_state, cnn, images, mlp
from tests.support.watched import (
    EXACT,
    assert_agree,
    assert_step_is_right,
    expected,
    figures,
    recorded,
    watch_one_step,
)
from tests.support.zoo import ZOO
from workbench.model.nested import tensors_in
from workbench.monitoring import schedule

X = torch.randn(16, 4, generator=torch.Generator().manual_seed(2))


def squared(*inputs):
    def loss(model):
        outputs = [t for t in tensors_in(model(*inputs)) if t.is_floating_point()]
        return sum((output.float() - 0.3).square().mean() for output in outputs)

    return loss


class Apply(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def activation_of(tensor):
    """The figures of a row that returns the tensor."""
    model = Apply(lambda m, x: (m.row(tensor), m.fc(x))[1], row=nn.Identity(), fc=nn.Linear(4, 1))
    with wb.watch(model) as run:
        model(X).sum().backward()
    return run, recorded(run).loc["row", 0, "activation"]


def test_every_row_and_parameter_has_all_its_figures():
    model, loss = cnn(), lambda m: F.cross_entropy(m(images(2)), torch.arange(2))
    make = partial(torch.optim.Adam, lr=0.01)
    model.head = nn.Linear(144, 7)  # Small enough that its sample is all of it.
    wanted, optimizer = expected(model, loss, make), make(model.parameters())

    with wb.watch(model, optimizer) as run:
        loss(model).backward()
        optimizer.step()

    assert_agree(recorded(run), wanted, [*EXACT, "min", "max", "zeros"])
    assert " ".join(run.frame()) == "step path call what mean std min max norm zeros nonfinite"


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3", "vit", "gpt2", "bert", "llama", "t5"])
def test_other_peoples_models(name):
    model, inputs, _ = ZOO[name]()
    keywords = inputs if isinstance(inputs, dict) else {}
    arguments = () if keywords else inputs if isinstance(inputs, tuple) else (inputs,)

    def loss(model):
        output = tensors_in(model(*arguments, **keywords))[0]
        return (output - torch.linspace(-1, 1, output.shape[-1])).square().mean()

    state = torch.get_rng_state()
    wanted = expected(model.train(), loss)
    torch.set_rng_state(state)
    found = watch_one_step(model, loss)

    assert set(wanted.index) <= set(found.index)
    # A row that hands its input on shares that tensor's whole gradient, which a clone does not.
    rows = [key for key in wanted.index if key[2] != "gradient" or "." not in key[0]]
    assert_agree(found.loc[rows], wanted.loc[rows], ["norm", "nonfinite"], rtol=1e-3)


@pytest.mark.parametrize("shape", [(16, 4), (2, 8, 4)], ids=["matrix", "view"])
def test_an_in_place_row_spoils_neither_the_output_before_it_nor_its_gradient(shape):
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True), nn.Linear(6, 2))
    found = assert_step_is_right(model, squared(X.view(shape)))
    assert found.at[("0", 0, "activation"), "min"] < 0


def test_each_call_has_its_record():
    found = assert_step_is_right(Block(), squared(X))
    assert list(found.loc["act"].index.unique("call")) == [0, 1]


def test_tied_weights_count_once():
    found = assert_step_is_right(Tied(), squared(torch.arange(7)))
    assert list(found.xs("weight", level="what").index) == [("embed.weight", 0)]


def test_a_shared_module_has_its_weights_once_and_each_use_at_its_row():
    layer = nn.Linear(4, 4)
    found = watch_one_step(nn.Sequential(layer, nn.Tanh(), layer), squared(X))
    assert list(found.xs("weight", level="what").index.unique("path")) == ["0.bias", "0.weight"]
    for path, output in (("0", layer(X)), ("2", layer(layer(X).tanh()))):
        assert found.at[(path, 0, "activation"), "norm"] == pytest.approx(output.norm().item())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda y: (y, None, 3, y.argmax()),
        lambda y: {"a": [y, 2 * y], "b": "text"},
        lambda y: pack_padded_sequence(y.view(4, 4, 4), [4, 3, 2, 1]),
    ],
    ids=["tuple", "dict", "packed"],
)
def test_outputs_in_containers(wrap):
    found = watch_one_step(
        Apply(lambda m, x: wrap(m.fc(x)), fc=(fc := nn.Linear(4, 4))), squared(X)
    )
    floats = [t for t in tensors_in(wrap(fc(X))) if t.is_floating_point()]
    assert found.at[("", 0, "activation"), "norm"] == pytest.approx(figures(*floats)["norm"])
    assert found.at[("", 0, "gradient"), "norm"] > 0


def test_the_extremes_of_several_outputs_take_in_the_large_ones():
    def loss(model):
        outputs, (hidden, _) = model(torch.randn(20, 8, 8))
        return 100 * outputs.square().sum() + hidden.sum()

    gradient = watch_one_step(nn.LSTM(8, 32), loss).loc["", 0, "gradient"]
    assert gradient["min"] < -gradient["std"] < gradient["std"] < gradient["max"]


def test_integer_outputs_have_figures_and_none_has_not():
    assert activation_of(torch.arange(5))[1][["mean", "max"]].tolist() == [2, 4]
    with pytest.raises(KeyError):
        activation_of(None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [1000, 100_000])
def test_half_precision_neither_miscounts_nor_overflows(dtype, size):
    found = activation_of(torch.full((size,), 512, dtype=dtype))[1]
    assert found[["mean", "std", "norm"]].tolist() == pytest.approx([512, 0, 512 * size**0.5])


@settings(max_examples=30)
@given(
    size=st.sampled_from([1, 2, 1000, 1025, 5000, 2**17 + 1, 2**20 + 7]),
    power=st.sampled_from([-30, -15, 0, 15, 30]),
    offset=st.sampled_from([0, 1, 1000]),
    faults=st.lists(st.sampled_from([math.nan, math.inf, -math.inf]), max_size=3),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    step=st.sampled_from([1, 2]),
)
def test_the_exact_figures_are_exact(size, power, offset, faults, dtype, step):
    torch.manual_seed(size)
    values = ((torch.randn(size * step) + offset) * 10.0**power).to(dtype)[::step]
    for fault in faults:
        values[torch.randint(size, ())] = fault
    found, wanted = activation_of(values)[1], figures(values)
    assert found["nonfinite"] == wanted["nonfinite"]
    for name in ("norm", "std", "min", "max"):
        assert found[name] == pytest.approx(wanted.get(name, math.nan), 1e-3, 0, nan_ok=True), name


def test_histograms_show_the_bulk_beside_nan_and_an_outlier():
    values = torch.randn(900)
    values[:3] = torch.tensor([math.nan, math.inf, 1e9])
    run, found = activation_of(values)
    heat = run.histograms("row").data[0]
    assert (found["nonfinite"], found["max"]) == (2, 1e9)
    assert -4 < heat.y[0] < -2 < 2 < heat.y[-1] < 4
    assert heat.customdata.sum() == pytest.approx(1)
    assert heat.customdata[abs(heat.y) < 1].sum() == pytest.approx(0.68, abs=0.06)


@pytest.mark.parametrize("channels", [2, 64, 256])
def test_the_sample_favours_no_channel_and_draws_on_no_global_generator(channels):
    values = torch.ones(4096, channels)
    values[:, ::2] = 0
    model = Apply(lambda m, x: m.row(values) * m.fc(x).sum(), row=nn.Identity(), fc=nn.Linear(4, 1))
    state = torch.get_rng_state()
    found = watch_one_step(model, squared(X))
    assert found.at[("row", 0, "activation"), "zeros"] == pytest.approx(0.5, abs=0.06)
    assert torch.equal(state, torch.get_rng_state())


def test_a_large_update_is_estimated_well():
    model, make = nn.Linear(300, 300), partial(torch.optim.SGD, lr=0.1)
    loss, key = squared(torch.randn(8, 300)), ("weight", 0, "update")
    wanted, optimizer = expected(model, loss, make), make(model.parameters())
    with wb.watch(model, optimizer) as run:
        loss(model).backward()
        optimizer.step()
    assert recorded(run).at[key, "norm"] == pytest.approx(wanted.at[key, "norm"], rel=0.08)


def test_a_sparse_gradient_counts_its_implicit_zeros_and_sums_its_repeats():
    found = assert_step_is_right(
        nn.Embedding(500, 8, sparse=True), squared(torch.tensor([1, 1, 4]))
    )
    assert found.at[("weight", 0, "weight_gradient"), "zeros"] == pytest.approx(0.996, abs=0.002)


def test_lazy_and_meta_parameters_are_shown_as_uninitialised():
    spare, ghost = nn.LazyLinear(2), nn.Linear(2, 2, device="meta")
    model = Apply(lambda m, x: m.used(x), used=nn.LazyLinear(2), spare=spare, ghost=ghost)
    with wb.watch(model) as run:
        model(X).sum().backward()
    norms = recorded(run).xs((0, "weight"), level=("call", "what"))["norm"]
    assert norms["used.weight"] == pytest.approx(model.used.weight.norm().item())
    assert norms[["spare.weight", "ghost.weight"]].isna().all()
    assert "spare.weight is uninitialised, so it has no figures." in run.notes


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "norm", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm, nn.utils.weight_norm]
)
def test_a_normalised_weight_is_read_through_its_parameters(norm):
    def trained(watch):
        torch.manual_seed(0)
        model = nn.Sequential(norm(nn.Linear(4, 5)))
        run = wb.watch(model, every=1) if watch else None
        for _ in range(3):
            squared(X)(model).backward()
        return model, run

    (model, run), (plain, _) = trained(True), trained(False)
    assert_same_state(model, plain)
    assert set(run.frame().query("what == 'weight'")["path"]) == set(dict(model.named_parameters()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_is_no_call(reentrant):
    def forward(m, x):
        x = m.first(x)
        for _ in range(2):
            x = checkpoint(m.block, x, use_reentrant=reentrant) if m.saves else m.block(x)
        return x

    model = Apply(forward, first=nn.Linear(4, 4), block=Block(), saves=False)
    wanted = expected(model, squared(X))
    model.saves = True
    with wb.watch(model, every=1) as run:
        squared(X)(model).backward()
    assert run.steps == 1
    assert_agree(recorded(run), wanted)


def test_attentions_out_proj_is_never_called_but_has_its_gradient():
    model = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    found = assert_step_is_right(model, squared(X.view(2, 8, 4)))
    assert "self_attn.out_proj" not in found.index
    assert found.at[("self_attn.out_proj.weight", 0, "weight_gradient"), "norm"] > 0


def test_dead_units_are_those_that_never_fire():
    model = nn.Sequential(cnn().features, nn.Flatten(), nn.Linear(144, 6), nn.Sigmoid())
    with torch.no_grad():
        model[0][1].bias[2], model[2].bias[:3] = -100, 100
    active = (model[0](images()) > 0).float().mean((0, 2, 3))
    with wb.watch(model) as run:
        squared(images())(model).backward()
    units = run.units().groupby("path")["activity"].agg(list)
    assert units["0.2"] == pytest.approx(active.tolist(), abs=1e-3)
    assert units["3"] == [0, 0, 0, 1, 1, 1]
    assert [trace.y[0] for trace in run.dead_units().data] == [0.25, 0.5]


@settings(max_examples=15)
@given(
    before=st.sampled_from([(), (1,), (255,), (256,), (257,), (3, 200)]),
    after=st.sampled_from([(), (1, 1), (2, 3), (16, 17)]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_each_units_activity_is_exact(before, after, dtype):
    torch.manual_seed(0)
    before = before[:1] or (1,) if after else before
    model = nn.Sequential(nn.Conv2d(1, 3, 1) if after else nn.Linear(1, 3), nn.ReLU()).to(dtype)
    with torch.no_grad():
        model[0].bias[0] = 100  # Its count is the highest that there can be.
    with wb.watch(model) as run:
        (output := model(torch.randn(*before, 1, *after, dtype=dtype))).sum().backward()
    active = (output > 0).movedim(len(before), 0).reshape(3, -1).double().mean(1)
    assert run.units()["activity"].tolist() == pytest.approx(active.tolist(), rel=1e-3)


def test_quick_steps_are_reduced_together_and_a_reader_misses_none(monkeypatch):
    clock, norms, counts = [0.0], [], []
    monkeypatch.setattr(schedule, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(schedule, "_FIRST_RECORDS", 2)
    optimizer = torch.optim.SGD((model := nn.Linear(4, 4)).parameters(), lr=0.1)

    def train(steps, seconds):
        for _ in range(steps):
            clock[0] += seconds
            norms.append(model.weight.norm().item())
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            counts.append(len(run._recording.timeline.records))

    with wb.watch(model, optimizer, every=1) as run:
        train(20, 0.001)
        assert counts == [1] + [2] * 16 + [18] * 3
        assert run.frame()["step"].nunique() == 20
        train(2, 1)
        train(2, 0.001)
        assert counts[20:] == [21, 22, 22, 22]
    weights = run.frame().query("path == 'weight' and what == 'weight'")
    assert weights["step"].tolist() == list(range(24))
    assert weights["norm"].tolist() == pytest.approx(norms)


def test_watched_training_is_bit_identical():
    def trained(watch):
        torch.manual_seed(0)
        model = nn.Sequential(cnn(), nn.Dropout())
        optimizer = torch.optim.AdamW(model.parameters())
        run = wb.watch(model, optimizer, every=1) if watch else None
        for _ in range(5):
            optimizer.zero_grad()
            squared(torch.randn(40, 1, 8, 8))(model).backward()
            optimizer.step()
        return model, torch.get_rng_state(), run

    (model, state, run), (plain, plain_state, _) = trained(True), trained(False)
    assert run.frame()["step"].nunique() == 5
    assert_same_state(model, plain)
    assert torch.equal(state, plain_state)


def hooks_on(model, optimizer):
    registry = nn.modules.module
    places = [registry._global_forward_hooks, registry._global_forward_pre_hooks]
    places += [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    places += [p._post_accumulate_grad_hooks or {} for p in model.parameters()]
    return sum(map(len, places))


def test_no_hook_outlives_an_error():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(RuntimeError), wb.watch(model, optimizer):  # noqa: PT012
        assert hooks_on(model, optimizer)
        model(torch.ones(3))
    assert not hooks_on(model, optimizer)


def test_a_watched_model_pickles_copies_and_saves_as_an_ordinary_one(tmp_path):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with wb.watch(model, optimizer, every=1) as run:
        squared(X)(model).backward()
        optimizer.step()
        wb.save(model, tmp_path / "m.safetensors")
        pickle.dumps(optimizer)
        for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
            squared(X)(other).backward()
            assert_same_state(model, other)
    assert run.steps == 1


def test_a_run_does_not_keep_its_model_alive():
    model = mlp()
    run, alive = wb.watch(model, every=1), weakref.ref(model)
    squared(X)(model).backward()
    model(X)
    del model
    gc.collect()
    assert alive() is None
    assert not nn.modules.module._global_forward_hooks
    assert run.steps == 1


def test_a_fault_of_the_recorder_is_a_warning_and_training_goes_on(monkeypatch):
    monkeypatch.setattr("workbench.monitoring.passes.read", lambda *_, **__: 1 / 0)
    model = mlp()
    with pytest.warns(UserWarning, match="wb.watch") as caught, wb.watch(model) as run:
        squared(X)(model).backward()
    assert "ZeroDivisionError" in str(caught[0].message)
    assert set(run.frame()["what"]) == {"weight", "weight_gradient"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": wb.table(mlp())}, "wb.build makes one"),
        ({"optimizer": "adam"}, "your loop's torch.optim.Optimizer"),
        ({"scaler": True}, "GradScaler"),
        ({"every": 0}, "whole number"),
        ({"every": "all"}, "whole number"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(wb.TableError, match=message):
        wb.watch(**{"model": mlp(), **arguments})
