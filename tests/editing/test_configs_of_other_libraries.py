"""The configs of diffusers, timm, peft, Lightning and others follow an edit too."""

import copy
import warnings

import diffusers
import lightning
import peft
import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import transformers as hf
from huggingface_hub import PyTorchModelHubMixin
from torch import nn

import workbench as wb
from tests.support.pretrained import (
    IDS,
    assert_refuses,
    both,
    llama,
    make,
    output,
    reloaded,
)


def test_a_diffusers_model(tmp_path):
    model = diffusers.UNet2DModel(
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        layers_per_block=1,
        norm_num_groups=4,
    )
    example = torch.randn(1, 3, 8, 8), torch.tensor([3])
    bench = wb.Workbench(model.eval(), example)

    bench.set("conv_out", out_channels=6)
    assert reloaded(model, tmp_path, *example).config.out_channels == 6
    assert type(model).from_config(model.config).conv_out.out_channels == 6
    bench.set("down_blocks.0.resnets.0.conv1", out_channels=12)
    assert_refuses(model, tmp_path, "conv1")


def test_a_segmentation_model(tmp_path):
    model = smp.Unet(
        "timm-tf_efficientnet_lite0", 3, encoder_weights=None, decoder_channels=(16, 12, 8)
    )
    bench = wb.Workbench(model.eval(), x := torch.randn(1, 3, 16, 16))

    bench.set("segmentation_head.0", out_channels=4)
    bench.set("decoder.blocks.2.conv1.0", out_channels=6)
    assert_refuses(model, tmp_path)
    bench.set("decoder.blocks.2.conv2.0", out_channels=6)

    config = reloaded(model, tmp_path, x).config
    assert (config["classes"], list(config["decoder_channels"])) == (4, [16, 12, 6])


class Shared(nn.Module, PyTorchModelHubMixin):
    def __init__(self, width=8):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 2))

    def forward(self, x):
        return self.layers(x)


def test_the_users_own_class_with_the_hubs_mixin(tmp_path):
    bench = wb.Workbench(model := Shared(), x := torch.randn(3, 4))
    bench.set("layers.0", out_features=12)
    reloaded(model, tmp_path, x)
    bench.rename("layers.2", "head")
    assert_refuses(model, tmp_path)


def test_a_timm_model(tmp_path):
    model = timm.create_model("test_vit", img_size=32).eval()
    bench = wb.Workbench(model, x := torch.randn(1, 3, 32, 32))

    bench.replace("head", "linear", "out_features=7")
    bench.remove("blocks.1")

    assert model.num_classes == 7
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True)
    loaded = timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
    torch.testing.assert_close(output(loaded, x), output(model, x))
    bench.set("blocks.0.mlp.fc1", out_features=16)
    with pytest.raises(ValueError, match=r"blocks\.0\.mlp\.fc1.*wb\.save"):
        timm.models.save_for_hf(model, tmp_path, safe_serialization=True)


@pytest.mark.parametrize("layers", [[0], [0, 1]])
def test_the_rank_of_lora_layers_is_saved(layers, tmp_path):
    base = llama()
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(base), config).eval()
    paths = [f"base_model.model.model.layers.{n}.self_attn.q_proj.lora_A.default" for n in layers]
    expected = output(model)

    wb.Workbench(model, IDS).set(paths, out_features=6)

    with warnings.catch_warnings(action="ignore"):
        model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    torch.testing.assert_close([output(model), output(loaded)], [expected] * 2)
    assert loaded.get_submodule(paths[0]).out_features == 6


@pytest.mark.parametrize(
    "edit",
    [
        lambda bench, layers: bench.set(both(layers + ".{}.mlp.up_proj"), out_features=16),
        lambda bench, layers: bench.move(f"{layers}.0", after=f"{layers}.1"),
        lambda bench, layers: bench.init(f"{layers}.0.mlp"),
    ],
)
def test_adapters_alone_are_not_saved_for_an_edited_base(edit, tmp_path):
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=4, init_lora_weights=False)).eval()

    edit(wb.Workbench(model, IDS), "base_model.model.model.layers")

    assert_refuses(model, tmp_path)
    expected = output(model)
    torch.testing.assert_close(output(reloaded(model.merge_and_unload(), tmp_path)), expected)


class Lit(lightning.LightningModule):
    def __init__(self, hidden_size=8, num_classes=3):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, hidden_size), nn.Linear(hidden_size, num_classes))

    def forward(self, x):
        return self.net(x)


def test_lightnings_hyperparameters_follow():
    bench = wb.Workbench(model := Lit(), x := torch.randn(2, 4))
    bench.set("net.0", out_features=12)
    bench.replace("net.1", "linear", "out_features=5")
    (fresh := Lit(**model.hparams)).load_state_dict(model.state_dict())
    torch.testing.assert_close(fresh(x), model(x))


def test_detr_keeps_its_no_object_class_last(tmp_path):
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_indices=[1])
    each = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in each.items()}
    model = make(
        "DetrForObjectDetection", backbone_config=backbone, d_model=16, num_labels=5, **sizes
    )
    expected = output(model, x := torch.randn(1, 3, 16, 16))

    wb.Workbench(model, x).set("class_labels_classifier", out_features=4)

    torch.testing.assert_close(output(model, x), expected[..., [0, 1, 2, 5]])
    assert reloaded(model, tmp_path, x).config.num_labels == 3
