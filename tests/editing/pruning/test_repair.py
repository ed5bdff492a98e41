"""A narrowing with data chooses its units by their activations, and refits their readers."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import workbench as wb
from tests.editing.pruning.models import (
    counted,
    error,
    errors,
    features,
    mlp,
    sentences,
    with_twins,
)
from tests.support import pretrained
from tests.support.models import Net, assert_same_state, fingerprint, seed


def conv(rank, reader, *after):
    writer = with_twins(getattr(nn, f"Conv{rank}d")(2, 8, 1))
    return nn.Sequential(writer, nn.ReLU(), reader, *after), (2, *[6] * rank)


def bare(function, shape):
    own = {"w": nn.Parameter(torch.randn(shape)), "b": nn.Parameter(torch.randn(3))}
    children = {"0": with_twins(nn.Linear(6, 8)), **own}
    return Net(lambda m, x: function(m, getattr(m, "0")(x).relu()), **children), (6,)


READERS = {
    "linear": lambda: (nn.Sequential(with_twins(nn.Linear(6, 8)), *mlp(8)[1:]), (5, 6)),
    "no bias": lambda: (nn.Sequential(with_twins(nn.Linear(6, 8)), *mlp(8, bias=False)[1:]), (6,)),
    "addmm": lambda: bare(lambda m, h: torch.addmm(m.b, h, m.w), (8, 3)),
    "matmul": lambda: bare(lambda m, h: h @ m.w + m.b, (8, 3)),
    "transposed matrix": lambda: bare(lambda m, h: h @ m.w.T + m.b, (3, 8)),
    "strided": lambda: conv(2, nn.Conv2d(8, 3, (3, 2), 2, (2, 1), (2, 1))),
    "same": lambda: conv(1, nn.Conv1d(8, 3, 4, padding="same"), nn.ReLU(inplace=True)),
    "reflected": lambda: conv(3, nn.Conv3d(8, 3, 2, padding=1, padding_mode="reflect")),
    "transposed": lambda: conv(2, nn.ConvTranspose2d(8, 3, 3, 2, 1, 1)),
    "flattened": lambda: conv(1, nn.Flatten(), nn.Linear(48, 3)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("make", READERS.values(), ids=READERS)
def test_units_that_repeat_others_are_dropped_without_loss(make):
    model, shape = make()
    option = "out_features" if isinstance(getattr(model, "0"), nn.Linear) else "out_channels"
    data, x = torch.randn(600, *shape), torch.randn(20, *shape)

    plain, repaired = errors(model, data, x, lambda bench: bench.set("0", **{option: 4}))

    assert repaired < 1e-3 < 0.05 < plain


def test_the_refit_is_as_good_as_least_squares_and_the_report_says_so():
    model, data, x = mlp(32), features(2000), features(500)
    bench = wb.Workbench(copy.deepcopy(model), x, data=data)

    report = bench.set("0", out_features=10)

    with torch.no_grad():
        hidden = [nn.functional.pad(bench.model[:2](t), (0, 1), value=1) for t in (data, x)]
        best = hidden[1] @ torch.linalg.lstsq(hidden[0], model(data)).solution
        least = float((best - model(x)).norm() / model(x).norm())
    assert error(bench.model, model, x) < 1.05 * least
    assert report.drift().relative == pytest.approx(error(bench.model, model, x), rel=1e-4)
    assert report.refitted == ("2.weight", "2.bias")
    assert "2.bias" not in report.kept
    assert "refitted by least squares. Drift on 64 other samples: the outputs moved" in str(report)


def test_large_weights_that_the_data_never_activates_are_dropped():
    model = mlp(8)
    with torch.no_grad():
        model[0].bias[:4], model[0].bias[4:] = -100, 1
        model[2].weight[:, :4] *= 10
    bench = wb.Workbench(copy.deepcopy(model), data=features(200))

    bench.set("0", out_features=4)

    assert torch.equal(bench.model[0].weight, model[0].weight[4:])


def test_a_batch_norms_mean_absorbs_a_constant_channel():
    layers = nn.Conv2d(2, 4, 1), nn.Conv2d(4, 3, 1, bias=False), nn.BatchNorm2d(3)
    model, data = nn.Sequential(*layers), torch.randn(100, 2, 4, 4)
    with torch.no_grad():
        model[0].weight[2:], model[0].bias[2:], model[0].bias[:2] = 0, 5, 0
    bench = wb.Workbench(copy.deepcopy(model), data=data)

    report = bench.set("0", out_channels=2)

    assert bench.model.training
    assert "2.running_mean" in report.refitted
    assert error(bench.model, model, data) < 1e-4
    bench.to("cpu")
    bench.model.double().float()  # This replaces the buffers.
    bench.undo()
    assert_same_state(bench.model, model)


def test_a_residual_stream_is_corrected_through_its_norms():
    def forward(m, x):
        x = m.embed(x)
        for block, norm in zip(m.blocks, m.norms, strict=True):
            x = norm(x + block(x))
        return m.head(x)

    blocks = [nn.Sequential(nn.Linear(24, 16), nn.GELU(), nn.Linear(16, 24)) for _ in range(2)]
    norms = nn.ModuleList([nn.LayerNorm(24), nn.RMSNorm(24)])
    ends = {"embed": nn.Linear(6, 24), "head": nn.Linear(24, 3)}
    model = Net(forward, blocks=nn.ModuleList(blocks), norms=norms, **ends)
    reports = []

    def narrow(bench):
        reports.append(bench.set("embed", out_features=16))

    plain, repaired = errors(model, features(1000), features(200), narrow)

    assert repaired < plain / 3
    assert {"norms.0.weight", "norms.0.bias", "norms.1.weight"} < set(reports[1].refitted)


@pytest.mark.parametrize("count", [1, 5, 17, 24, 40])
def test_little_data_is_no_worse_than_none(count):
    for number in range(3):
        seed(number)
        model, data, x = mlp(64, 64), features(count), features(300)

        plain, repaired = errors(model, data, x, lambda bench: bench.set("0", out_features=48))

        assert repaired <= plain


@pytest.mark.parametrize("make", [pretrained.bert, pretrained.llama])
def test_padding_does_not_count(make):
    model, states = make(), []
    path = "*.intermediate.dense" if make is pretrained.bert else "*.up_proj"
    for data in (sentences(64), sentences(64, length=14, pad=7)):
        bench = wb.Workbench(copy.deepcopy(model), data=data)
        assert bench.set(path, out_features=16).refitted
        states.append(bench.model.state_dict())

    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-3)


def test_gpt2s_mlps_and_heads_are_repaired_and_its_tied_embedding_is_left_alone():
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 50, "initializer_range": 0.1}
    model = pretrained.make("GPT2LMHeadModel", **sizes)

    def narrow(bench):
        assert "Nothing" not in bench.set("*.attn", num_heads=3).summary
        bench.set("*.c_fc", nf=64)
        assert bench.model.lm_head.weight is bench.model.transformer.wte.weight
        assert torch.equal(bench.model.lm_head.weight, model.lm_head.weight)

    plain, repaired = errors(model, sentences(200), sentences(30), narrow)

    assert repaired < 0.8 * plain


def test_a_tied_weight_is_not_refitted_and_a_shared_or_frozen_one_is():
    def forward(m, tokens):
        x = m.embed(tokens)
        return m.head(x + m.out(m.twice(x).relu() + m.twice(-x).tanh()))

    layers = {"twice": nn.Linear(8, 5), "out": nn.Linear(5, 8), "head": nn.Linear(8, 20, False)}
    model = Net(forward, embed=nn.Embedding(20, 8), **layers).requires_grad_(False)
    model.head.weight, old = model.embed.weight, model.embed.weight.clone()

    report = wb.Workbench(model, data=torch.randint(20, (200, 4))).set("embed", embedding_dim=6)

    assert report.refitted == ("twice.weight", "twice.bias")
    assert model.head.weight is model.embed.weight
    assert all((column == old.T).all(1).any() for column in model.embed.weight.T)
    assert not any(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_undo_and_redo_give_back_exactly_the_model_that_was_fine_tuned(dtype):
    model, x = mlp(16, 16).to(dtype), features(200).to(dtype)
    bench = wb.Workbench(model, data=x)
    assert bench.prune(keep=0.5).refitted
    model(x).square().mean().backward()
    torch.optim.Adam(model.parameters(), 0.01).step()
    tuned = copy.deepcopy(model)

    for _ in range(2):
        bench.undo()
        bench.redo()
        assert all(map(torch.equal, model.parameters(), tuned.parameters()))


def test_undo_redo_and_the_script_are_exact_and_nothing_else_changes():
    model, generator = mlp(16, 16), torch.Generator().manual_seed(3)
    data = DataLoader(TensorDataset(features(200)), 20, shuffle=True, generator=generator)
    replay, bench = wb.Workbench(copy.deepcopy(model), data=data), wb.Workbench(model, data=data)
    before, random = fingerprint(model), (torch.get_rng_state(), generator.get_state())

    assert bench.set(["0", "2"], out_features=8).refitted
    edited = copy.deepcopy(model)

    assert all(map(torch.equal, random, (torch.get_rng_state(), generator.get_state())))
    seed(5)
    exec(bench.script(), {"bench": replay})
    assert_same_state(replay.model, edited)
    for _ in range(2):
        bench.undo()
        assert fingerprint(model) == before
        bench.redo()
        assert_same_state(model, edited)
    assert not bench.versions["saved"].any()


def test_the_optimiser_goes_on_and_undo_keeps_what_it_has_learnt():
    model, x = mlp(16), features(200)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def train():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    train()
    bias, momentum = model[2].bias.clone(), optimizer.state[model[2].weight]["exp_avg"].clone()
    bench = wb.Workbench(model, data=x, optimizer=optimizer)
    bench.set("0", out_features=6)

    kept = optimizer.state[model[2].weight]["exp_avg"]
    assert all((column == momentum.T).all(1).any() for column in kept.T)
    refitted = model[2].bias.clone()
    train()
    learnt = model[2].bias - refitted
    bench.undo()
    assert learnt.abs().min() > 0
    torch.testing.assert_close(model[2].bias, bias + learnt)


def test_an_assigned_table_is_repaired_as_a_set_is():
    model, data = mlp(16), features(200)
    one, other = (wb.Workbench(copy.deepcopy(model), data=data) for _ in range(2))
    table = one.table
    table.at["0", "options"] = {"in_features": 6, "out_features": 8}
    table.at["2", "options"] = {"in_features": 8, "out_features": 3}
    table.at["1", "name"] = "act"

    one.table = table
    other.set("0", out_features=8)

    assert_same_state(one.model, other.model)
    assert isinstance(one.model.act, nn.ReLU)
    one.undo()
    assert_same_state(one.model, model)


def test_an_endless_stream_is_sampled_and_bad_rows_are_left_out():
    class Endless(IterableDataset):
        count = 0

        def __iter__(self):
            while True:
                self.count += 1
                yield features(1)[0] * (torch.nan if self.count % 50 == 0 else 1)

    model, data = nn.Sequential(with_twins(nn.Linear(6, 8)), *mlp(8)[1:]), Endless()

    _, repaired = errors(model, data, features(20), lambda bench: bench.set("0", out_features=4))

    assert repaired < 1e-3
    assert data.count < 5000


def test_a_sorted_loader_is_sampled_throughout():
    model, x = mlp(2), torch.zeros(12000, 6)
    x[:6000, 0], x[6000:, 1] = 0.1 * torch.rand(6000), torch.rand(6000)
    with torch.no_grad():
        model[0].weight.copy_(torch.eye(2, 6))
        model[0].bias.zero_()
        model[2].weight.fill_(1)

    wb.Workbench(model, data=DataLoader(x, 200)).set("0", out_features=1)

    assert model[0].weight[0, 1] == 1


def test_data_that_the_model_refuses_is_reported():
    bench = wb.Workbench(mlp(16), features(2), data=features(100, size=5))

    report = bench.set("0", out_features=8)

    assert not report.refitted
    assert "the data could not be used" in str(report)


def test_many_widths_take_as_many_passes_as_two():
    def passes(count, data):
        model, passes_so_far = counted(mlp(*[12] * 6))
        bench = wb.Workbench(model, x, data=data)
        bench.set([f"a.{2 * at}" for at in range(count)], out_features=8)
        assert model.a[2 * count].in_features == 8
        return passes_so_far()

    x = features(64)
    assert passes(6, None) == passes(2, None) == 2
    assert passes(6, x) == passes(2, x)
