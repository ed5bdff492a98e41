"""`wb.gradcheck`: it blames wrong backwards, and nothing else."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.models import efficientnet
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.catalog.test_kinds import RUNNABLE, example, example_inputs
from tests.diagnostics.test_diagnose import state_of
from tests.support.models import cnn, images
from tests.support.setups.parts import Net
from tests.support.zoo import ZOO, from_timm
from workbench.diagnostics.rowwise.replay import Replay


class Scale(torch.autograd.Function):
    """`x * w`, with a backward that is off by the given factors."""

    @staticmethod
    def forward(ctx, x, w, factors):
        ctx.save_for_backward(x, w)
        ctx.factors = factors
        return x * w

    @staticmethod
    def backward(ctx, gradient):
        (x, w), (for_x, for_w) = ctx.saved_tensors, ctx.factors
        return for_x * gradient * w, for_w * (gradient * x).sum_to_size(w.shape), None


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.slope = factor * x.cos()
        return torch.from_numpy(np.sin(x.numpy().astype("f4")).astype("f8"))

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope, None


def scale(for_x=1, for_w=1):
    code = lambda m, x: Scale.apply(x, m.w, (for_x, for_w))  # noqa: E731
    return Net(code, w=nn.Parameter(torch.rand(8) + 0.5))


def around(row):
    block = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), row, nn.Dropout())
    return nn.Sequential(block, nn.Linear(8, 2))


def step(code):
    return Net(lambda m, x: code(x))


def failures(model, example):
    found = wb.gradcheck(model, example)
    return found[found["status"] == "fail"]


@settings(max_examples=20)
@given(st.booleans(), st.sampled_from([-1, 0.5, 0.97, 1.03, 1.005]), st.integers(1, 40))
def test_it_blames_only_the_wrong_row_and_measures_its_error(is_input, factor, size):
    torch.manual_seed(size)
    found = failures(
        around(scale(factor, 1) if is_input else scale(1, factor)), torch.randn(size, 4)
    )
    assert list(found.index) == ["0.2"]
    assert found.at["0.2", "error"] == pytest.approx(abs(factor - 1), rel=0.01)
    assert ("its input" if is_input else "0.2.w") in found.at["0.2", "reason"]


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (lambda x: x * x.detach(), "50% off"),
        (torch.detach, "No gradient"),
        (lambda x: x + (x.round() - x).detach(), "straight-through"),
        (lambda x: ThroughNumpy.apply(x, 1.03), "% off"),
        (lambda x: Scale.apply(x, torch.ones(8), (torch.nan, 1)), "NaN"),
        (lambda x: Scale.apply(x, torch.ones(8), (1 + 0.03 * (x > 0.5), 1)), "% off"),
    ],
)
def test_sorts_of_wrong_backward(code, said):
    found = failures(around(step(code)), torch.randn(32, 4))
    assert list(found.index) == ["0.2"]
    assert said in found.at["0.2", "reason"]


def test_a_parents_own_fault_is_found_beside_its_childs_and_behind_a_tiny_scale():
    code = lambda m, x: x + 1e-8 * m.inner(Scale.apply(x, torch.ones(8), (1.03, 1)))  # noqa: E731
    model = around(Net(code, inner=scale(1, 1.03)))
    assert list(failures(model, torch.randn(5, 4)).index) == ["0.2", "0.2.inner"]


@pytest.mark.parametrize("size", [1e-3, 1e-6])
def test_a_fault_on_a_faint_branch_shows(size):
    code = lambda m, x: x + size * Scale.apply(m.inner(x), torch.ones(8), (1.05, 1))  # noqa: E731
    assert list(failures(around(Net(code, inner=scale())), torch.randn(5, 4)).index) == ["0.2"]


def test_a_hook_on_a_weight_counts():
    model = around(nn.Linear(8, 8))
    model[0][2].bias.register_hook(lambda gradient: 1.02 * gradient)
    assert "0.2.bias is 2% off" in failures(model, torch.randn(5, 4)).at["0.2", "reason"]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_is_not_blamed_for_its_row(reentrant):
    def wrapped(inner):
        return Net(lambda m, x: checkpoint(m.inner, x, use_reentrant=reentrant), inner=inner)

    x = torch.randn(5, 4)
    assert set(wb.gradcheck(around(wrapped(scale())), x)["status"]) == {"pass"}
    assert list(failures(around(wrapped(scale(1.03))), x).index) == ["0.2.inner"]


HEALTHY = {
    "kinks": step(lambda x: x.abs() + x.relu() + x.clamp(0, 0.5)),
    "ties": step(lambda x: x.sort().values + F.max_pool1d(x, 3, 1, 1) + x.amax(1, True)),
    "a root of 0": step(torch.sqrt),
    "steps": step(lambda x: x.round() + x.sign() * (x > 0)),
    "in place": nn.Sequential(nn.ReLU(True), nn.Dropout(inplace=False), nn.SiLU(True)),
    "a float32 island": step(lambda x: x.float().softmax(1, dtype=torch.float32).to(x.dtype)),
    "float32 out of reach": step(lambda x: ThroughNumpy.apply(x, 1)),
    "a mask": step(lambda x: x.masked_fill(torch.arange(8) > 5, -torch.inf).softmax(1)),
    "tiny values": nn.Sequential(step(lambda x: x * 1e-20), nn.Sigmoid()),
    "complex values": nn.Sequential(step(torch.fft.fft), step(torch.fft.ifft), step(torch.real)),
    "a batch norm": nn.BatchNorm1d(8),
    "a spectral norm": nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "lazy": nn.LazyLinear(8),
    "its own derivative": Net(
        lambda m, x: torch.autograd.grad(m.fc(x).tanh().sum(), x, create_graph=True)[0],
        fc=nn.Linear(8, 3),
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_no_false_alarm(name):
    found = wb.gradcheck(around(HEALTHY[name]), torch.randn(16, 4))
    called = found[~found["reason"].str.contains("never calls")]
    assert called[called["status"] != "pass"].to_dict("index") == {}


def test_what_cannot_be_checked_is_skipped_with_the_reason():
    parts = {
        "ids": nn.Flatten(),
        "padded": nn.Embedding(9, 4, padding_idx=0, sparse=True),
        "clipped": nn.Embedding(9, 4, max_norm=0.1),
        "spare": nn.ReLU(),
    }
    model = Net(lambda m, x: m.padded(m.ids(x)) + m.clipped(x), **parts)
    found = wb.gradcheck(model, torch.arange(8).view(2, 4))
    assert list(found["status"]) == ["pass", "skip", "pass", "skip", "skip"]
    assert list(found["reason"] != "") == list(found["error"].isna())


@pytest.mark.parametrize("name", RUNNABLE)
def test_every_kind_passes(name):
    found = wb.gradcheck(example(name), tuple(example_inputs(name)))
    assert "fail" not in set(found["status"])
    assert found.at["", "status"] == ("skip" if name == "onehot" else "pass")


def hooked():
    """It gathers its output with hooks, so all of it runs again for each of its weights."""
    blocks = efficientnet.decode_arch_def([["ir_r1_k3_s2_e2_c8"], ["ir_r1_k3_s2_e2_c8"]])
    model = efficientnet.EfficientNetFeatures(blocks, (1, 2), "expansion", stem_size=8)
    assert model.feature_hooks is not None
    return model, {"x": torch.randn(2, 3, 16, 16)}, "timm"


THIRD_PARTY = {name: ZOO[name] for name in ("swin", "gpt2", "llama", "t5")} | {
    "resnet": from_timm("resnet10t", 64, channels=(8, 8, 16, 16), stem_width=8, num_classes=4),
    "hooked": hooked,
}


@pytest.mark.parametrize("name", THIRD_PARTY)
def test_third_party_models_pass(name):
    model, inputs, _ = THIRD_PARTY[name]()
    found = wb.gradcheck(model, inputs)
    assert "fail" not in set(found["status"])
    assert (found["status"] == "pass").mean() > 0.7


@pytest.mark.parametrize("factor", [1, 1.03])
def test_outputs_gathered_by_hooks_do_not_take_a_check_for_each_weight(factor, monkeypatch):
    def gather(m, x):
        found = []
        with m.net[-1].register_forward_hook(lambda *call: found.append(call[-1])):
            m.net(x)
        return [Scale.apply(output, m.w, (1, factor)) for output in found]

    layers, replays, run = (nn.Linear(8, 8) for _ in range(12)), [], Replay.run
    model = Net(gather, w=nn.Parameter(torch.rand(8) + 0.5), net=nn.Sequential(*layers))
    monkeypatch.setattr(Replay, "run", lambda r, *a: replays.append(r.recorded.path) or run(r, *a))

    found = failures(model, torch.randn(5, 8))

    assert found["reason"].to_dict() == (
        {} if factor == 1 else {"": "The gradient of w is 3% off."}
    )
    assert factor != 1 or 0 < replays.count("") < len(list(model.parameters()))


@pytest.mark.parametrize("check", [wb.gradcheck, wb.parity])
def test_checking_changes_nothing(check):
    model, x = cnn().append(nn.Dropout()), images()
    before = state_of(model)
    assert list(check(model, x).index) == list(wb.table(model).index)
    assert state_of(model) == before
    assert torch.get_default_dtype() is torch.float32
