"""Captured activations and gradients, against autograd."""

import copy
import math

import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import workbench as wb
from tests.support.models import Block, Tied, cnn, images, mlp


def assert_matches_autograd(model, x, loss):
    """The reference is a copy with nothing in place, whose outputs all retain their gradients."""
    reference, outputs = copy.deepcopy(model), {}
    for path, module in reference.named_modules():
        module.inplace = False

        def keep(module, args, output, path=path):
            output.retain_grad()
            outputs.setdefault(path, []).append(output)
            return output.clone()

        module.register_forward_hook(keep)
    leaf = x.clone().requires_grad_()
    torch.manual_seed(5)
    loss(reference(leaf)).backward()

    torch.manual_seed(5)
    capture = wb.capture(model, x, loss=loss)

    assert capture.calls.keys() == outputs.keys()
    for path, expected in outputs.items():
        torch.testing.assert_close([call.value for call in capture.calls[path]], expected)
        torch.testing.assert_close(
            [c.gradient for c in capture.calls[path]], [e.grad for e in expected]
        )
        assert capture.gradients[path] is capture.calls[path][0].gradient
    torch.testing.assert_close(
        capture.weight_gradients, {n: p.grad for n, p in reference.named_parameters()}
    )
    torch.testing.assert_close(capture.input_gradient, leaf.grad)


def squares(output):
    return output.square().mean()


def test_resnet_with_in_place_relus_and_sums():
    model = torchvision.models.resnet18(num_classes=4)
    labels = torch.tensor([0, 3])
    assert_matches_autograd(model, torch.randn(2, 3, 64, 64), lambda y: F.cross_entropy(y, labels))


def test_a_row_that_is_called_twice():
    assert_matches_autograd(Block(), torch.randn(3, 4), squares)


LAYERS = [
    lambda: nn.Linear(4, 4),
    lambda: nn.ReLU(inplace=True),
    lambda: nn.LeakyReLU(0.1, inplace=True),
    lambda: nn.LayerNorm(4),
    lambda: nn.Dropout(0.3),
    lambda: nn.Sequential(nn.Flatten(), nn.Unflatten(1, (3, 4))),
    nn.Identity,
    nn.GELU,
]


@given(st.lists(st.sampled_from(range(len(LAYERS))), min_size=1, max_size=5))
def test_any_chain_of_views_and_in_place_rows(picks):
    torch.manual_seed(0)
    # Autograd itself refuses an in-place row right after another, so a product goes between.
    chain = [
        part for pick in picks for part in [LAYERS[pick]()] + [nn.Linear(4, 4)] * (pick in (1, 2))
    ]
    assert_matches_autograd(nn.Sequential(*chain), torch.randn(2, 3, 4), squares)


def test_tuple_packed_and_dict_outputs_keep_their_structure():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(2, 3)

        def forward(self, packed):
            _, (h, _) = self.lstm(packed)
            return {"h": h, "best": h.argmax(-1), "nothing": None}

    model, packed = Tagger(), pack_sequence([torch.randn(3, 2), torch.randn(2, 2)])
    capture = wb.capture(model, packed, loss=lambda output: output["h"].sum())

    assert torch.equal(capture.activations["lstm"][0].data, model.lstm(packed)[0].data)
    assert torch.equal(capture.gradients["lstm"][1][0], torch.ones(1, 2, 3))
    assert capture.gradients[""]["best"] is None
    assert set(capture.frame().what) == {"activation", "gradient", "weight", "weight_gradient"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_not_a_call(reentrant):
    class Saver(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=reentrant)

    model, x = Saver(mlp()), torch.randn(3, 4, requires_grad=True)
    capture = wb.capture(model, x, loss=squares)
    squares(model(x)).backward()
    assert {len(calls) for calls in capture.calls.values()} == {1}
    assert torch.equal(capture.weight_gradients["0.0.weight"], model[0][0].weight.grad)
    plain = wb.capture(nn.Sequential(model[0]), x, loss=squares)
    torch.testing.assert_close(dict(capture.gradients), dict(plain.gradients))
    assert "apply" not in vars(torch.utils.checkpoint.CheckpointFunction)


def test_a_frozen_model_has_gradients_at_its_rows_even_under_inference_mode():
    model = mlp().requires_grad_(False)
    with torch.inference_mode():
        capture = wb.capture(model, torch.randn(3, 4))
    assert capture.gradients["0"].abs().sum() > 0
    assert capture.weight_gradients["0.weight"] is None


def test_the_default_loss_suits_the_target():
    model, x, tokens = mlp(), torch.randn(3, 4), torch.tensor([[1, 2, 3]])
    labels, values, language = torch.tensor([0, 1, 1]), torch.randn(3, 2), Tied()

    assert wb.capture(model, x, target=labels).loss == F.cross_entropy(model(x), labels).item()
    assert wb.capture(model, x, target=values).loss == F.mse_loss(model(x), values).item()
    assert (
        wb.capture(model, x, target=values, loss=nn.L1Loss()).loss
        == F.l1_loss(model(x), values).item()
    )
    expected = F.cross_entropy(language(tokens)[0], tokens[0]).item()
    assert wb.capture(language, tokens, target=tokens).loss == pytest.approx(expected)


def test_one_output_for_each_label_is_a_binary_choice():
    logits, x = nn.Linear(4, 1), torch.randn(3, 4)
    expected = F.binary_cross_entropy_with_logits(logits(x)[:, 0], torch.tensor([0.0, 1, 1])).item()
    for model in (logits, nn.Sequential(logits, nn.Sigmoid(), nn.Flatten(0))):
        assert wb.capture(model, x, target=[0, 1, 1]).loss == pytest.approx(expected)


def test_a_target_may_be_a_nested_list():
    model, x, rows = nn.Linear(4, 2), torch.randn(3, 4), [[0.5, 1], [2, 0], [-1, 0.25]]
    expected = F.mse_loss(model(x), torch.tensor(rows)).item()
    assert wb.capture(model, x, target=rows).loss == pytest.approx(expected)

    ragged = wb.capture(model, x, target=[[1], [2, 3]], loss=lambda out, y: out.sum() * y[1][1])
    assert ragged.loss == pytest.approx(3 * model(x).sum().item())


def test_complex_outputs_and_derivatives_inside_forward():
    class Field(nn.Linear):
        def forward(self, x):
            (force,) = torch.autograd.grad(super().forward(x).tanh().sum(), x, create_graph=True)
            return torch.fft.fft(force)

    bench = wb.Workbench(Field(4, 1), torch.randn(3, 4))
    assert bench.shapes.at["", "output"] == (3, 4)
    assert bench.run_batch().weight_gradients["weight"].abs().sum() > 0


def test_without_a_target_gradients_still_pass_a_softmax():
    capture = wb.capture(nn.Sequential(nn.Linear(4, 3), nn.Softmax(1)), torch.randn(5, 4))
    assert capture.gradients["0"].abs().mean() > 1e-3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "cee"}, "did you mean 'ce'"),
        ({"loss": "ce"}, "needs a target"),
        ({"loss": nn.MSELoss()}, "needs a target"),
        ({"target": torch.zeros(7).long()}, "ce fails on 3×2 and 7"),
        ({"target": torch.rand(3)}, "same shape"),
        ({"loss": lambda output: 1.0}, "must return a tensor"),
    ],
)
def test_bad_losses_say_why(settings, message):
    with pytest.raises(wb.TableError, match=message):
        wb.capture(mlp(), torch.ones(3, 4), **settings)


def test_a_failing_pass_names_the_row():
    with pytest.raises(wb.TableError, match='Row "head": It expects 5×144'):
        wb.capture(cnn(), torch.ones(5, 1, 9, 9))


@pytest.mark.parametrize(
    "x",
    [
        torch.randn(300, 200).relu(),
        torch.full((1000,), 300.0).half(),
        torch.randn(1000).bfloat16(),
        torch.randn(1000) * 1e30,
        torch.randn(1000) * 1e-30,
        torch.tensor([1.0, math.nan, 0.0, math.inf, 5.0]),
    ],
)
def test_figures_agree_with_numpy(x):
    row = wb.capture(nn.Identity(), x).frame().query("what == 'activation'").iloc[0]
    values = x.double().numpy().ravel()
    finite = values[np.isfinite(values)]
    expected = [
        finite.mean(),
        finite.std(ddof=1),
        finite.min(),
        finite.max(),
        np.linalg.norm(finite),
        (values == 0).mean(),
    ]
    np.testing.assert_allclose(
        row[["mean", "std", "min", "max", "norm", "zeros"]].tolist(), expected, 1e-4
    )
    assert row.nonfinite == len(values) - len(finite)


def test_sparse_gradients_count_their_implicit_zeros():
    frame = wb.capture(nn.Embedding(10, 2, sparse=True), torch.tensor([1, 1, 4])).frame()
    assert frame.query("what == 'weight_gradient'").zeros.item() == 0.8


@pytest.mark.parametrize("form", ["tensors", "arrays", "dataset", "loader", "frame"])
def test_the_first_batch_of_data_serves_as_the_example(form):
    model, x, y = mlp(), torch.randn(100, 4), torch.arange(100) % 2
    data = {
        "tensors": (x, y),
        "arrays": (x.double().numpy(), y.int().numpy()),
        "dataset": TensorDataset(x, y),
        "loader": DataLoader(TensorDataset(x, y), 64),
        "frame": pd.DataFrame(x.numpy()).assign(label=np.array(["a", "b"])[y]),
    }[form]
    state = torch.get_rng_state()

    bench = wb.Workbench(model, data=data, target_column="label")

    assert bench.shapes.at["", "output"] == (64, 2)
    assert bench.run_batch().loss == pytest.approx(F.cross_entropy(model(x[:64]), y[:64]).item())
    assert torch.equal(state, torch.get_rng_state())


def test_the_charts_show_the_captured_figures():
    capture = wb.capture(cnn(), images())
    flow, spread = capture.gradient_flow().data[0], capture.activation_spread().data[0]
    for index, path in enumerate(flow.customdata):
        assert flow.y[index] == pytest.approx(capture.gradients[path].square().mean().sqrt().item())
        assert spread.median[index] == pytest.approx(
            capture.activations[path].quantile(0.5).item(), abs=1e-6
        )
    assert set(flow.customdata) == set(wb.table(cnn()).index)
