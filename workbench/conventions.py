"""The names that other libraries, and users' own models, customarily give to things.

Everything here is a guess from a name. It is used only where a forward pass cannot tell, and the
code that uses it checks the value as well. Patterns are matched against a whole name.
`tests/test_conventions.py` checks the guesses against the installed libraries.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import is_dataclass
from functools import lru_cache
from typing import Any

# Classes

# A class as its top-level package and its name, so that the library need not be imported.
ClassName = tuple[str, str]

TRANSFORMERS_MODEL = ("transformers", "PreTrainedModel")
# The spelling changed in transformers 5.
TRANSFORMERS_CONFIGS = (("transformers", "PreTrainedConfig"), ("transformers", "PretrainedConfig"))
DIFFUSERS_MODEL = ("diffusers", "ModelMixin")
SMP_MODEL = ("segmentation_models_pytorch", "SMPHubMixin")
LIGHTNING_MODULES = (("lightning", "LightningModule"), ("pytorch_lightning", "LightningModule"))
HUB_MODEL = ("huggingface_hub", "ModelHubMixin")
PEFT = "peft"
PEFT_MODEL = (PEFT, "PeftModel")
# The packages whose models save a config beside their weights.
MODEL_LIBRARIES = {"transformers", "diffusers", "segmentation_models_pytorch", "timm", PEFT}
# The names of classes that hold a model's options.
CONFIG_CLASS = re.compile(r"\w*(Config|Configuration|Cfg|Args|Arguments|Options|Params|Namespace)")

# Sizes

_SIZE = "size|dim|dims|channels|chans|chs|ch|features|feats|units|width|planes"
_ROLE = (
    "hidden|hid|embed|emb|embd|embedding|latent|intermediate|inner|model|ff|ffn|mlp|mid|head_hidden"
)

CLASS_COUNT = re.compile(r"(num|n)_(classes|class|labels)")
VOCABULARY = re.compile(r"(n_)?vocab(_size)?")
COUNT = re.compile(f"{CLASS_COUNT.pattern}|{VOCABULARY.pattern}")
INPUT_WIDTH = re.compile(rf"(in|input)_({_SIZE})|(d|n|dim)_(in|inputs?)")
OUTPUT_WIDTH = re.compile(rf"(out|output)_({_SIZE})|(d|n|dim)_(out|outputs?)")
# A width within a module. Under any other name, a number that equals a width may do so by chance.
INNER_WIDTH = re.compile(rf"({_ROLE})_({_SIZE})|(d|n|num|dim)_({_ROLE})|hidden|num_features")
# Names that mean a width when the user sets them, though they have other meanings too.
POSSIBLE_WIDTH = re.compile(
    rf"(?!.*(batch|kernel|patch|image|img|window|pool|seq|step|grid|chunk|group|head_dim))"
    rf"((\w+_)?({_SIZE}|filters|neurons|classes|rank)|{_ROLE})\d?"
)

# Where layers state their own sizes. Transformers' Conv1D has `nx` and `nf`.
LAYER_SIZES = (("in_features", "out_features"), ("in_channels", "out_channels"), ("nx", "nf"))
# Embeddings that may have as many rows as the vocabulary without being the vocabulary.
POSITION_EMBEDDING = re.compile(r".*(pos|type|segment|wpe)\w*")
# The heads of one detector that each have an output for every class.
CLASS_HEADS = ("cls_score", "mask_fcn_logits")
# Where a detector's head stores its number of classes. SSD's head for boxes has `num_columns` too.
DETECTOR_CLASSES = ("num_classes", "n_classes", "num_labels", "nc", "num_columns")
BOX_HEAD = re.compile(r"\w*Regression\w*")
# A head whose last output means "no object", as DETR's does.
NO_OBJECT_HEADS = ("class_labels_classifier", "class_predictor")

# Attention

QUERY_LAYERS = ("q_proj", "query", "q", "to_q", "q_lin", "wq", "linear_q", "query_proj")
KEY_LAYERS = ("k_proj", "key", "k", "to_k", "k_lin", "wk", "linear_k", "key_proj")
HEAD_SIZES = ("head_dim", "attention_head_size", "head_size", "key_value_proj_dim", "dim_head")
HEAD_COUNTS = (
    *("num_heads", "n_heads", "n_head", "num_attention_heads", "heads"),
    *("nhead", "nheads", "num_head", "n_local_heads", "sliceable_head_dim"),
)
KEY_HEAD_COUNTS = (
    *("num_key_value_heads", "num_kv_heads", "n_kv_heads", "kv_heads"),
    *("n_kv_head", "n_local_kv_heads"),
)
QUERIES_PER_KEY = ("num_key_value_groups", "num_kv_groups", "num_queries_per_kv", "n_rep")
# The width of all the query heads together, and of all the key heads.
ALL_HEADS_SIZES = ("all_head_size", "inner_dim", "split_size", "attn_dim")
KEY_HEADS_SIZES = ("inner_kv_dim", "kv_dim", "kv_size")
# A dict in which a module keeps tensors that it has computed from its weights, as LeViT's does.
TENSOR_CACHE = re.compile(r"\w*_cache")

# Lists of layers

LAYER_NUMBERS = ("layer_idx", "layer_id", "layer_index", "block_idx")
LAYER_COUNT = re.compile(r"(num|n)_(hidden_)?(layers?|blocks)|(num_)?(en|de)coder_layers")
# A list with an entry for each layer, such as `layer_types`.
PER_LAYER_LIST = re.compile(r"\w*layer\w*")
STACK_SIDE = re.compile("(en|de)coder")
# Position biases that the first layer computes for all of them, as in T5 and WavLM: the child's
# name, and the argument of the layer's constructor that asks for it.
FIRST_LAYER_PARTS = {
    "relative_attention_bias": "has_relative_attention_bias",
    "rel_attn_embed": "has_relative_position_bias",
}

# Classes of layers and activations. timm and transformers have their own for the same things.

# These use a sigmoid or a tanh as a gate on their own input, where saturation does no harm.
SELF_GATED_CLASS = re.compile(r"(?i).*(GELU|Swish|SiLU|Mish).*")
SMOOTH_RELU_CLASS = re.compile(r"(?i).*(GELU|Swish|SiLU|Mish|Softplus).*")
# These still pass a gradient below zero, so a unit there goes on learning.
LEAKY_CLASS = re.compile(r"(?i)\w*Leaky\w*|(Onnx)?(PReLU|RReLU|[CS]?ELU)")
# By class, the range of outputs within which a unit counts as active.
ACTIVE_RANGES = {
    re.compile(r"(?i)\w*(ELU|SiLU|Swish|Mish|Softplus|Threshold)(6|Tanh|Activation)?"): (
        0.0,
        float("inf"),
    ),
    re.compile(r"(?i)(Onnx)?(Hard)?Sigmoid"): (0.01, 0.99),
    re.compile(r"(?i)(Onnx)?Tanh|Softsign"): (-0.98, 0.98),
}
CHANNELS_FIRST_CLASS = re.compile(
    r".*(Conv(Transpose)?[123]d|OnnxConv|(Batch|Instance|Group)Norm|Pool|2d$).*"
)
CHANNELS_LAST_CLASS = re.compile(
    r".*(Linear|Gemm|MatMul|LayerNorm|RMSNorm|Embedding|Conv1D|RNN|LSTM|GRU|Attention).*"
)
MATRIX_LAYER_CLASS = re.compile(r"(?i)(Linear|Conv).*")
RECURRENT_CLASS = re.compile(r"(?i)(RNN|LSTM|GRU)(Cell)?")
QUANTIZER_CLASS = re.compile(r".*Quantize.*")

# Inputs and outputs

TARGET_INPUTS = ("targets", "target", "labels", "label", "y")
# An input that goes with another, such as an attention mask or the sequences' lengths.
MASK_INPUT = re.compile(r".*(mask|len).*")
# A model of transformers takes its tokens under the first name, and computes a loss for the second.
TOKEN_INPUT, LABELS_INPUT = "input_ids", "labels"
# It is 0 where those tokens are padding.
PADDING_INPUT = "attention_mask"
# torch's transformers mark padding the other way round, with True.
INVERTED_PADDING_INPUT = re.compile(r"(.*_)?padding_mask")
# An encoder-decoder model of transformers needs one of these to run.
DECODER_TOKENS = "decoder_input_ids"
DECODER_INPUTS = (LABELS_INPUT, DECODER_TOKENS, "decoder_inputs_embeds")
DECODER_MASK = "decoder_attention_mask"
# The config key of the decoder's first token, and the names of the rows that see the input's.
DECODER_START, ENCODER = "decoder_start_token_id", "encoder"
CROSS_ATTENTION = re.compile(r"(?i)cross_?att\w*|encoder_attn|EncDecAttention")
# A tokenizer's attributes. The tokenizers library returns an object that has the ids.
PADDING_TOKENS, PADDING_SIDE, ENCODED_IDS = ("pad_token_id", "eos_token_id"), "padding_side", "ids"
LOGITS_OUTPUT = "logits"
PREDICTION_OUTPUTS = (LOGITS_OUTPUT, "prediction", "predictions", "pred", "preds", "output", "out")
TOTAL_LOSS_OUTPUTS = ("loss", "total_loss", "loss_total", "total")
ACCURACY_TERM = re.compile(r"(?i)(.*[_/])?acc(uracy)?\d*(_\w+)?")
# The arguments of a model or a loss that mean the whole batch, and those that mean the target.
BATCH_ARGUMENTS = ("batch", "data", "graph", "sample")
TRUTH_ARGUMENT = re.compile(r"targets?|labels?|(y_)?true|(ground_)?truth|gt")
# Which nodes of PyG's graphs count: those of a mask, or a sampler's first so many.
TRAINING_MASK, VALIDATION_MASKS = "train_mask", ("val_mask", "valid_mask")
SAMPLED_IDS, SEED_COUNT = "input_id", "batch_size"
GRAPH_SPLIT = re.compile(rf"(train|val|valid|test)_\w+|{SAMPLED_IDS}")
# The method of transformers' language models, and the config key of those with an encoder too.
CAN_GENERATE = "can_generate"
IS_ENCODER_DECODER = "is_encoder_decoder"
# Where the wrappers of Lightning and accelerate keep the optimiser.
WRAPPED_OPTIMIZER = "optimizer"
# The hooks of a LightningModule, and the attribute that says whether Lightning steps for it.
TRAINING_STEP, CONFIGURE_OPTIMIZERS = "training_step", "configure_optimizers"
AUTOMATIC_OPTIMIZATION = "automatic_optimization"

# Configs

# The attribute, and the argument of the constructor, under which a model has its config.
CONFIG = "config"
# A forward that reads one of these is wrong with its old value, so it is updated without a check.
ALWAYS_FOLLOWS = re.compile(rf"{COUNT.pattern}|has_\w+_layers")
# Where Lightning keeps the arguments that `load_from_checkpoint` passes to the constructor.
HYPERPARAMETERS = "_hparams"
# The name of the one argument that they came from, if any, and the key of a function to call first.
HYPERPARAMETERS_NAME, INSTANTIATOR = "_hparams_name", "_instantiator"
# The methods of a module that only training calls, such as Lightning's.
TRAINING_METHOD = re.compile(
    r"(training|validation|test|predict)_step|\w+_dataloader|on_\w+|configure_\w+|setup|prepare_data"
)
# The folders in which transformers' Trainer saves while it trains.
TRAINER_FOLDER = re.compile(r"checkpoint-\d+")
# Where peft's wrappers keep the layer that they adapt.
ADAPTED_LAYERS = ("base_layer", "original_module")
# Attributes that do not change what a model computes in eval mode.
TRAINING_OPTION = re.compile(r"\w*(drop|checkpointing)\w*|momentum|inplace")
TRAINING_LAYER = re.compile(r"\w*(Dropout|DropPath|DropBlock|StochasticDepth)\w*|Identity")
STOCHASTIC_DEPTH_CLASS = re.compile(r"\w*(DropPath|StochasticDepth)")
STOCHASTIC_DEPTH_RATES = ("drop_prob", "p")
# Config keys, by the way in which a layer's size or class may depend on them.
HEADS_KEY = re.compile(r"\w*head\w*|d_kv")
RATIO_KEY = re.compile(r"\w*(ratio|mult|expand|expansion)\w*")
OFFSET_KEY = re.compile(r"\w*(labels|classes|position|layers|vocab)\w*")
OPTIONAL_SIZE_KEY = re.compile(rf"(\w+_)?({_SIZE}|inner)")
DEPTH_KEY = re.compile("depth")
TENSOR_SWITCH_KEY = re.compile(r"\w*(bias|tie_|affine)\w*")
ACTIVATION_KEY = re.compile(r"(\w+_)?(act|activation)(_fn|_function)?")
TOKEN_KEY = re.compile(r"\w*_(id|ids|index)")
# What configs call an activation function, where that is not just its class's name in lower case.
ACTIVATION_NAMES = {
    "GELU": ("gelu", "gelu_pytorch_tanh"),
    "SiLU": ("silu", "swish"),
    "LeakyReLU": ("leaky_relu",),
    "Identity": ("linear",),
}

# How transformers stores a config

SAVE_METHOD = "save_pretrained"
# The argument of that method which is false in the processes that write nothing.
IS_MAIN_PROCESS = "is_main_process"
CONFIG_FILE = "config.json"
# The config key that names the file with the weights.
WEIGHTS_FILE_KEY = "transformers_weights"
LABEL_COUNT, LABEL_NAMES, LABEL_NUMBERS = "num_labels", "id2label", "label2id"
PROBLEM_TYPE = "problem_type"
ATTENTION_IMPLEMENTATION = "_attn_implementation"
HEAD_DIM_KEY = "head_dim"
# A config with these keys has heads whose size is by default the first divided by the second.
HEAD_DIM_SOURCES = ("hidden_size", "num_attention_heads", "num_key_value_heads")
# T5's layer counts: the encoder's, the decoder's, and the one by which `generate` sizes its cache.
T5_LAYER_COUNTS = ("num_layers", "num_decoder_layers", "decoder_layers")
# transformers sets this on every module of a model, torch's own layers included.
TRANSFORMERS_INITIALISED = "_is_hf_initialized"
# The package into which transformers imports a folder's own code.
REMOTE_CODE_PACKAGE = "transformers_modules."
# The attributes that list the layers which loading keeps in float32, and for which dtypes.
KEPT_IN_FLOAT32 = {
    "_keep_in_fp32_modules": ("torch.float16",),
    "_keep_in_fp32_modules_strict": ("torch.float16", "torch.bfloat16"),
}
# Attributes that say how a model was loaded, and config keys that only are a call's defaults.
LOADING_ATTRIBUTE = re.compile(
    r"name_or_path|(generation|kernel)_config|all_tied_weights_keys|loss_type|save_pretrained"
    r"|_?hf_\w+|_is_hf_\w+|_old_forward|_kernel_funcs"
)
CALL_OPTION_KEY = re.compile(r"use_cache|output_\w+s|return_dict|dtype|\w+_token_id")
QUANTIZER = "hf_quantizer"
TRANSFORMERS_HAS_ADAPTERS = "_hf_peft_config_loaded"

# How other libraries store a config

DIFFUSERS_CONFIG = "_internal_dict"
# The key that lists the arguments which were left at their defaults.
DIFFUSERS_DEFAULTS = "_use_default_values"
HUB_CONFIG = "_hub_mixin_config"
# The constructor's argument that makes it download weights unless it is None.
SMP_WEIGHTS = "encoder_weights"
TIMM_ARGUMENTS = "_model_args"
TIMM_SOURCE, TIMM_ARCHITECTURE = "pretrained_cfg", "architecture"
TIMM_CLASSES = "num_classes"
# How models want their images: keys of timm's source, a file of transformers' with its keys, and
# the mean and standard deviation of all of torchvision's classifiers.
TIMM_IMAGES = ("input_size", "mean", "std", "crop_pct", "interpolation")
TRANSFORMERS_IMAGES = ("preprocessor_config.json", "image_mean", "image_std", "crop_pct")
TRANSFORMERS_RESAMPLING, IMAGE_SIZE = ("resample", "do_normalize"), "image_size"
TORCHVISION_IMAGES = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# The arguments that timm saves from the model's own attributes.
TIMM_ATTRIBUTES = (TIMM_CLASSES, "in_chans")
# A dict with the config of each adapter.
PEFT_CONFIGS = "peft_config"
# The config key that names the method, and its value for LoRA.
PEFT_TYPE, LORA = "peft_type", "LORA"
# With this key, a layer's scale is alpha divided by the square root of the rank.
RANK_STABILISED = "use_rslora"
# The method that returns the model without peft's wrappers.
PEFT_BASE_MODEL = "get_base_model"
LORA_DOWN, LORA_RANK, LORA_ALPHA, LORA_SCALE = "lora_A", "r", "lora_alpha", "scaling"
# A LoRA layer's parts, in the order in which they run, and whether the last may have a bias.
LORA_PARTS, LORA_BIAS = ("lora_dropout", LORA_DOWN, "lora_B"), "lora_bias"
MERGE_METHODS = ("merge_and_unload", "merge_adapter")
# The config keys that hold the exceptions to `r` and `lora_alpha`, by layer.
LORA_PATTERNS = {LORA_RANK: "rank_pattern", LORA_ALPHA: "alpha_pattern"}
# The attributes and sizes of a LoRA layer that those keys describe.
LORA_RANK_OR_SCALE = re.compile(
    r".*\.lora_A\.[^.]+\.(out_features|out_channels|weight\.shape\[0\])"
    r"|.*\.lora_B\.[^.]+\.(in_features|in_channels|weight\.shape\[1\])"
    r"|.*\.(r|lora_alpha|scaling)"
)

# Checkpoints

# The keys under which a training script stores its model, as against a copy such as an EMA.
MODEL_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "network", "weights")
# The keys under which it stores tensors that are not weights.
BOOKKEEPING_KEY = re.compile(
    r"callbacks|loops|hyper_parameters|(\w+_)?rng(_\w+)?|(lr_)?schedulers?"
)
# What wrappers add to the keys of the modules inside them.
WRAPPER_KEYS = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# The counts of steps in a batch norm and in an averaged model. Either side may lack them.
COUNTER_KEYS = ("num_batches_tracked", "n_averaged")
# The old weight norm's tensors, by their keys in the new one.
RENAMED_KEYS = {
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}
# A state dict does not say which of its floating-point tensors are buffers.
BUFFER_NAME = re.compile(r"running_(mean|var)|inv_freq")
# Among an ONNX file's weights: a usual buffer, or a Constant node that an optimiser has stored.
ONNX_BUFFER_NAME = re.compile(r"(.*\.)?(inv_freq|(\w+_)?mask|pe|mean|std)|.*/Constant\w*_output_0")

# State that belongs to one process

# Where Lightning's Fabric attaches itself to a module, and what the constructor puts there.
TRAINERS: dict[str, Callable[[], object]] = {"_fabric": type(None), "_fabric_optimizers": list}
# The modules, by the start of their names, whose objects run a training loop or tokenise its data.
TRAINING_SERVICES = (
    *("lightning.fabric.fabric.", "lightning.pytorch.trainer.", "pytorch_lightning.trainer."),
    *("accelerate.accelerator.", "transformers.trainer.", "transformers.tokenization_"),
)
# PyG compiles a class's methods into a temporary Python module, whose name starts like this.
GENERATED_MODULE = "{module}_{cls}_"
# The first call with `output_hidden_states` makes transformers add hooks, and set this attribute.
OUTPUT_HOOK_MODULES = ("transformers.utils.output_capturing",)
OUTPUT_HOOKS_INSTALLED = "_output_capturing_hooks_installed"
RECORDABLE_OUTPUTS = "_can_record_outputs"
# What enabling gradient checkpointing adds to a model: attributes, and a hook on its embeddings.
CHECKPOINTING_ATTRIBUTE = re.compile(r"_?gradient_checkpointing(_func)?|_require_grads_hooks?")
CHECKPOINTING_HOOK = "make_inputs_require_grads"
# Functions that remake an object from the names of a Python module, which they import, and of one
# of its globals.
IMPORTING_HELPERS = ("kernels._internals.layer.layer._rebuild_kernel_func",)
# What transformers and diffusers put into their models from their helper packages.
HELPER_NAMES = (
    *IMPORTING_HELPERS,
    "kernels._internals.layer.mode.Mode",
    "accelerate.hooks.AlignDevicesHook",
    "accelerate.hooks.CpuOffload",
    "accelerate.hooks.LayerwiseCastingHook",
    "accelerate.hooks.ModelHook",
    "accelerate.hooks.SequentialHook",
    "accelerate.hooks.add_hook_to_module",
    "accelerate.utils.operations.ConvertOutputsToFp32",
    "accelerate.utils.operations.convert_outputs_to_fp32",
)


@lru_cache(maxsize=1024)
def base_classes(cls: type) -> tuple[ClassName, ...]:
    """The class and all that it inherits from."""
    return tuple((str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__)


def is_instance(value: object, *classes: ClassName) -> bool:
    """`isinstance` for classes of libraries that may not be installed."""
    cls: type = type(value)
    return any(base in classes for base in base_classes(cls))


def is_from(cls: type, package: str) -> bool:
    """Whether the package itself defines the class."""
    return base_classes(cls)[0][0] == package


@lru_cache(maxsize=1024)
def is_config_class(cls: type) -> bool:
    """Whether its instances look like a model's options."""
    return is_dataclass(cls) or any(CONFIG_CLASS.fullmatch(name) for _, name in base_classes(cls))


def is_trainer_checkpoint(folder: str, keywords: Collection[str]) -> bool:
    """Whether a call of `save_pretrained` is the one that Trainer makes while it trains."""
    return "state_dict" in keywords and bool(TRAINER_FOLDER.fullmatch(folder))


def is_width(name: str) -> bool:
    """Whether an attribute of this name is a width wherever it is found."""
    return any(p.fullmatch(name) for p in (COUNT, INNER_WIDTH, INPUT_WIDTH, OUTPUT_WIDTH))


def may_be_width(name: str) -> bool:
    """Whether an attribute of this name is a width when the user sets it."""
    return is_width(name) or bool(POSSIBLE_WIDTH.fullmatch(name))


# Families of layers

# Where a layer keeps its kernel's size, its stride and its width, in torch and in ONNX.
KERNEL_OPTIONS = ("kernel_size", "kernel_shape")
STRIDE_OPTIONS = ("stride", "strides")
WIDTH_OPTIONS = ("out_channels", "out_features", "embedding_dim", "nf")

# Each is searched for in the name of a class or a function, in lower case and without underscores.
_FAMILIES = {
    "dropout": r"dropout|droppath|stochasticdepth",
    "attention": r"attention|attn",
    "convolution": r"conv(\dd|transpose|olution|integer|$)",
    "norm": r"(batch|layer|group|instance|rms|response)norm",
    "activation": r"((re|ge|si|se|ce|^e|g)lu\d?|swish|mish|sigmoid|tanh|softmax)(activation)?$",
    "pooling": r"pool|upsampl|interpolate|resize",
    "embedding": r"embed",
    "linear": r"linear|dense$|gemm|matmul|^(add|b)?mm$|mlp|feedforward",
}


@lru_cache(maxsize=1024)
def layer_family(name: str) -> str | None:
    """The sort of layer that a class or a function of this name is, which colours its box."""
    # GPT-2's Conv1D is a linear layer, unlike torch's Conv1d.
    plain = "linear" if name == "Conv1D" else name.lower().replace("_", "")
    return next((family for family, words in _FAMILIES.items() if re.search(words, plain)), None)


# Training loops

# The options of torch's and transformers' schedules that give their length in steps.
SCHEDULE_LENGTHS = ("total_steps", "num_training_steps")
WARM_UP_LENGTHS = ("num_warmup_steps",)
# It is searched for in the names of the functions and variables that validate a model.
VALIDATION_NAME = re.compile(
    r"(?i)(?<![a-z])(val|valid|validate|validation|evaluate|test)(?![a-z])"
)
# The path of a parameter in one of a mixture's experts.
EXPERT_PATH = re.compile(r"(?P<expert>(.*\.)?\w*experts\.\w+)\..+")
# The paths of the parameters of peft's adapters, and of hand-written ones.
ADAPTER_PARAMETER = re.compile(r".*lora.*", re.IGNORECASE)

# Data


def dataset_classes(dataset: Any) -> tuple[int, ...]:
    """The labels in all of a data set of torch's or torchvision's, even beyond a `Subset` of it."""
    held = getattr(dataset, "__dict__", {})
    if "indices" in held and "dataset" in held:
        return dataset_classes(held["dataset"])
    labels: Any = held.get("targets", (*held.get("tensors", ()), None, None)[1])
    if str(getattr(labels, "device", "cpu")) != "cpu" or getattr(labels, "ndim", 1) != 1:
        return ()
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    is_whole = isinstance(labels, list) and set(map(type, labels)) == {int}
    return tuple(sorted(set(labels))) if is_whole else ()


def is_graph(value: object) -> bool:
    """Whether it is a graph of PyG's, or a batch of them, which a model may take whole."""
    return hasattr(type(value), "edge_stores") and hasattr(type(value), "to_dict")
