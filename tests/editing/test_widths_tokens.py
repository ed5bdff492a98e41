"""Layers that mix tokens: their hidden widths, and the number of tokens."""

import copy

import pytest
import torch
from timm.layers import GatedMlp
from timm.models import mlp_mixer
from torch.nn import functional as F
from torch.testing import assert_close

import workbench as wb
from tests.support.models import fingerprint

# Each: the options of timm's class, and a layer that writes tokens.
MIXERS = {
    "mixer": ({}, "mlp_tokens.fc2"),
    "gmlp": (
        {"block_layer": mlp_mixer.SpatialGatingBlock, "mlp_layer": GatedMlp, "mlp_ratio": 3},
        "mlp_channels.gate.proj",
    ),
    "resmlp": ({"block_layer": mlp_mixer.ResBlock, "mlp_ratio": 3}, "linear_tokens"),
}


def mixer(name):
    torch.manual_seed(0)
    model = mlp_mixer.MlpMixer(3, 16, patch_size=4, num_blocks=2, embed_dim=8, **MIXERS[name][0])
    return model.eval(), torch.randn(2, 3, 16, 16)


def test_the_hidden_width_of_a_token_mixing_layer_changes_alone():
    model, x = mixer("mixer")
    model.blocks[0].mlp_tokens.fc2.weight.detach()[:, 1] = 0
    bench, expected = wb.Workbench(model, x), model(x)
    bench.set("blocks.0.mlp_tokens.fc1", out_features=3)
    bench.set("blocks.1.mlp_tokens.fc2", in_features=7)
    assert_close(model(x), expected)


@pytest.mark.parametrize("name", MIXERS)
@pytest.mark.parametrize("side", [3, 5])
def test_all_token_mixing_layers_follow_a_new_image_size_in_one_edit(name, side):
    model, x = mixer(name)
    bench, path = wb.Workbench(model, x), f"blocks.1.{MIXERS[name][1]}"
    with pytest.raises(wb.TableError, match="example of another size"):
        bench.set(path, out_features=side**2)
    bench.set("stem", img_size=(4 * side, 4 * side))
    bench.example = x = torch.randn(2, 3, 4 * side, 4 * side)
    original, before = copy.deepcopy(model.get_submodule(path)), fingerprint(model)

    bench.set(path, out_features=side**2)

    def resized(tokens, size):
        image = tokens.unflatten(-1, (int(tokens.shape[-1] ** 0.5), -1))
        return F.interpolate(image, size, mode="bilinear", antialias=True).flatten(-2)

    layer = model.get_submodule(path)
    given = torch.randn(2, 3, layer.in_features)
    as_before = given if name == "mixer" else resized(given, 4)
    assert_close(layer(given), resized(original(as_before), side))
    assert model(x).shape == (2, 3)
    bench.undo()
    assert fingerprint(model) == before
