"""The statistics that captures, diagnoses and runs share, against float64 in plain PyTorch."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.execution.statistics import norm, summarise


@settings(max_examples=30)
@given(
    sizes=st.lists(st.sampled_from([2, 7, 3000, 150_000]), min_size=1, max_size=3),
    scale=st.sampled_from([1e-30, 1.0, 1e25]),
    offset=st.sampled_from([0, 3, 1e4]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    spoiler=st.sampled_from([0.0, math.nan, -math.inf]),
)
def test_a_summary_of_several_tensors_is_exact(sizes, scale, offset, dtype, spoiler):
    torch.manual_seed(0)
    tensors = [(scale * (torch.randn(size) + offset)).to(dtype) for size in sizes]
    if sizes[0] > 2:
        tensors[0][0] = spoiler
    values = torch.cat(tensors).double()
    finite = values[values.isfinite()]

    found = summarise(tensors)

    assert (found.count, found.nonfinite) == (len(values), len(values) - len(finite))
    assert (found.min, found.max) == (finite.min().item(), finite.max().item())
    assert found.mean == pytest.approx(finite.mean().item(), rel=1e-5, abs=1e-6 * scale)
    wanted = [finite.std().item(), finite.norm().item(), (values == 0).double().mean().item()]
    assert [found.std, found.norm, found.zeros] == pytest.approx(wanted, rel=1e-4, abs=0)
    whole = math.inf if found.nonfinite else wanted[1]
    assert norm(torch.cat(tensors)) == pytest.approx(whole, rel=1e-4, abs=0)


def test_a_small_deviation_beside_a_huge_mean_is_kept():
    values = 1e12 + torch.randn(500, dtype=torch.float64)
    assert summarise([values]).std == pytest.approx(values.std().item(), rel=1e-3)
    assert summarise([torch.full((999,), 0.1)]).std == 0
