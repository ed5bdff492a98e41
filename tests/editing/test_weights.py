"""Reports, the optimiser, the history's memory, freezing and initialisation."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn, optim

import workbench as wb
from tests.support.models import Block, Tied, assert_same_state, cnn, fingerprint, images, mlp

X = torch.randn(16, 4, generator=torch.Generator().manual_seed(1))


def train(model, optimizer, steps=3, x=X, seed=0):
    target = torch.randn(len(x), 1, generator=torch.Generator().manual_seed(seed))

    def closure():
        optimizer.zero_grad()
        loss = (model(x) - target).square().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)


def members(optimizer):
    return [[id(p) for p in group["params"]] for group in optimizer.param_groups]


def test_a_report_accounts_for_every_tensor():
    model = cnn()
    bench = wb.Workbench(model, images())
    widened, headed = (
        bench.set("features.0", out_channels=6),
        bench.replace("head", "linear", "216, 3"),
    )

    assert sorted(widened.resized + widened.kept) == sorted(model.state_dict())
    assert widened.kept == ("features.1.num_batches_tracked", "head.bias")
    assert headed.fresh == ("head.weight", "head.bias")
    assert "Followed: features.1 (num_features=6), head (in_features=216)." in repr(widened)
    assert "Kept: the other 7 tensors." in repr(headed)


def test_drift_is_what_plain_torch_measures_even_after_later_edits():
    model = nn.Sequential(*mlp(), nn.Dropout())
    bench, before = wb.Workbench(model, X), model[:-1](X)
    narrowed = bench.set("0", out_features=3)
    after = model[:-1](X)
    widened = bench.set("2", out_features=9)
    state = fingerprint(model)

    drift = narrowed.drift()

    assert drift.largest == pytest.approx((after - before).abs().max().item())
    assert drift.relative == pytest.approx(((after - before).norm() / before.norm()).item())
    assert widened.drift().largest < 1e-6 < drift.largest
    assert fingerprint(model) == state
    bench.undo()
    with pytest.raises(wb.TableError, match="undone"):
        widened.drift()


OPTIMIZERS = [optim.Adam, optim.AdamW, optim.Adagrad, optim.RMSprop, optim.Rprop, optim.Adafactor]
OPTIMIZERS += [optim.NAdam, optim.Adadelta, optim.ASGD, optim.LBFGS]


@pytest.mark.parametrize("cls", OPTIMIZERS)
def test_an_optimiser_goes_on_through_every_sort_of_edit(cls):
    model = mlp()
    optimizer = cls(model.parameters(), lr=0.01)
    bench = wb.Workbench(model, X, optimizer=optimizer)
    for edit in (
        lambda: bench.set("0", out_features=9),
        lambda: bench.set("2", out_features=3),
        lambda: bench.set("4", out_features=3, follow=False),
        lambda: bench.replace("4", "linear", "out_features=5"),
        lambda: bench.insert("linear", "out_features=9", after="1"),
        lambda: bench.remove("2"),
        bench.undo,
        bench.undo,
        bench.undo,
        bench.redo,
    ):
        train(model, optimizer)
        edit()
        assert members(optimizer) == [list(map(id, model.parameters()))]
        assert set(optimizer.state) <= set(model.parameters())
        before = copy.deepcopy(model)
        train(model, optimizer, seed=1)
        assert not any(map(torch.equal, model.parameters(), before.parameters()))
    cls(model.parameters()).load_state_dict(optimizer.state_dict())


def test_state_moves_with_its_units_so_that_training_goes_as_without_the_edit():
    model = mlp()
    optimizer = optim.Adam(model.parameters(), 0.01)
    train(model, optimizer)
    twin, twins = copy.deepcopy((model, optimizer))
    bench = wb.Workbench(model, X, optimizer=optimizer)

    bench.set("0", out_features=9)
    train(model, optimizer, 1), train(twin, twins, 1)
    torch.testing.assert_close(model[0].weight[:6], twin[0].weight)
    torch.testing.assert_close(model[2].weight[:, :6], twin[2].weight)

    weight, momentum = model[0].weight, optimizer.state[model[0].weight]["exp_avg"]
    bench.set("0", out_features=4)
    kept = [weight.tolist().index(row) for row in model[0].weight.tolist()]
    assert torch.equal(optimizer.state[model[0].weight]["exp_avg"], momentum[kept])


def test_undo_brings_the_optimisers_state_back_to_the_bit():
    model = mlp()
    optimizer = optim.Adam(model.named_parameters(), 0.01)
    train(model, optimizer)
    before = copy.deepcopy(optimizer.state_dict())
    bench = wb.Workbench(model, X, optimizer=optimizer)
    bench.set("0", out_features=3), bench.init("", "orthogonal"), bench.remove("2")
    assert not optimizer.state
    optimizer.load_state_dict(optimizer.state_dict())
    bench.undo(), bench.undo(), bench.undo()
    after = optimizer.state_dict()
    torch.testing.assert_close(after["state"], before["state"], rtol=0, atol=0)
    assert after["param_groups"] == before["param_groups"]


def test_groups_keep_their_sorts_and_what_was_left_out_stays_out():
    model = mlp()
    model[0].requires_grad_(False)
    weights, biases = ([getattr(layer, n) for layer in model[2::2]] for n in ("weight", "bias"))
    optimizer = optim.SGD([{"params": weights}, {"params": biases, "lr": 1.0}], 0.1)
    bench = wb.Workbench(model, X, optimizer=optimizer)

    bench.set("0", out_features=7)
    bench.insert("linear", "out_features=2")
    trained = [model[2], model[4], model[5]]
    assert members(optimizer) == [[id(getattr(m, n)) for m in trained] for n in ("weight", "bias")]

    bench.unfreeze("")
    assert id(model[0].weight) in members(optimizer)[0]
    assert id(model[0].bias) in members(optimizer)[1]


def test_a_tied_weight_is_in_the_optimiser_once():
    model = Tied()
    optimizer = optim.SGD(model.parameters(), 0.1)
    wb.Workbench(model, torch.ones(1, 2).long(), optimizer=optimizer).set("embed", embedding_dim=6)
    assert members(optimizer) == [[id(model.head.weight)]] == [[id(model.embed.weight)]]


def test_history_holds_only_what_was_displaced_and_forgets_past_its_limit():
    model = nn.Sequential(nn.Linear(4, 100), nn.Linear(100, 2), nn.Linear(2, 5000))
    untouched = model[2].weight
    # An edit displaces 7 floats for each of the hundred or so units.
    bench = wb.Workbench(model, X, history_bytes=3 * 7 * 4 * 110)
    displaced, reports = [], []
    for width in range(101, 107):
        displaced.append(weakref.ref(model[0].weight))
        reports.append(bench.set("0", out_features=width))
    gc.collect()

    assert [ref() is not None for ref in displaced] == [False] * 3 + [True] * 3
    assert ["Undone" in repr(bench.undo()) for _ in range(4)] == [True] * 3 + [False]
    assert (model[0].out_features, model[2].weight) == (103, untouched)
    assert bench.script().count("bench.set") == 3


def test_the_last_edit_can_be_undone_however_large():
    model = mlp()
    bench, before = wb.Workbench(model, history_bytes=0), fingerprint(model)
    bench.remove("0")
    bench.undo()
    assert fingerprint(model) == before


def test_frozen_rows_stop_training_even_with_a_gradient_left_over():
    model = nn.Sequential(Block(), mlp())
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    train(model, optimizer)
    bench, before, block = wb.Workbench(model), fingerprint(model), copy.deepcopy(model[0])

    bench.freeze(["0", "1.4"])
    assert bench.table.at["0.inner", "options"]["@frozen"] == ["weight", "bias"]
    bench.undo()
    assert fingerprint(model) == before

    bench.freeze("0")
    optimizer.step()
    train(model, optimizer)
    assert_same_state(model[0], block)
    bench.unfreeze("")
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(
    ("scheme", "function", "settings"),
    [
        ("kaiming_normal", nn.init.kaiming_normal_, {"mode": "fan_out"}),
        ("Xavier_Uniform_", nn.init.xavier_uniform_, {}),
        (nn.init.orthogonal_, nn.init.orthogonal_, {}),
        ("normal", nn.init.normal_, {"std": 0.02}),
        ("zeros", nn.init.zeros_, {}),
    ],
)
def test_a_scheme_gives_what_torch_gives(scheme, function, settings):
    model = cnn()
    reference, bench, before = copy.deepcopy(model), wb.Workbench(model), fingerprint(model)
    torch.manual_seed(3)
    report = bench.init("", scheme, **settings)
    torch.manual_seed(3)
    for layer in (reference.features[0], reference.head):
        function(layer.weight, **settings)
        nn.init.zeros_(layer.bias)

    assert_same_state(model, reference)
    assert len(report.fresh) == 4
    bench.undo()
    assert fingerprint(model) == before


def test_the_default_scheme_is_the_constructors():
    torch.manual_seed(3)
    reference = cnn()
    drawn = torch.get_rng_state()
    model = cnn()
    train(model, optim.SGD(model.parameters(), 0.1), x=images())
    torch.manual_seed(3)
    wb.Workbench(model).init("")
    assert_same_state(model, reference)
    assert torch.equal(torch.get_rng_state(), drawn)


def test_a_norms_own_row_takes_a_scheme_and_bad_ones_are_refused():
    model = cnn()
    bench = wb.Workbench(model)
    bench.init("features.1", "zeros")
    assert not model.features[1].weight.any()
    before = fingerprint(model)
    for path, scheme, message in [
        ("head", "xavier", "did you mean 'xavier_"),
        ("", "dirac", 'Row "head": dirac cannot make its weight'),
        ("flatten", "normal", "no weights"),
    ]:
        with pytest.raises(wb.TableError, match=message):
            bench.init(path, scheme)
    assert fingerprint(model) == before


def test_an_edit_of_several_rows_is_one_step_or_none():
    model = nn.Sequential(mlp(), nn.ReLU(), cnn())
    bench, before = wb.Workbench(model), fingerprint(model)
    with pytest.raises(wb.TableError, match="no option 'inplace'"):
        bench.set(["0.1", "0.3"], inplace=True)
    assert fingerprint(model) == before

    bench.replace(bench.table.query("module == 'relu'").index, "gelu")
    assert [type(m) for m in model.modules()].count(nn.GELU) == 3
    bench.remove(["0.1", "0.3", "2", "2.head"])
    assert list(bench.table.module) == ["sequential"] * 2 + ["linear"] * 3 + ["gelu"]
    bench.undo(), bench.undo()
    assert fingerprint(model) == before


@pytest.mark.parametrize("cls", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize(
    ("start", "change"),
    [
        ({"groups": 4}, {"groups": 2}),
        ({"groups": 2}, {"groups": 1}),
        ({"bias": False}, {"bias": True}),
    ],
)
def test_options_that_hold_the_old_function_keep_it(cls, start, change):
    layer, x = cls(4, 8, 3, **start), torch.randn(2, 4, 5, 5)
    expected = layer(x)
    wb.Workbench(layer, x).set("", **change)
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("old", "new"), [(1, 3), (2, 3), (3, 4), (2, 5), (4, 6), (3, 7)])
def test_a_larger_kernel_keeps_the_old_one_at_its_centre(old, new):
    layer, x = nn.Conv2d(1, 2, old, padding="same"), images()
    expected = layer(x)
    wb.Workbench(layer, x).set("", kernel_size=new)
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_the_default_scheme_reaches_through_weight_norm(wrap):
    layer = wrap(nn.Linear(4, 3))
    torch.manual_seed(3)
    reference = nn.Linear(4, 3)
    torch.manual_seed(3)
    wb.Workbench(layer).init("")
    torch.testing.assert_close(layer(X), reference(X))


def test_a_frozen_rows_new_bias_is_frozen_and_half_precision_takes_a_scheme():
    layer = nn.Linear(4, 4, bias=False).half().requires_grad_(False)
    bench = wb.Workbench(layer)
    bench.set("", bias=True)
    bench.init("", "orthogonal")
    assert not layer.bias.requires_grad
    torch.testing.assert_close(
        layer.weight.float() @ layer.weight.float().T, torch.eye(4), atol=0.01, rtol=0
    )
