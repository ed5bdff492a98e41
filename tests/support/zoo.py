"""Third-party architectures, small enough to be quick: each a model, its inputs and its package."""

import timm
import torch
import torchvision
import transformers as hf

from workbench.model.nested import tensors_in

TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "vocab_size": 50,
}


def picture(side=64):
    return {"x": torch.randn(1, 3, side, side)}


def tokens():
    return {"input_ids": torch.randint(3, 50, (2, 6))}


def from_torchvision(name, side=64, **options):
    return lambda: (torchvision.models.get_model(name, **options), picture(side), "torchvision")


def from_timm(name, side=64, **options):
    return lambda: (timm.create_model(name, **options), picture(side), "timm")


def from_transformers(name, inputs=tokens, **options):
    def make():
        cls = getattr(hf, name)
        return cls(cls.config_class(**options)), inputs(), "transformers"

    return make


def detector():
    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(
        weights_backbone=None, num_classes=3
    )
    return model, {"images": [torch.rand(3, 64, 64)]}, "torchvision"


def shallow_detector():
    model, inputs, package = detector()
    model.transform.fixed_size = (64, 64)
    for stage in model.backbone.features:
        for at in reversed(range(len(stage))):
            if getattr(stage[at], "use_res_connect", False):
                del stage[at]
    return model, inputs, package


def shallow_efficientnet():
    stages = [(1, 3, 1, 32, 16, 1), (6, 3, 2, 16, 24, 2), (6, 5, 2, 24, 40, 2)]
    settings = [torchvision.models.efficientnet.MBConvConfig(*stage) for stage in stages]
    return torchvision.models.EfficientNet(settings, 0.2, num_classes=16), picture(), "torchvision"


def shallow_mobilevit():
    model = timm.create_model("mobilevit_xxs", num_classes=16)
    for block in model.modules():
        if hasattr(block, "transformer"):
            del block.transformer[1:]
    return model, picture(), "timm"


def constructed(cls, *args, **options):
    return lambda: (cls(*args, **options), picture(), cls.__module__.partition(".")[0])


FULL_SIZE = {
    "resnet18": from_torchvision("resnet18"),
    "mobilenet_v3": from_torchvision("mobilenet_v3_small"),
    "efficientnet": from_torchvision("efficientnet_b0"),
    "densenet": from_torchvision("densenet121"),
    "shufflenet": from_torchvision("shufflenet_v2_x0_5"),
    "googlenet": from_torchvision("googlenet", init_weights=False),
    "ssdlite": detector,
    "convnext": from_timm("convnext_atto", drop_path_rate=0.1),
    "vit": from_timm("vit_tiny_patch16_224", img_size=64, depth=2),
    "swin": from_timm(
        "swin_tiny_patch4_window7_224", img_size=64, embed_dim=24, depths=(2, 2), num_heads=(2, 4)
    ),
    "mixer": from_timm("mixer_s32_224", img_size=64),
    "mobilevit": from_timm("mobilevit_xxs"),
    "levit": from_timm("levit_128s", side=224),
    "gpt2": from_transformers("GPT2LMHeadModel", n_embd=16, n_layer=2, n_head=2, vocab_size=50),
    "bert": from_transformers("BertForMaskedLM", **TINY),
    "llama": from_transformers("LlamaForCausalLM", num_key_value_heads=1, **TINY),
    "t5": from_transformers(
        "T5ForConditionalGeneration",
        lambda: tokens() | {"decoder_input_ids": tokens()["input_ids"]},
        d_model=16,
        d_kv=4,
        d_ff=24,
        num_layers=1,
        num_heads=2,
        vocab_size=50,
    ),
    "wav2vec2": from_transformers(
        "Wav2Vec2Model",
        lambda: {"input_values": torch.randn(1, 1000)},
        conv_dim=(8,) * 7,
        **TINY,
    ),
    "hooked": from_timm("test_efficientnet", features_only=True, feature_location="expansion"),
    "pretrained": from_timm("resnet18.a1_in1k", pretrained=True),
}
# The same classes with every kind of block, but fewer repeats of each. The tests use these.
ZOO = FULL_SIZE | {
    "efficientnet": shallow_efficientnet,
    "densenet": constructed(torchvision.models.DenseNet, 16, (3, 3, 2), 32, num_classes=16),
    "shufflenet": constructed(
        torchvision.models.ShuffleNetV2, [2, 2, 2], [24, 48, 96, 192, 64], num_classes=16
    ),
    "ssdlite": shallow_detector,
    "convnext": from_timm("convnext_atto", drop_path_rate=0.1, depths=(1, 1, 2, 1), num_classes=16),
    "mixer": constructed(timm.models.MlpMixer, 16, 64, num_blocks=2, embed_dim=64),
    "mobilevit": shallow_mobilevit,
    "levit": from_timm("levit_128s", img_size=64, depth=(1, 1, 1), num_classes=16),
}


def outputs(model, inputs):
    with torch.no_grad():
        return tensors_in(model(**inputs))
