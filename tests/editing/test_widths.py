"""Tied widths follow an edit, and the weights survive it."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import workbench as wb
from tests.support.handwritten import (
    CASES,
    Attention,
    Net,
    conv,
    norm,
    pictures,
    rows,
    steps,
    tokens,
)
from tests.support.models import assert_same_state, cnn, fingerprint, images


@pytest.fixture(params=CASES.values(), ids=CASES)
def case(request):
    make, inputs, option, followers = request.param
    option, old, new = (option, 8, 12) if isinstance(option, str) else option
    return make().eval(), inputs(), option, old, new, followers


def test_widening_follows_keeps_the_outputs_and_undoes_exactly(case):
    model, x, option, _, new, followers = case
    expected, before = model(x), fingerprint(model)
    bench = wb.Workbench(model, x)

    report = bench.set("a", **{option: new})

    assert (report.followed, report.notes) == (followers, ())
    for path, options in (followers | {"a": {option: new}}).items():
        assert {name: getattr(model.get_submodule(path), name) for name in options} == options
    torch.testing.assert_close(model(x), expected)
    assert bench.shapes.equals(wb.shapes(model, x))
    torch.testing.assert_close(wb.build(bench.table)(x), expected)
    bench.undo()
    assert fingerprint(model) == before


def test_new_units_go_on_to_learn(case):
    model, x, option, _, new, _ = case
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    wb.Workbench(model, x).set("a", **{option: new})
    optimizer = torch.optim.SGD(model.parameters(), 0.05)

    for _ in range(3):
        optimizer.zero_grad()
        model(x).sin().sum().backward()
        optimizer.step()

    for name, parameter in model.named_parameters():
        # A key's bias shifts all scores alike, and these rows have no gradient in any model.
        if parameter.grad is not None and parameter.numel() > sizes[name] and name != "k.bias":
            assert parameter.grad.count_nonzero() > sizes[name], name


def test_narrowing_again_drops_just_the_units_that_nothing_reads(case):
    model, x, option, old, new, _ = case
    original, bench = {k: v.clone() for k, v in model.state_dict().items()}, wb.Workbench(model, x)
    bench.set("a", **{option: new})
    bench.set("a", **{option: old})
    torch.testing.assert_close(model.state_dict(), original, rtol=0, atol=0)


@pytest.mark.parametrize("silenced", ["a.weight", "n.weight", "b.weight"])
def test_narrowing_keeps_the_units_that_matter_in_all_tied_rows(silenced):
    model = Net(
        lambda m, x: m.b(torch.cat([x, m.n(m.a(x)).relu()], 1)),
        a=conv(3, 8, bias=False),
        n=norm(8),
        b=conv(11, 2),
    ).eval()
    idle, kept, x = torch.tensor([0, 2, 5]), [1, 3, 4, 6, 7], pictures()
    with torch.no_grad():
        model.n.bias[idle] = model.n.running_mean[idle] = 0
        is_reader = silenced == "b.weight"
        model.get_parameter(silenced).index_fill_(int(is_reader), idle + 3 * is_reader, 0)
    original = copy.deepcopy(model)

    wb.Workbench(model, x).set("a", out_channels=5)

    torch.testing.assert_close(model(x), original(x))
    assert torch.equal(model.a.weight, original.a.weight[kept])
    assert torch.equal(model.n.running_var, original.n.running_var[kept])
    assert torch.equal(model.b.weight, original.b.weight[:, [0, 1, 2, *(3 + k for k in kept)]])


def test_classes_and_tokens_keep_their_numbers():
    model = nn.Sequential(nn.Embedding(20, 4), nn.Linear(4, 9))
    original, x = copy.deepcopy(model), tokens()
    bench = wb.Workbench(model, x)
    bench.set("1", out_features=4)
    bench.set("0", num_embeddings=7)
    assert torch.equal(model[0].weight, original[0].weight[:7])
    torch.testing.assert_close(model(x), original(x)[..., :4])


def test_an_input_size_takes_the_rows_before_it_along():
    model = cnn().eval()
    report = wb.Workbench(model, images()).set("head", in_features=180)
    assert report.followed == {"features.0": {"out_channels": 5}, "features.1": {"num_features": 5}}


def test_a_width_of_one_can_grow():
    model, x = nn.Sequential(conv(3, 1), nn.Flatten(), nn.Linear(16, 1)), pictures()[:1]
    expected, bench = model(x), wb.Workbench(model, x)
    bench.set("0", out_channels=3)
    bench.set("2", out_features=4)
    torch.testing.assert_close(model(x)[:, :1], expected)


def test_a_width_and_a_kernel_are_one_step():
    model, x = cnn().eval(), images()
    expected, bench, before = model(x), wb.Workbench(model, x), fingerprint(model)
    bench.set("features.0", out_channels=6, kernel_size=5, padding=1)
    torch.testing.assert_close(model(x), expected)
    bench.undo()
    assert fingerprint(model) == before


@pytest.mark.parametrize(("path", "size"), [("0", 12), ("0", 6), ("1.out", 12)])
def test_sizes_that_a_forward_works_out_from_its_input(path, size):
    model = nn.Sequential(nn.Linear(6, 8), Attention(8, 2), Attention(8, 2), nn.Linear(8, 3))
    wb.Workbench(model, steps()).set(path, out_features=size)
    width = min(size, 12)
    assert model(steps()).shape == (2, 5, 3)
    assert {(m.width, m.qkv.out_features, m.out.in_features) for m in model[1:3]} == {
        (width, 3 * width, width)
    }


def test_without_its_source_a_forward_that_ties_its_heads_to_its_input_takes_that_along():
    parts = {"qkv": nn.Linear(8, 24), "out": nn.Linear(8, 8), "width": 8, "heads": 2}
    model = nn.Sequential(nn.Linear(6, 8), Net(lambda m, x: Attention.forward(m, x), **parts))
    bench = wb.Workbench(model, steps())
    with pytest.raises(wb.TableError, match="cannot follow"):
        bench.set("1", heads=3)
    bench.set("1.qkv", out_features=36)
    assert model(steps()).shape == (2, 5, 12)
    assert (model[0].out_features, model[1].width, model[1].out.in_features) == (12, 12, 12)


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(nn.Linear(6, 8), nn.TransformerEncoder(layer, 2), nn.Linear(8, 3)).eval()


@pytest.mark.parametrize(
    ("path", "option"),
    [("0", "out_features"), ("1.layers.0", "d_model"), ("1.layers.1.self_attn", "embed_dim")],
)
def test_torchs_own_transformer_comes_out_as_its_constructor_makes_it(path, option):
    model, x = encoder(), steps()
    report = wb.Workbench(model, x).set(path, **{option: 12})

    layer = nn.TransformerEncoderLayer(12, 2, 16, batch_first=True)
    reference = nn.Sequential(nn.Linear(6, 12), nn.TransformerEncoder(layer, 2), nn.Linear(12, 3))
    reference.load_state_dict(model.state_dict())
    torch.testing.assert_close(model(x), reference.eval()(x))
    assert "so the outputs move" in repr(report)
    assert report.drift().largest > 1e-3


def test_a_feedforward_width_leaves_the_outputs():
    model, x = encoder(), steps()
    expected = model(x)
    wb.Workbench(model, x).set("1.layers.0", dim_feedforward=24)
    torch.testing.assert_close(model(x), expected)
    assert [layer.linear2.in_features for layer in model[1].layers] == [24, 16]


def test_a_registered_kind_keeps_options_that_build_it():
    class Gain(nn.Module):
        def __init__(self, width, start=8):
            super().__init__()
            self.gain, self.inner = nn.Parameter(torch.ones(width)), nn.Linear(width, width)

        def forward(self, x):
            return self.inner(x * self.gain) + x

    wb.register(Gain)
    bench = wb.Workbench(
        [(0, "sequential"), (1, "linear", "", "6, 8"), (1, "gain", "", "8")], rows()
    )
    bench.set("0", out_features=12)
    assert bench.table.at["1", "options"] == {"width": 12}
    bench.set("1", width=4)
    assert_same_state(wb.build(bench.table), bench.model)
    assert bench.model(rows()).shape == (5, 4)


TABLE = torch.ones(8)
REFUSALS = {
    "a number in the code": (lambda m, x: m.b(m.a(x).view(-1, 8)), "1", "fixes that size at 8"),
    "heads": (lambda m, x: m.b(m.a(x).view(5, 4, 2).flatten(1)), "1", "fixes that size at [42]"),
    "an unknown operation": (lambda m, x: m.b(torch.fft.fft(m.a(x)).real), "1", "through its fft"),
    "a tensor from outside": (lambda m, x: m.b(m.a(x) * TABLE), "1", "no row holds"),
    "the example": (lambda m, x: m.b(m.a(x) + x), "", "comes from the example"),
    "an assertion": (lambda m, x: [m.b(h := m.a(x)), 1 / (h.shape[1] == 8)][0], "1", "by zero"),
}


@pytest.mark.parametrize(("forward", "row", "cause"), REFUSALS.values(), ids=REFUSALS)
def test_a_pinned_width_is_refused_by_row_and_changes_nothing(forward, row, cause):
    model = nn.Sequential(nn.Tanh(), Net(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 2)))
    bench = wb.Workbench(model, torch.randn(5, 8))
    before, state = fingerprint(model), torch.get_rng_state()

    with pytest.raises(wb.TableError, match=f'out_features=16 on row "1.a" .*{cause}') as refusal:
        bench.set("1.a", out_features=16)

    assert refusal.value.row == row
    assert fingerprint(model) == before
    assert torch.equal(state, torch.get_rng_state())
    assert "nothing to undo" in repr(bench.undo())


def test_heads_that_do_not_divide_it_are_named():
    with pytest.raises(wb.TableError, match="divisible by num_heads") as refusal:
        wb.Workbench(encoder(), steps()).set("0", out_features=9)
    assert refusal.value.row == "1.layers.0.self_attn"


def test_two_tied_options_cannot_differ():
    model = Net(lambda m, x: (h := m.stem(x)) + m.a(h), stem=nn.Linear(6, 8), a=nn.Linear(8, 8))
    with pytest.raises(wb.TableError, match="tied"):
        wb.Workbench(model, rows()).set("a", in_features=10, out_features=12)
    assert model.stem.out_features == 8


def test_without_follow_or_an_example_one_row_changes():
    for example, follow in ((images(), False), (None, True)):
        model = cnn()
        report = wb.Workbench(model, example).set("features.0", out_channels=6, follow=follow)
        assert (model.features[0].out_channels, model.features[1].num_features) == (6, 4)
        assert ("Without an example" in repr(report)) == follow


def test_correcting_by_hand_keeps_the_outputs_too():
    model, x = cnn().eval(), images()
    expected, bench = model(x), wb.Workbench(model, x)
    bench.set("features.0", out_channels=6, follow=False)
    bench.set("features.1", num_features=6)
    bench.set("head", in_features=216)
    torch.testing.assert_close(model(x), expected)


def test_a_pending_backward_dtype_layout_and_freezing_survive():
    model, x = cnn().double().to(memory_format=torch.channels_last), images().double()
    model.features.append(conv(4, 4, 3).double().to(memory_format=torch.channels_last))
    model.features[1].requires_grad_(False)
    loss = model(x).sum()
    wb.Workbench(model, x).set("features.0", out_channels=6)
    loss.backward()
    assert model.features[3].weight.is_contiguous(memory_format=torch.channels_last)
    assert not model.features[1].weight.requires_grad
    model(x).sum().backward()


def test_a_model_on_the_meta_device_and_a_lazy_row():
    meta = cnn().to("meta")
    wb.Workbench(meta, images()).set("features.0", out_channels=2)
    assert meta.head.weight.shape == (10, 72)
    lazy = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.LazyLinear(2))
    assert wb.Workbench(lazy, rows()).set("0", out_features=5).notes == ()
    assert lazy[2].has_uninitialized_params()
    assert lazy(rows()).shape == (5, 2)


def test_edits_in_a_row_see_what_other_code_did_in_between():
    model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 2))
    bench = wb.Workbench(model, rows())
    bench.set("0", out_features=9)
    model.insert(1, nn.LayerNorm(9))
    assert list(bench.shapes.index) == ["", "0", "1", "2"]
    model.insert(1, nn.PReLU(9))
    assert list(bench.set("0", out_features=4).followed) == ["1", "2", "3"]


def test_a_scale_that_is_worked_out_from_the_width_is_reported():
    model = Net(
        lambda m, x: m.b((h := m.a(x)) / h.shape[1] ** 0.5), a=nn.Linear(6, 8), b=nn.Linear(8, 2)
    )
    report = wb.Workbench(model, rows()).set("a", out_features=32)
    assert report.notes == ("A number in the root row depends on this width, so the outputs move.",)


def test_a_head_that_only_training_reaches_follows_past_a_read_of_the_data():
    def forward(m, x):
        hidden = m.a(x)
        return m.aux(hidden) if m.training and hidden.isfinite().all() else hidden

    model = Net(forward, a=nn.Linear(6, 8), aux=nn.Linear(8, 2)).eval()
    wb.Workbench(model, rows()).set("a", out_features=5)
    assert model.train()(rows()).shape == (5, 2)


def test_narrowing_goes_by_the_gain_that_is_applied():
    gain = nn.Parameter(torch.tensor([-1.0, 0, -1, 0, 0, -1, 0, 0]))
    model = Net(
        lambda m, x: m.b(m.a(x) * (1 + m.gain)), a=nn.Linear(6, 8), b=nn.Linear(8, 2), gain=gain
    )
    assert wb.Workbench(model, rows()).set("a", out_features=5).drift().largest < 1e-6


def test_units_with_positions_or_unsaved_values_stay_in_their_places():
    for forward in (
        lambda m, x: m.b(m.a(x) + torch.arange(m.a.out_features)),
        lambda m, x: m.b(m.a(x) + m.table),
    ):
        model = Net(forward, a=nn.Linear(6, 8), b=nn.Linear(8, 2))
        model.register_buffer("table", torch.randn(8), persistent=False)
        nn.init.zeros_(model.a.weight[0])
        weight = model.a.weight
        wb.Workbench(model, rows()).set("a", out_features=3)
        assert torch.equal(model.a.weight, weight[:3])


def test_experts_that_got_no_token_follow_and_other_unused_rows_are_named():
    def forward(m, x, choices):
        hidden = m.a(x)
        mixed = torch.zeros_like(hidden)
        for number in choices.unique().tolist():
            mixed[choices == number] = m.experts[number](hidden[choices == number])
        return m.b(mixed)

    experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 3), nn.Linear(3, 8)) for _ in range(5))
    model = Net(
        forward, a=nn.Linear(6, 8), experts=experts, b=nn.Linear(8, 2), spare=nn.Linear(8, 1)
    )
    x, bench = rows(), wb.Workbench(model, (rows()[:1], torch.tensor([1])))
    expected = model(x, torch.arange(5))

    report = bench.set("a", out_features=12)

    torch.testing.assert_close(model(x, torch.arange(5)), expected)
    assert report.notes == ("Unused by the example, and so left as they were: spare.weight.",)
    assert bench.set("experts.1.0", out_features=4).followed == {"experts.1.1": {"in_features": 4}}


@pytest.mark.parametrize("path", ["0", "1"])
def test_spectral_norm(path):
    model = nn.Sequential(
        nn.Linear(6, 8), parametrizations.spectral_norm(nn.Linear(8, 8)), nn.Linear(8, 2)
    )
    assert wb.Workbench(model, rows()).set(path, out_features=12).drift().largest < 1e-6
    assert model[int(path)].weight[8:].any(1).all()


def test_an_edit_in_inference_mode_can_be_trained_and_one_of_a_derivative_be_measured():
    def forward(m, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(m.b(m.a(x).tanh()).sum(), x, create_graph=True)[0]

    model = Net(forward, a=nn.Linear(6, 8), b=nn.Linear(8, 1))
    with torch.inference_mode():
        report = wb.Workbench(model, torch.ones(1, 6).numpy()).set("a", out_features=12)
    model(rows()).sum().backward()
    assert model.b.weight.grad.all()
    assert report.drift().largest < 1e-6


@pytest.mark.parametrize("step", [4, -4])
def test_the_short_cut_makes_the_same_edit_as_the_whole_graph(case, step, monkeypatch):
    model, x, option, old, new, _ = case
    bench, results = wb.Workbench(model, x), []
    for _ in range(2):
        torch.manual_seed(1)
        report = bench.set("a", **{option: old + (new - old) * step // 4})
        results.append((repr(report), copy.deepcopy(model.state_dict())))
        bench.undo()
        monkeypatch.setattr("workbench.editing.widths.change.local_graph", lambda *_: None)
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1], rtol=0, atol=0)
