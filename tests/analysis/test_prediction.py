"""Memory that is predicted without values, against real passes of the same models."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.analysis.test_profile import CASES, X
from tests.support.costs import allocator_peak, saved_bytes
from tests.support.models import Net, fingerprint, mlp
from tests.support.pretrained import llama
from workbench import _torch
from workbench.analysis.profiling.largest_batch import search
from workbench.memory import parse_bytes

IDS = torch.arange(4 * 48).view(4, 48) % 49 + 1
PADDED = (torch.arange(48) < torch.tensor([[48], [40], [30], [9]])).long()


def text(mask, name="Llama", **options):
    batch = {"input_ids": IDS, "attention_mask": mask, "labels": IDS.clone()}
    return llama(name, **options).train(), batch


def lstm(*sizes, **options):
    layer = nn.LSTM(*sizes, **options)
    return Net(lambda m, x: m.a(x)[0], a=layer), torch.randn(12, 9, layer.input_size)


MORE = {
    "lstm": lambda: lstm(100, 24),
    "deep lstm": lambda: lstm(4, 64, 2, bidirectional=True, batch_first=True),
    "llama": lambda: text(torch.ones_like(IDS)),
    "padded": lambda: text(PADDED),
    "experts": lambda: text(PADDED, "Mixtral", num_local_experts=2),
    "gru": lambda: (
        Net(lambda m, x: m.a(x)[0], a=nn.GRU(4, 8, batch_first=True)),
        X.view(64, 4, 4),
    ),
    "known mask": lambda: (
        Net(lambda m, x: m.a(x)[torch.arange(256) % 2 == 0].repeat(1, 9).sin()),
        X,
    ),
}


def on_meta(model):
    """Unlike `to`, this keeps tied weights tied."""
    tensors = {id(b): b.to("meta") for b in model.buffers()}
    tensors |= {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, tensors)


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    monkeypatch.setattr("workbench.analysis.profiling.profile.best_device", lambda: X.device)


@pytest.mark.parametrize("case", CASES | MORE)
def test_a_prediction_agrees_with_a_real_step(case):
    model, x = (CASES | MORE)[case]()
    make = torch.optim.Adam if list(model.parameters()) else None
    blank = x if make else x.detach().to("meta").requires_grad_()
    predicted = wb.profile(on_meta(model), blank, optimizer=make)
    assert predicted.at["", "saved"] == pytest.approx(saved_bytes(model, x), rel=0.001)
    real = allocator_peak(model, x, make)
    assert predicted.at["", "peak"] == pytest.approx(real, rel=0.1)
    assert predicted[["forward", "backward"]].isna().all(axis=None)


def test_autocast_applies_and_a_batch_on_the_meta_device_counts_as_unpadded():
    model, batch = MORE["llama"]()
    blank = {name: tensor.to("meta") for name, tensor in batch.items()}
    with torch.autocast("cpu"), torch.device("meta"):
        predicted = wb.profile(on_meta(model), blank)
    assert predicted.at["", "saved"] == pytest.approx(saved_bytes(model, batch, True), rel=0.001)


def test_terabytes_are_predicted_without_allocating():
    layer = nn.Linear(10**6, 10**6, bias=False, device="meta", dtype=torch.bfloat16)
    with _torch.allocator_events() as events:
        answer = wb.will_fit(layer, torch.empty(4, 10**6, device="meta"), "24 GB", optimizer="adam")
    assert max(size for _, size, _ in events) < 10**6
    assert (bool(answer), answer.largest_batch) == (False, 0)
    # On CUDA, Adam's step makes one more tensor of each weight's size.
    expected = {"weights": 2e12, "optimizer": 4e12, "gradients": 2e12, "activations": 2e12}
    assert answer.parts == pytest.approx(expected, rel=1e-4)
    assert repr(answer).startswith("No: a batch of 4 does not fit in 24 GB. No batch size fits.")


def test_the_largest_batch_is_the_last_that_really_fits_and_the_model_stays_as_it_was():
    model = nn.Sequential(nn.Linear(4, 64), nn.Dropout(), nn.GELU(), nn.Linear(64, 2)).eval()
    before, state = fingerprint(model), torch.get_rng_state()
    answer = wb.will_fit(model, X[:2], "1 MB", device="cpu")
    assert fingerprint(model) == before
    assert torch.equal(state, torch.get_rng_state())
    sizes = answer.largest_batch - 1, answer.largest_batch + 2
    under, over = (
        allocator_peak(model.train(), torch.ones(n, 4), torch.optim.AdamW) for n in sizes
    )
    assert answer.fits
    assert under <= 1e6 < over


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_cuda_keeps_no_attention_matrix_even_with_dropout(is_checkpointed):
    def attend(m, x):
        return F.scaled_dot_product_attention(*[F.dropout(m.a(x))] * 3, dropout_p=0.1)

    def forward(m, x):
        return checkpoint(attend, m, x, use_reentrant=False) if is_checkpointed else attend(m, x)

    x, matrix = torch.empty(1, 1, 4096, 4, device="meta"), 4 * 4096**2
    cuda, cpu = (wb.will_fit(Net(forward), x, "1 kB", device=d).peak for d in ("cuda", "cpu"))
    assert 10 * cuda < matrix < cpu


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.tuples(*[st.integers(0, 999)] * 4), st.integers(1, 50), st.integers(0, 10**5))
def test_the_search_finds_what_trying_every_batch_would(terms, start, memory):
    fixed, floor, linear, square = terms

    def peak_of(batch):
        return fixed + max(floor + batch, linear * batch + square // 100 * batch**2)

    expected = max((batch for batch in range(1, 301) if peak_of(batch) <= memory), default=0)
    assert search(peak_of, {0: fixed, start: peak_of(start)}, memory, 300) == expected


def test_a_model_that_takes_one_batch_size_gets_its_answer_for_that():
    answer = wb.will_fit(Net(lambda m, x: m.a(x).view(256, 2, 2)), X, "1 GB")
    assert (answer.fits, answer.largest_batch) == (True, None)
    assert "Other batch sizes could not be tried" in repr(answer)


def written_then_read(m, x):
    total = torch.zeros(())
    total += m.a(x).sum().detach()
    return m.b(x) if total > 0 else x


@pytest.mark.parametrize("forward", [lambda m, x: x[m.a(x) > 0], written_then_read])
def test_a_row_that_depends_on_values_is_named(forward):
    with pytest.raises(wb.TableError, match=r"depends on the values.*test_prediction") as caught:
        wb.profile(on_meta(nn.Sequential(Net(forward))), X)
    assert caught.value.code == "needs_values"


def test_a_size_is_read_as_people_write_it():
    sizes = [parse_bytes(size, "") for size in ("24 GB", " 24gb", "1.5GiB", "80G", 2e9)]
    assert sizes == [24e9, 24e9, 1.5 * 2**30, 80e9, 2e9]
    for wrong in (24, "24", "much", None, float("nan"), -1e9):
        with pytest.raises(wb.TableError, match='memory is a size such as "24 GB"'):
            wb.will_fit(mlp(), X, wrong)
