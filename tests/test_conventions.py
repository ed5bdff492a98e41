"""Each guess in `conventions` holds for the installed libraries. A failure names the guess."""

import inspect
import pkgutil
import re
from functools import cache

import diffusers
import lightning
import onnx
import peft
import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import torchvision
import transformers as hf
from accelerate.optimizer import AcceleratedOptimizer
from huggingface_hub import PyTorchModelHubMixin
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE
from torch.nn.utils.parametrizations import weight_norm
from torch.optim.swa_utils import AveragedModel
from torch_geometric.data import Data
from torch_geometric.datasets import KarateClub
from torch_geometric.loader import NodeLoader
from torch_geometric.nn import GCNConv
from torch_geometric.transforms import RandomNodeSplit
from torchvision.models import ResNet18_Weights, VisionTransformer
from torchvision.models.detection import faster_rcnn, mask_rcnn, ssd
from transformers import activations, modeling_utils
from transformers.models.wavlm.modeling_wavlm import WavLMEncoderLayer

from tests.support.paths import ROOT
from tests.support.text import tokenizer, words
from workbench import conventions
from workbench.catalog.restoring import register_outputs

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
SIZES |= {"intermediate_size": 8}
IDS = torch.tensor([[1, 2]])


def image_settings():
    return hf.ConvNextImageProcessor().to_dict().keys()


def switch():
    sizes = {"d_model": 4, "d_ff": 4, "num_experts": 2}
    return hf.SwitchTransformersSparseMLP(hf.SwitchTransformersConfig(**sizes))


@cache
def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES))


@cache
def bert():
    return hf.BertForSequenceClassification(hf.BertConfig(**SIZES))


@cache
def t5():
    config = hf.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    return hf.T5ForConditionalGeneration(config)


def onnx_conv_options():
    return onnx.defs.get_schema("Conv").attributes


@cache
def vit():
    return timm.create_model("test_vit", img_size=32)


@cache
def lora():
    base = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    return peft.get_peft_model(base, peft.LoraConfig(target_modules=["0"], modules_to_save=["1"]))


@cache
def prior():
    return diffusers.PriorTransformer(1, 4, 1, 4)


class Hub(nn.Module, PyTorchModelHubMixin):
    def __init__(self, width=2):
        super().__init__()


class Lit(lightning.LightningModule):
    def __init__(self, width=2):
        super().__init__()
        self.save_hyperparameters()


@cache
def lightning_checkpoint():
    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    trainer.strategy.connect(Lit())
    return trainer._checkpoint_connector.dump_checkpoint()


def attentions():
    first = bert().bert.encoder.layer[0].attention.self
    return first, llama().model.layers[0].self_attn, t5().encoder.block[0].layer[0].SelfAttention


def first_layers():
    wavlm = WavLMEncoderLayer(hf.WavLMConfig(**SIZES))
    return (t5().encoder.block[0], attentions()[2]), (wavlm, wavlm.attention)


def lora_layer():
    return lora().base_model.model[0]


def lora_config():
    return lora().peft_config["default"]


def hooked():
    model = hf.LlamaModel(hf.LlamaConfig(**SIZES))
    model(IDS, output_hidden_states=True)
    return model


def checkpointing():
    model = hf.LlamaModel(hf.LlamaConfig(**SIZES))
    before = set(vars(model))
    model.gradient_checkpointing_enable()
    return model, set(vars(model)) - before


def names(*values):
    return {name for value in values for name in (*vars(value), *getattr(value, "_modules", ()))}


def arguments(function):
    return inspect.signature(function).parameters


def has(value, *attributes):
    return all(hasattr(value, attribute) for attribute in attributes)


def in_each(guesses, values):
    return all(names(value) & set(guesses) for value in values)


def finds(pattern, *values):
    """Whether each of the objects has an attribute that matches."""
    return all(any(map(pattern.fullmatch, names(value))) for value in values)


def matches(pattern, *classes):
    return all(pattern.fullmatch(cls.__name__) for cls in classes)


def quotes(code, *texts):
    return all(f'"{text}"' in inspect.getsource(code) for text in texts)


def is_base(guess, cls):
    return guess in conventions.base_classes(cls)


# By name: a function of the guess that says whether it holds.
CHECKS = {
    "TRANSFORMERS_MODEL": lambda g: is_base(g, hf.LlamaModel),
    "TRANSFORMERS_CONFIGS": lambda g: conventions.is_instance(llama().config, *g),
    "DIFFUSERS_MODEL": lambda g: is_base(g, diffusers.UNet2DModel),
    "SMP_MODEL": lambda g: is_base(g, smp.Unet),
    "HUB_MODEL": lambda g: is_base(g, Hub),
    "SCHEDULE_LENGTHS": lambda g: (
        g[0] in inspect.signature(torch.optim.lr_scheduler.OneCycleLR).parameters
        and g[1]
        in hf.get_linear_schedule_with_warmup(torch.optim.SGD(llama().parameters()), 1, 9)
        .lr_lambdas[0]
        .keywords
    ),
    "COUNTER_KEYS": lambda g: (
        set(g) <= {key.split(".")[-1] for key in AveragedModel(nn.BatchNorm1d(1)).state_dict()}
    ),
    "EXPERT_PATH": lambda g: any(g.fullmatch(path) for path, _ in switch().named_parameters()),
    "ADAPTER_PARAMETER": lambda g: all(
        bool(g.fullmatch(path)) == p.requires_grad for path, p in lora_layer().named_parameters()
    ),
    "WARM_UP_LENGTHS": lambda g: g[0] in inspect.signature(hf.get_scheduler).parameters,
    "VALIDATION_NAME": lambda g: (
        g.search(Lit.validation_step.__name__) and not g.search(Lit.training_step.__name__)
    ),
    "STOCHASTIC_DEPTH_CLASS": lambda g: matches(g, timm.layers.DropPath),
    "STOCHASTIC_DEPTH_RATES": lambda g: vars(timm.layers.DropPath(0.2))[g[0]] == 0.2,
    "PEFT": lambda g: conventions.is_from(type(lora_layer()), g),
    "PEFT_MODEL": lambda g: conventions.is_instance(lora(), g),
    "MODEL_LIBRARIES": lambda g: g == {m.__name__ for m in (hf, diffusers, smp, timm, peft)},
    "CONFIG_CLASS": lambda g: matches(g, hf.LlamaConfig, peft.LoraConfig),
    # Sizes
    "CLASS_COUNT": lambda g: finds(g, bert(), vit()),
    "VOCABULARY": lambda g: finds(g, llama(), bert().config),
    "COUNT": lambda g: finds(g, llama(), vit()),
    "INPUT_WIDTH": lambda g: finds(g, GCNConv(2, 2), vit()),
    "OUTPUT_WIDTH": lambda g: finds(g, GCNConv(2, 2), lora_layer()),
    "INNER_WIDTH": lambda g: finds(g, llama().model.layers[0].mlp, vit(), t5().config),
    "POSSIBLE_WIDTH": lambda g: finds(g, vit()) and not g.fullmatch("patch_size"),
    "LAYER_SIZES": lambda g: all(
        any(has(layer, *pair) for pair in g) for layer in (hf.Conv1D(2, 2), GCNConv(2, 2).lin)
    ),
    "POSITION_EMBEDDING": lambda g: (
        set(filter(g.fullmatch, bert().bert.embeddings._modules))
        == {"position_embeddings", "token_type_embeddings"}
    ),
    "CLASS_HEADS": lambda g: (
        set(g) <= names(faster_rcnn.FastRCNNPredictor(1, 1), mask_rcnn.MaskRCNNPredictor(1, 1, 1))
    ),
    "DETECTOR_CLASSES": lambda g: in_each(g, [vit(), ssd.SSDClassificationHead([1], [1], 1)]),
    "BOX_HEAD": lambda g: matches(g, ssd.SSDRegressionHead) and not matches(g, ssd.SSDScoringHead),
    "NO_OBJECT_HEADS": lambda g: all(
        any(f"self.{name} =" in inspect.getsource(cls.__init__) for name in g)
        for cls in (hf.DetrForObjectDetection, hf.MaskFormerForInstanceSegmentation)
    ),
    # Attention
    "QUERY_LAYERS": lambda g: in_each(g, [*attentions(), prior().transformer_blocks[0].attn1]),
    "KEY_LAYERS": lambda g: in_each(g, [*attentions(), prior().transformer_blocks[0].attn1]),
    "HEAD_SIZES": lambda g: in_each(g, [*attentions(), vit().blocks[0].attn]),
    "HEAD_COUNTS": lambda g: in_each(g, [*attentions()[::2], vit().blocks[0].attn]),
    "KEY_HEAD_COUNTS": lambda g: in_each(g, [llama().config]),
    "QUERIES_PER_KEY": lambda g: in_each(g, [attentions()[1]]),
    "ALL_HEADS_SIZES": lambda g: in_each(g, attentions()[::2]),
    "KEY_HEADS_SIZES": lambda g: in_each(g, [prior().transformer_blocks[0].attn1]),
    "TENSOR_CACHE": lambda g: finds(g, timm.models.levit.Attention(8, 2, resolution=2)),
    # Lists of layers
    "LAYER_NUMBERS": lambda g: in_each(g, attentions()),
    "LAYER_COUNT": lambda g: finds(g, llama().config, t5().config, hf.BartConfig()),
    "PER_LAYER_LIST": lambda g: g.fullmatch("layer_types") and hf.Qwen2Config().layer_types,
    "STACK_SIDE": lambda g: len(list(filter(g.fullmatch, t5()._modules))) == 2,
    "FIRST_LAYER_PARTS": lambda g: all(
        any(
            flag in arguments(type(layer).__init__) and has(owner, part) for part, flag in g.items()
        )
        for layer, owner in first_layers()
    ),
    # Classes of layers and activations
    "SELF_GATED_CLASS": lambda g: matches(g, activations.NewGELUActivation, timm.layers.Swish),
    "SMOOTH_RELU_CLASS": lambda g: matches(g, activations.GELUActivation, nn.Softplus),
    "LEAKY_CLASS": lambda g: matches(g, timm.layers.PReLU, nn.ELU) and not matches(g, nn.ReLU),
    "ACTIVE_RANGES": lambda g: all(
        any(matches(pattern, cls) for pattern in g)
        for cls in (activations.GELUActivation, timm.layers.HardSigmoid, timm.layers.Tanh)
    ),
    "CHANNELS_FIRST_CLASS": lambda g: matches(g, timm.layers.LayerNorm2d, timm.layers.StdConv2d),
    "CHANNELS_LAST_CLASS": lambda g: matches(g, hf.Conv1D, type(llama().model.norm)),
    "MATRIX_LAYER_CLASS": lambda g: matches(g, hf.Conv1D, type(GCNConv(2, 2).lin)),
    "RECURRENT_CLASS": lambda g: matches(g, nn.LSTM, nn.GRUCell),
    "QUANTIZER_CLASS": lambda g: matches(g, torch.ao.quantization.FakeQuantize),
    # Inputs and outputs
    "TARGET_INPUTS": lambda g: all(
        arguments(cls.forward).keys() & g for cls in (hf.LlamaForCausalLM, faster_rcnn.FasterRCNN)
    ),
    "MASK_INPUT": lambda g: any(map(g.fullmatch, arguments(bert().forward))),
    "TOKEN_INPUT": lambda g: g in arguments(llama().forward),
    "LABELS_INPUT": lambda g: llama()(IDS, **{g: IDS}).loss is not None,
    "PADDING_INPUT": lambda g: g in arguments(llama().forward),
    "DECODER_INPUTS": lambda g: set(g) <= arguments(t5().forward).keys(),
    "DECODER_TOKENS": lambda g: g in arguments(t5().forward),
    "DECODER_MASK": lambda g: g in arguments(t5().forward),
    "DECODER_START": lambda g: hasattr(hf.BartConfig(), g),
    "ENCODER": lambda g: g in t5()._modules,
    "CROSS_ATTENTION": lambda g: any(map(g.fullmatch, t5().decoder.block[0].layer[1]._modules)),
    "PADDING_TOKENS": lambda g: [getattr(tokenizer(), name) for name in g] == [None, 0],
    "PADDING_SIDE": lambda g: getattr(tokenizer(), g) == "right",
    "ENCODED_IDS": lambda g: getattr(words().encode("the"), g) == [1],
    "PREDICTION_OUTPUTS": lambda g: llama()(IDS).keys() & g,
    "TOTAL_LOSS_OUTPUTS": lambda g: llama()(IDS, labels=IDS).keys() & g,
    "CAN_GENERATE": lambda g: getattr(llama(), g)() and not getattr(bert(), g)(),
    "IS_ENCODER_DECODER": lambda g: vars(t5().config)[g],
    "TRAINING_STEP": lambda g: callable(getattr(lightning.LightningModule, g)),
    "CONFIGURE_OPTIMIZERS": lambda g: callable(getattr(lightning.LightningModule, g)),
    "AUTOMATIC_OPTIMIZATION": lambda g: getattr(lightning.LightningModule(), g) is True,
    "WRAPPED_OPTIMIZER": lambda g: (
        has(LightningOptimizer(torch.optim.SGD(lora().parameters())), g)
        and f"self.{g} =" in inspect.getsource(AcceleratedOptimizer.__init__)
    ),
    # Configs
    "CONFIG": lambda g: has(llama(), g) and g in arguments(hf.LlamaModel),
    "ALWAYS_FOLLOWS": lambda g: finds(g, bert(), llama()),
    "LIGHTNING_MODULES": lambda g: conventions.is_instance(Lit(), *g),
    "HYPERPARAMETERS_NAME": lambda g: vars(Lit())[g] == "kwargs",
    "INSTANTIATOR": lambda g: quotes(lightning.pytorch.core.saving, g),
    "TRAINING_METHOD": lambda g: any(map(g.fullmatch, dir(Lit))) and not g.fullmatch("forward"),
    "HYPERPARAMETERS": lambda g: vars(Lit())[g] == {"width": 2},
    "TRAINER_FOLDER": lambda g: g.fullmatch(f"{hf.trainer_utils.PREFIX_CHECKPOINT_DIR}-10"),
    "ADAPTED_LAYERS": lambda g: in_each(g, lora().base_model.model),
    "TRAINING_OPTION": lambda g: finds(g, llama().model, attentions()[1]),
    "TRAINING_LAYER": lambda g: matches(g, timm.layers.DropPath, timm.layers.DropBlock2d),
    "HEADS_KEY": lambda g: finds(g, llama().config, t5().config),
    "RATIO_KEY": lambda g: any(map(g.fullmatch, arguments(type(vit())))),
    "OFFSET_KEY": lambda g: finds(g, bert().config),
    "OPTIONAL_SIZE_KEY": lambda g: g.fullmatch("n_inner") and hf.GPT2Config().n_inner is None,
    "DEPTH_KEY": lambda g: any(map(g.fullmatch, arguments(type(vit())))),
    "TENSOR_SWITCH_KEY": lambda g: finds(g, llama().config),
    "ACTIVATION_KEY": lambda g: finds(g, llama().config, hf.GPT2Config()),
    "TOKEN_KEY": lambda g: finds(g, llama().config),
    "ACTIVATION_NAMES": lambda g: all(
        torch.allclose(getattr(nn, cls)()(x := torch.randn(9)), activations.ACT2FN[n](x), atol=1e-3)
        for cls, spellings in g.items()
        for n in spellings
    ),
    # How transformers stores a config
    "SAVE_METHOD": lambda g: all(has(model, g) for model in (llama(), prior(), lora(), Hub())),
    "IS_MAIN_PROCESS": lambda g: g in arguments(llama().save_pretrained),
    "CONFIG_FILE": lambda g: g == hf.CONFIG_NAME,
    "WEIGHTS_FILE_KEY": lambda g: quotes(modeling_utils, g),
    "LABEL_COUNT": lambda g: getattr(bert().config, g) == 2,
    "LABEL_NAMES": lambda g: vars(bert().config)[g][0] == "LABEL_0",
    "LABEL_NUMBERS": lambda g: vars(bert().config)[g]["LABEL_0"] == 0,
    "PROBLEM_TYPE": lambda g: has(bert().config, g),
    "ATTENTION_IMPLEMENTATION": lambda g: getattr(llama().config, g) == "sdpa",
    "HEAD_DIM_KEY": lambda g: vars(llama().config)[g] == 4,
    "HEAD_DIM_SOURCES": lambda g: has(hf.Qwen2Config(), *g),
    "T5_LAYER_COUNTS": lambda g: has(t5().config, *g[:2]) and has(hf.BartConfig(), g[2]),
    "TRANSFORMERS_INITIALISED": lambda g: g in vars(bert().classifier),
    "REMOTE_CODE_PACKAGE": lambda g: g == f"{hf.utils.TRANSFORMERS_DYNAMIC_MODULE_NAME}.",
    "KEPT_IN_FLOAT32": lambda g: has(llama(), *g),
    "LOADING_ATTRIBUTE": lambda g: finds(g, llama(), llama().model.layers[0].self_attn),
    "CALL_OPTION_KEY": lambda g: finds(g, llama().config),
    "QUANTIZER": lambda g: quotes(modeling_utils, g),
    "TRANSFORMERS_HAS_ADAPTERS": lambda g: has(hf.PreTrainedModel, g),
    # How other libraries store a config
    "DIFFUSERS_CONFIG": lambda g: vars(prior())[g] is prior().config,
    "DIFFUSERS_DEFAULTS": lambda g: "dropout" in prior().config[g],
    "HUB_CONFIG": lambda g: getattr(Hub(), g) == {"width": 2},
    "SMP_WEIGHTS": lambda g: g in arguments(smp.Unet.__init__),
    "TIMM_ARGUMENTS": lambda g: vars(vit())[g]["img_size"] == 32,
    "TIMM_SOURCE": lambda g: has(vit(), g),
    "TIMM_ARCHITECTURE": lambda g: vit().pretrained_cfg[g] == "test_vit",
    "TIMM_IMAGES": lambda g: set(g) <= vit().pretrained_cfg.keys(),
    "TRANSFORMERS_IMAGES": lambda g: (
        g[0] == hf.utils.IMAGE_PROCESSOR_NAME and set(g[1:]) <= image_settings()
    ),
    "TRANSFORMERS_RESAMPLING": lambda g: set(g) <= image_settings(),
    "IMAGE_SIZE": lambda g: getattr(hf.ViTConfig(), g) == 224 and g in arguments(VisionTransformer),
    "TORCHVISION_IMAGES": lambda g: (
        (tuple((own := ResNet18_Weights.DEFAULT.transforms()).mean), tuple(own.std)) == g
    ),
    "TIMM_CLASSES": lambda g: vars(vit())[g] == vit().head.out_features,
    "TIMM_ATTRIBUTES": lambda g: set(g) <= vars(vit()).keys() & arguments(type(vit())),
    "PEFT_CONFIGS": lambda g: vars(lora().base_model)[g] is getattr(lora(), g),
    "PEFT_TYPE": lambda g: has(lora_config(), g),
    "LORA": lambda g: lora_config().peft_type == g,
    "RANK_STABILISED": lambda g: has(lora_config(), g),
    "PEFT_BASE_MODEL": lambda g: type(getattr(lora(), g)()) is nn.Sequential,
    "LORA_DOWN": lambda g: getattr(lora_layer(), g)["default"].out_features == 8,
    "LORA_RANK": lambda g: vars(lora_layer())[g] == {"default": getattr(lora_config(), g)},
    "LORA_ALPHA": lambda g: vars(lora_layer())[g] == {"default": getattr(lora_config(), g)},
    "LORA_SCALE": lambda g: vars(lora_layer())[g] == {"default": 1},
    "LORA_PARTS": lambda g: all("default" in getattr(lora_layer(), name) for name in g),
    "LORA_BIAS": lambda g: vars(lora_layer())[g] == {"default": False},
    "MERGE_METHODS": lambda g: has(peft.LoraModel, *g),
    "LORA_PATTERNS": lambda g: has(lora_config(), *g, *g.values()),
    "LORA_RANK_OR_SCALE": lambda g: (
        sum(bool(g.fullmatch(f"{n}.shape[{d}]")) for n in lora().state_dict() for d in (0, 1)) == 2
    ),
    "INVERTED_PADDING_INPUT": lambda g: any(
        map(g.fullmatch, inspect.signature(nn.TransformerEncoder.forward).parameters)
    ),
    "LOGITS_OUTPUT": lambda g: bert()(IDS)[g].shape == (1, 2),
    # The labels of a graph
    "KERNEL_OPTIONS": lambda g: has(nn.Conv2d(1, 1, 1), g[0]) and g[1] in onnx_conv_options(),
    "STRIDE_OPTIONS": lambda g: has(nn.Conv2d(1, 1, 1), g[0]) and g[1] in onnx_conv_options(),
    "WIDTH_OPTIONS": lambda g: (
        list(
            map(
                getattr,
                (nn.Conv1d(1, 3, 1), nn.Linear(1, 3), nn.Embedding(1, 3), hf.Conv1D(3, 1)),
                g,
            )
        )
        == [3] * 4
    ),
    # Checkpoints
    "MODEL_KEYS": lambda g: set(g) & lightning_checkpoint().keys() == {"state_dict"},
    "BOOKKEEPING_KEY": lambda g: sum(bool(g.fullmatch(k)) for k in lightning_checkpoint()) == 4,
    "WRAPPER_KEYS": lambda g: (
        g
        == (
            *nn.DataParallel(nn.ReLU())._modules,
            *torch.compile(nn.Sequential())._modules,
            *checkpoint_wrapper(nn.ReLU())._modules,
            FSDP_WRAPPED_MODULE,
        )
    ),
    "RENAMED_KEYS": lambda g: (
        list(g.values()) == list(weight_norm(nn.Linear(1, 1, bias=False)).state_dict())
    ),
    "BUFFER_NAME": lambda g: (
        all(map(g.fullmatch, list(nn.BatchNorm1d(1)._buffers)[:2]))
        and any(map(g.fullmatch, llama().model.rotary_emb._buffers))
    ),
    "ONNX_BUFFER_NAME": lambda g: (
        any(g.fullmatch(name) for name, _ in llama().named_buffers())
        and not any(g.fullmatch(name) for name, _ in bert().named_parameters())
    ),
    "ACCURACY_TERM": lambda g: g.fullmatch("top1_acc") and not g.fullmatch("acceleration"),
    "BATCH_ARGUMENTS": lambda g: next(iter(inspect.signature(Data.update).parameters.keys() & g)),
    "TRUTH_ARGUMENT": lambda g: (
        [*filter(g.fullmatch, inspect.signature(smp.losses.DiceLoss.forward).parameters)]
        == ["y_true"]
    ),
    "TRAINING_MASK": lambda g: g in KarateClub()[0],
    "VALIDATION_MASKS": lambda g: g[0] in RandomNodeSplit(num_val=2, num_test=2)(KarateClub()[0]),
    "GRAPH_SPLIT": lambda g: [*filter(g.fullmatch, KarateClub()[0].keys())] == ["train_mask"],
    "SAMPLED_IDS": lambda g: f"data.{g} = " in inspect.getsource(NodeLoader.filter_fn),
    "SEED_COUNT": lambda g: f"data.{g} = " in inspect.getsource(NodeLoader.filter_fn),
    # State that belongs to one process
    "TRAINERS": lambda g: all(vars(Lit())[name] == empty() for name, empty in g.items()),
    "TRAINING_SERVICES": lambda g: all(
        f"{cls.__module__}.".startswith(g)
        for cls in (lightning.Fabric, lightning.Trainer, hf.Trainer, hf.PreTrainedTokenizerBase)
    ),
    "GENERATED_MODULE": lambda g: GCNConv(2, 2).propagate.__module__.startswith(
        g.format(module=GCNConv.__module__, cls="GCNConv")
    ),
    "OUTPUT_HOOK_MODULES": lambda g: (
        {hook.__module__ for hook in hooked().layers[0]._forward_hooks.values()} == set(g)
    ),
    "OUTPUT_HOOKS_INSTALLED": lambda g: vars(hooked())[g],
    "RECORDABLE_OUTPUTS": lambda g: getattr(hf.LlamaModel, g),
    "CHECKPOINTING_ATTRIBUTE": lambda g: (a := checkpointing()[1]) and all(map(g.fullmatch, a)),
    "CHECKPOINTING_HOOK": lambda g: (
        [hook.__name__ for hook in checkpointing()[0].embed_tokens._forward_hooks.values()] == [g]
    ),
    "IMPORTING_HELPERS": lambda g: all(map(pkgutil.resolve_name, g)),
    "HELPER_NAMES": lambda g: all(map(pkgutil.resolve_name, g)),
}


@pytest.mark.parametrize("name", CHECKS)
def test_the_guess_holds(name):
    assert CHECKS[name](getattr(conventions, name))


def test_every_guess_has_a_check():
    assert {name for name in vars(conventions) if name.isupper() and name[0] != "_"} == set(CHECKS)


def test_transformers_keeps_its_registry_of_outputs_where_exported_source_looks():
    model = llama().model
    dict.pop(modeling_utils._CAN_RECORD_REGISTRY, str(type(model)))
    register_outputs(model)
    assert len(model(IDS, output_hidden_states=True).hidden_states) == 2


def test_no_other_file_spells_out_a_librarys_private_or_specific_name():
    quoted = re.compile(
        r"""["'](input_ids|logits|id2label|lora_\w+|peft_\w+|_hf_\w+|_hparams|base_layer"""
        r"""|vocab_size|layer_idx|num_hidden_layers|is_encoder_decoder|save_pretrained)["']"""
    )
    files = (file for file in (ROOT / "workbench").rglob("*.py") if file.name != "conventions.py")
    lines = (line for file in files for line in file.read_text(encoding="utf-8").splitlines())
    assert [line for line in lines if quoted.search(line) and ">>>" not in line] == []


def test_a_data_set_tells_its_classes(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.png").touch()
    folder, tensors = torchvision.datasets.ImageFolder(tmp_path), torch.utils.data.TensorDataset
    assert conventions.dataset_classes(torch.utils.data.Subset(folder, [0])) == (0, 1)
    assert conventions.dataset_classes(tensors(torch.ones(2), torch.tensor([5, 3]))) == (3, 5)
    assert conventions.dataset_classes(tensors(torch.ones(2), torch.ones(2))) == ()
    assert conventions.dataset_classes([(0, 1)]) == ()
