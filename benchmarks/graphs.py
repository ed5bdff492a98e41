"""Whether the dataflow graphs of other libraries' architectures are complete.

Run `python -m benchmarks.graphs` from the checkout, with names to check only those.
"""

import sys

import diffusers
import torch

from tests.support.graphs import graph_faults
from tests.support.zoo import (
    FULL_SIZE,
    TINY,
    from_timm,
    from_torchvision,
    from_transformers,
    tokens,
)

SEQUENCES = {"d_model": 16, "vocab_size": 60000} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}
IMAGES = {"image_size": 32, "patch_size": 8, **TINY}
WIDTHS = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}


def pixels():
    return {"pixel_values": torch.randn(1, 3, 32, 32)}


def latents(name="sample", **others):
    return {name: torch.randn(1, 4, 8, 8), "timestep": torch.tensor([3]), **others}


def from_diffusers(name, inputs, **options):
    return lambda: (getattr(diffusers, name)(**options), inputs, "diffusers")


MODELS = {name: make for name, make in FULL_SIZE.items() if name not in ("hooked", "pretrained")}
MODELS |= {
    **{name: from_torchvision(name) for name in ("resnet50", "regnet_y_400mf", "squeezenet1_1")},
    **{name: from_torchvision(name) for name in ("mnasnet0_5", "swin_v2_t")},
    "inception": from_torchvision("inception_v3", side=75, init_weights=False),
    **{name: from_timm(name) for name in ("resnest14d", "ghostnet_050", "poolformer_s12")},
    **{name: from_timm(name) for name in ("hrnet_w18_small", "test_nfnet", "edgenext_xx_small")},
    "xcit": from_timm("xcit_nano_12_p16_224"),
    "eva": from_timm("eva02_tiny_patch14_224", side=56, img_size=56, depth=2),
    "distilbert": from_transformers("DistilBertModel", dim=16, n_layers=2, n_heads=2),
    "deberta": from_transformers("DebertaV2Model", relative_attention=True, **TINY),
    "qwen3": from_transformers("Qwen3ForCausalLM", num_key_value_heads=1, head_dim=8, **TINY),
    "gemma2": from_transformers("Gemma2ForCausalLM", num_key_value_heads=1, head_dim=8, **TINY),
    "mixtral": from_transformers("MixtralForCausalLM", num_key_value_heads=1, **TINY),
    "bloom": from_transformers("BloomForCausalLM", hidden_size=16, n_head=2, vocab_size=50),
    "mamba": from_transformers("MambaForCausalLM", **TINY),
    "bart": from_transformers("BartForConditionalGeneration", **SEQUENCES),
    "whisper": from_transformers(
        "WhisperModel",
        lambda: {
            "input_features": torch.randn(2, 80, 20),
            "decoder_input_ids": tokens()["input_ids"],
        },
        max_source_positions=10,
        **SEQUENCES,
    ),
    "clip": from_transformers(
        "CLIPModel", lambda: tokens() | pixels(), text_config=TINY, vision_config=IMAGES
    ),
    "dinov2": from_transformers("Dinov2Model", pixels, **IMAGES),
    "unet": from_diffusers(
        "UNet2DModel",
        latents(),
        in_channels=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        **WIDTHS,
    ),
    "conditional_unet": from_diffusers(
        "UNet2DConditionModel",
        latents(encoder_hidden_states=torch.randn(1, 3, 8)),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
        **WIDTHS,
    ),
    "vae": from_diffusers(
        "AutoencoderKL",
        {"sample": torch.randn(1, 3, 16, 16)},
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        **WIDTHS,
    ),
    "dit": from_diffusers(
        "DiTTransformer2DModel",
        latents("hidden_states", class_labels=torch.tensor([1])),
        num_attention_heads=2,
        attention_head_dim=8,
        num_layers=2,
        sample_size=8,
    ),
}


def main():
    complete = 0
    for name in (names := sys.argv[1:] or MODELS):
        torch.manual_seed(0)
        model, inputs, package = MODELS[name]()
        count, faults = graph_faults(model.eval(), inputs)
        complete += not faults
        print(f"{package} {name}: {count} operations.", *faults[:3], flush=True)
    print(f"{complete} of {len(names)} graphs are complete.")


if __name__ == "__main__":
    main()
