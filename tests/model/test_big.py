"""What keeps large models cheap: nothing is copied or allocated without need."""

import pandas as pd
import pytest
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import workbench as wb
from tests.support.models import cnn, images

IDS = torch.zeros(1, 8, dtype=torch.long)


def addresses(model):
    return {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}


def test_a_llama_of_seven_billion_takes_width_edits_on_meta():
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig())
        wanted = LlamaForCausalLM(LlamaConfig(hidden_size=5120, head_dim=128))
    bench = wb.Workbench(model, IDS)
    bench.set("model.embed_tokens", embedding_dim=5120)
    assert bench.shapes.at["lm_head", "output"] == (1, 8, 32000)
    assert [(p.shape, p.device) for p in model.parameters()] == [
        (p.shape, p.device) for p in wanted.parameters()
    ]
    assert {layer.mlp.hidden_size for layer in model.model.layers} == {5120}


def test_a_table_shares_all_tensors_and_an_edit_all_that_it_does_not_change():
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 6), nn.Linear(6, 2))
    before = addresses(model)
    assert wb.table(model).at["2", "parms"]["weight"].data_ptr() == before["2.weight"]
    wb.Workbench(model, torch.ones(1, 4)).set("0", out_features=7)
    copied = {name for name, _ in addresses(model).items() - before.items()}
    assert copied == {"0.weight", "0.bias", "2.weight"}


@pytest.mark.parametrize("share", [0, 0.05, 0.5])
def test_a_capture_keeps_to_its_budget_and_has_every_rows_figures(share):
    model, x = cnn().eval(), images()
    whole = wb.capture(model, x)
    sizes = {path: 2 * output.nbytes for path, output in whole.activations.items()}
    part = wb.capture(model, x, budget=(budget := share * sum(sizes.values())))

    assert sum(sizes[path] for path in part.activations) <= budget
    assert (whole.left_out, {*part.left_out}) == ([], sizes.keys() - part.activations.keys())
    assert bool(part.activations) == bool(share)
    for path, gradient in part.gradients.items():
        assert torch.equal(gradient, whole.gradients[path])
    figures = ["mean", "std", "min", "max", "norm", "zeros"]
    pd.testing.assert_frame_equal(part.frame()[figures], whole.frame()[figures])

    path = part.left_out[0]
    assert "Left out" in repr(part)
    with pytest.raises(KeyError, match="keep="):
        part.activations[path]
    kept = wb.capture(model, x, budget=budget, keep=path)
    assert torch.equal(kept.activations[path], whole.activations[path])


def test_many_rows_at_several_depths_go_in_one_edit():
    def block(*more):
        return nn.Sequential(nn.Linear(4, 4), *more, nn.Sequential(*more, nn.Tanh()))

    model = nn.Sequential(*(m for _ in range(3) for m in (nn.Dropout(), block(nn.Dropout()))))
    bench = wb.Workbench(model, torch.ones(1, 4))
    before = repr(model)
    bench.remove(
        [path for path, m in model.named_modules(remove_duplicate=False) if type(m) is nn.Dropout]
    )
    assert repr(model) == repr(nn.Sequential(block(), block(), block()))
    bench.undo()
    assert repr(model) == before
