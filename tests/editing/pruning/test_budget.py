"""`bench.prune` brings a model down to a share of its parameters or FLOPs."""

import copy
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import workbench as wb
from tests.editing.pruning.models import (
    counted,
    error,
    errors,
    features,
    mlp,
    predict,
    sentences,
    size,
)
from tests.support import pretrained
from tests.support.models import Net, assert_same_state, fingerprint
from workbench.editing.edits.prune import Prune, PruningCache
from workbench.editing.pruning.costs import CostModel


def flops(model, x):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        predict(model, x)
    return counter.get_total_flops()


def cnn():
    """It has a residual stream, a concatenation, a depthwise layer and a flatten."""

    def forward(m, x):
        x = m.stem(x)
        x = x + m.block(x)
        return m.head(m.mix(torch.cat([x, m.side(x)], 1)))

    def unit(*sizes, **options):
        return nn.Sequential(nn.Conv2d(*sizes, **options), nn.BatchNorm2d(sizes[1]), nn.ReLU())

    block = nn.Sequential(unit(16, 32, 1), unit(32, 32, 3, padding=1, groups=32), unit(32, 16, 1))
    head = nn.Sequential(nn.Flatten(), nn.Linear(64, 5))
    parts = {"block": block, "side": unit(16, 16, 1), "mix": unit(32, 16, 3), "head": head}
    return Net(forward, stem=unit(3, 16, 1), **parts)


MODELS = {
    "cnn": (cnn, lambda count: torch.randn(count, 3, 4, 4)),
    "bert": (pretrained.bert, sentences),
    "llama": (pretrained.llama, sentences),
}


@pytest.mark.parametrize("of", ["parameters", "flops"])
@pytest.mark.parametrize(("make", "draw"), MODELS.values(), ids=MODELS)
def test_it_meets_the_budget_and_data_makes_it_better(make, draw, of):
    model, x = make(), draw(8)
    measure = size if of == "parameters" else lambda model: flops(model, x)
    keep = 0.9 if make is pretrained.bert and of == "parameters" else 0.7

    def prune(bench):
        bench.prune(keep=keep, of=of)
        assert measure(bench.model) / measure(model) == pytest.approx(keep, rel=0.03)

    plain, repaired = errors(model, draw(96), x, prune)

    assert repaired < plain


@settings(max_examples=25)
@given(st.lists(st.integers(20, 200), min_size=2, max_size=4), st.floats(0.15, 0.99))
def test_any_mlp_meets_any_budget(widths, keep):
    model = mlp(*widths)
    before = size(model)

    wb.Workbench(model, features(2)).prune(keep=keep)

    assert size(model) / before == pytest.approx(keep, rel=0.03)
    assert model(features(2)).shape == (2, 3)


def test_without_data_the_cut_is_even_and_in_multiples_of_eight():
    model = mlp(256, 256, 256)

    report = wb.Workbench(model, features(2)).prune(keep=0.3)

    widths = [layer.out_features for layer in model[:-1:2]]
    assert all(width % 8 == 0 and 110 < width < 170 for width in widths)
    assert "the bench has no data" in str(report)


def test_the_cut_falls_where_the_outputs_least_depend_on_it():
    model = Net(lambda m, x: m.a(x) + 0.01 * m.b(x), a=mlp(64), b=mlp(64))

    wb.Workbench(model, data=features(600)).prune(keep=0.6)

    assert model.a[0].out_features >= 56
    assert model.b[0].out_features <= 24


def test_heads_that_do_nothing_go_first():
    model = pretrained.bert()
    with torch.no_grad():
        model.bert.encoder.layer[1].attention.self.value.weight[:16] = 0
    bench = wb.Workbench(copy.deepcopy(model), data=sentences(96))

    bench.prune("*.attention", keep=1 - 2 * (4 * 8 * 32 + 24) / size(model))

    layers = bench.model.bert.encoder.layer
    assert [layer.attention.self.query.out_features for layer in layers] == [32, 16]
    assert [layer.intermediate.dense.out_features for layer in layers] == [48, 48]
    assert error(bench.model, model, sentences(10)) < 1e-4


def test_a_hidden_size_is_cut_only_when_nothing_else_is_enough():
    model = pretrained.llama()
    bench = wb.Workbench(model, sentences(2))
    before = size(model)

    bench.prune(keep=0.6)
    assert model.lm_head.in_features == 32
    bench.undo()
    bench.prune(keep=0.25)

    assert model.lm_head.in_features < 32
    assert size(model) / before == pytest.approx(0.25, rel=0.03)


def two_widths_in_one_row():
    model = Net(lambda m, x: ((x @ m.u).relu() @ m.v).relu() @ m.w, unused=nn.Identity())
    model.u, model.v, model.w = (nn.Parameter(torch.randn(s)) for s in [(6, 32), (32, 48), (48, 2)])
    return model


@pytest.mark.parametrize(
    ("make", "draw", "keep"),
    [
        (*MODELS["cnn"], 0.5),
        (*MODELS["llama"], 0.6),
        (*MODELS["llama"], 0.25),
        (two_widths_in_one_row, features, 0.4),
    ],
)
def test_a_replay_on_other_weights_and_without_data_gives_the_same_widths(make, draw, keep):
    bench, other = wb.Workbench(make(), data=draw(32)), make()
    for parameter in other.parameters():
        parameter.data *= 10 ** torch.randn(())
    bench.prune(keep=keep)

    exec(bench.script(), {"bench": wb.Workbench(other, draw(2))})

    other.load_state_dict(bench.model.state_dict())
    x = draw(2)
    torch.testing.assert_close(predict(other, x), predict(bench.model, x))


def test_it_works_inside_autocast_and_the_next_pass_there_has_gradients():
    model, x = mlp(32, 32), features(200)
    before = size(model)
    with torch.autocast("cpu"):
        assert wb.Workbench(model, data=x).prune(keep=0.5).refitted
        wb.shapes(model, x)
        model(x).sum().backward()
    assert size(model) / before == pytest.approx(0.5, rel=0.03)
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_given_widths_are_checked():
    bench = wb.Workbench(mlp(16, 16), features(2))
    for widths, cause in [({"4": 1}, "'0', '2'"), ({"0": 17}, "16 down to 1"), ([8], "a dict")]:
        with pytest.raises(wb.TableError, match=cause):
            bench.prune(keep=0.5, widths=widths)
    assert "do not come to 50.0%" in bench.prune(keep=0.5, widths={"0": 15}).notes[-1]
    assert bench.model[0].out_features == 15


def test_it_is_one_edit_that_undoes_and_replays_exactly():
    model, data = cnn(), (torch.randn(64, 3, 4, 4), torch.arange(64) % 5)
    replay, bench = wb.Workbench(copy.deepcopy(model), data=data), wb.Workbench(model, data=data)
    before = fingerprint(model)

    bench.prune(["block", "mi?"], keep=0.7, of="flops")

    assert '["block", "mi?"],' in bench.script()
    assert (model.stem[0].out_channels, model.side[0].out_channels) == (16, 16)
    exec(bench.script(), {"bench": replay})
    assert_same_state(replay.model, model)
    bench.undo()
    assert fingerprint(model) == before


@pytest.mark.parametrize("at", [3, 8, 12, 17, 24])
def test_an_interrupt_at_any_pass_leaves_the_model_as_it_was(at):
    model, _ = counted(mlp(32, 32), interrupt_at=at)
    bench, before = wb.Workbench(model, data=features(64)), fingerprint(model)

    with pytest.raises(KeyboardInterrupt):
        bench.prune(keep=0.5)

    assert fingerprint(model) == before
    assert len(bench.versions) == 1


def test_a_budget_out_of_reach_says_what_stops_it():
    def forward(m, tokens):
        return m.out(m.fixed(m.inner(m.embed(tokens)).relu()).view(-1, 2, 4).sum(1) @ torch.eye(4))

    layers = {"inner": nn.Linear(8, 8), "fixed": nn.Linear(8, 8), "out": nn.Linear(4, 2)}
    model = Net(forward, embed=nn.Embedding(100, 8), **layers)
    bench, before = wb.Workbench(model, torch.arange(3)), fingerprint(model)

    with pytest.raises(wb.TableError, match=r"cannot be pruned to 50\.0%.*embed \(83\.9%\)"):
        bench.prune("inner", keep=0.5)
    with pytest.raises(wb.TableError, match="inputs and outputs must stay"):
        bench.prune("out", keep=0.5)

    assert fingerprint(model) == before


def test_a_budget_between_two_widths_says_so():
    report = wb.Workbench(mlp(4), features(2)).prune(keep=0.65)

    assert "No widths come closer to 65.0%" in str(report)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"keep": 50}, "keep is a share"),
        ({"keep": 0}, "keep is a share"),
        ({"keep": float("nan")}, "keep is a share"),
        ({"keep": "half"}, "keep is a share"),
        ({"keep": 0.5, "of": "time"}, '"parameters" or "flops"'),
        ({"keep": 0.5, "paths": "*.mlp"}, "No row matches"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(wb.TableError, match=message):
        wb.Workbench(mlp(8), features(2)).prune(**arguments)


def test_it_needs_an_example_but_no_values():
    with pytest.raises(wb.TableError, match="needs an example"):
        wb.Workbench(mlp(8)).prune(keep=0.5)
    bench = wb.Workbench(mlp(64).to("meta"), data=features(100))

    assert bench.prune(keep=1).summary == "Nothing changed."
    bench.prune(keep=0.5)

    assert bench.model[0].out_features == 32


def test_previews_calibrate_once_until_the_weights_change():
    (model, passes), cache = counted(mlp(64, 64)), PruningCache()
    session, before = wb.Workbench(model, data=features(64))._session, fingerprint(model)

    def passes_of_preview(keep):
        return session.preview_pruning(Prune(None, keep, "flops", cache)), passes()

    assert passes_of_preview(0.8)[1] > 0
    assert passes_of_preview(0.5)[1] == 0
    assert fingerprint(model) == before
    model.a[0].weight.data[0] *= 2
    preview, count = passes_of_preview(0.5)
    session.apply(Prune(None, 0.5, "flops", cache))

    assert count > 0
    assert preview.groups["after"].to_dict() == {f"a.{n}": model.a[n].out_features for n in (0, 2)}
    assert preview.totals["after"].tolist() == [size(model), flops(model, features(64))]


@pytest.mark.parametrize("measure", ["parameters", "flops"])
def test_each_groups_saving_is_the_difference_of_two_whole_costs(measure, monkeypatch):
    compared = []

    def checked(cost, steps, further, savings=CostModel.savings):
        alone = np.where(np.eye(len(steps), dtype=bool), further, steps)
        found = savings(cost, steps, further)
        compared.append(np.allclose(found, cost(steps) - cost(alone), atol=1e-9 * cost.total))
        return found

    monkeypatch.setattr(CostModel, "savings", checked)
    sizes = [5, 12, 9, 16, 3]
    model = nn.Sequential(*(nn.Linear(*pair) for pair in pairwise(sizes)))
    wb.Workbench(model, torch.ones(2, 5)).prune(keep=0.4, of=measure)
    assert len(compared) > 3
    assert all(compared)
