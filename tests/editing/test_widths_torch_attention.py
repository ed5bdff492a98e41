"""The heads of torch's own attention are dropped and added by giving it another class."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import workbench as wb
from tests.support.attentions import masked
from tests.support.handwritten import Net
from tests.support.models import fingerprint


@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True, "bias": False}, {"kdim": 6, "vdim": 6}], ids=str
)
def test_every_way_of_calling_it_gives_what_the_masked_original_gives(options):
    torch.manual_seed(0)
    attention = nn.MultiheadAttention(16, 4, **options)
    model = Net(lambda m, q, k: m.inner.a(q, k, k)[0], inner=nn.ModuleDict({"a": attention}))
    query, key = torch.randn(3, 3, 16), torch.randn(3, 3, attention.kdim)
    original = copy.deepcopy(model)

    wb.Workbench(model, (query, key)).set("inner.a", num_heads=3, head_dim=4)

    reference = masked(original, model, "out_proj").inner.a
    assert attention.out_proj.in_features == 12
    future, padding = torch.ones(3, 3).triu(1), torch.tensor([[0, 0, 1], [0, 1, 1], [0, 0, 0]])
    masks = [(None, None), (future.bool(), padding.bool()), (future * -2, None)]
    for (pairs, keys), at, weights in itertools.product(masks, (slice(None), 0), (True, False)):
        given = query[at], key[at], key[at], None if keys is None else keys[at], weights, pairs
        assert_close(attention(*given)[0], reference(*given)[0])
    maps = [each(query, key, key, average_attn_weights=False)[1] for each in (attention, reference)]
    assert torch.isclose(maps[0][:, :, None], maps[1][:, None]).all((0, 3, 4)).any(1).all()


def test_an_encoder_with_unequal_layers_runs_without_padding_and_is_saved(tmp_path):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 4, 8, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 3, 16)
    bench, original, before = wb.Workbench(model, x), copy.deepcopy(model), fingerprint(model)

    bench.set("layers.0.self_attn.out_proj", in_features=12)
    reference = masked(original, model, "out_proj")
    bench.set("layers.1.self_attn", num_heads=6, head_dim=4)

    wb.save(model, tmp_path / "model.safetensors")
    exec(wb.to_python(model), names := {})
    exported = names["build"]().eval()
    exported.load_state_dict(model.state_dict())
    padding = torch.tensor([[False, False, True], [False] * 3])
    for other in (model, wb.build(wb.load(tmp_path / "model.safetensors")), exported):
        assert_close(other(x), reference(x))
        with torch.no_grad():  # torch then makes nested tensors.
            assert_close(*(each(x, None, padding)[~padding] for each in (other, reference)))
    bench.undo()
    bench.undo()
    assert fingerprint(model) == before


def test_a_number_of_heads_alone_regroups_the_weights_and_says_how_to_drop_some():
    layer = nn.TransformerEncoderLayer(16, 4, 8)
    bench = wb.Workbench(layer, torch.randn(3, 2, 16))
    with pytest.raises(wb.TableError, match="set head_dim=4 in the same call"):
        bench.set("self_attn", num_heads=3)
    assert "set head_dim=4 in the same call" in repr(bench.set("self_attn", num_heads=2))
    assert (type(layer.self_attn), layer.self_attn.head_dim) == (nn.MultiheadAttention, 8)
