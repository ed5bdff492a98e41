"""Torch's transformer classes. They keep few of their options, so most are read from children."""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn
from torch.nn import functional as F

from workbench.catalog.nested import Nested
from workbench.catalog.registry import KINDS, has_bias, register, signature_of

_ANY = Nested()
_NORM = Nested("layernorm")
_WORDS = {"relu": F.relu, "gelu": F.gelu}
_FUSED_PARTS: dict[str, tuple[type, ...]] = {
    "self_attn": (nn.MultiheadAttention,),
    **dict.fromkeys(("linear1", "linear2"), (nn.Linear,)),
    **dict.fromkeys(("norm1", "norm2"), (nn.LayerNorm,)),
    **dict.fromkeys(("dropout", "dropout1", "dropout2"), (nn.Dropout, nn.Identity)),
}


def _convert_activation(value: Any) -> Any:
    """`relu`, `gelu`, a function, or any kind, which becomes a child."""
    for word, function in _WORDS.items():
        if value is function or (isinstance(value, str) and value.lower() == word):
            return word
    return value if callable(value) else _ANY.convert(value)


def _read_activation(layer: Any) -> Any:
    is_child = isinstance(layer.activation, nn.Module)
    return (_ANY.read if is_child else _convert_activation)(layer.activation)


def _make(cls: type[nn.Module], nested: Mapping[str, Nested], **options: Any) -> nn.Module:
    made = {name: nested[name].make(value) for name, value in options.items() if name in nested}
    if isinstance(options.get("activation"), dict | nn.Module):
        made["activation"] = _ANY.make(options["activation"])
    with warnings.catch_warnings():
        # Torch warns about its own default whenever the layers are not batch-first.
        warnings.filterwarnings("ignore", "enable_nested_tensor is True")
        return cls(**options | made)


def _fast_path(children: Mapping[str, Any], parms: Mapping[str, Any]) -> dict[str, Any]:
    """Turn off torch's fused kernel once a child is replaced, since it calls no children."""
    if any(type(children.get(name)) not in classes for name, classes in _FUSED_PARTS.items()):
        return {"activation_relu_or_gelu": 0}
    if "activation" not in children:
        return {}
    number = {nn.ReLU: 1, nn.GELU: 2}.get(type(children["activation"]), 0)
    return {"activation_relu_or_gelu": number}


_LAYER_OPTIONS: dict[str, Callable[[Any], Any]] = {
    "d_model": lambda layer: layer.self_attn.embed_dim,
    # A ResizedAttention may have a number of heads that the constructor would refuse.
    "nhead": lambda layer: math.gcd(layer.self_attn.num_heads, layer.self_attn.embed_dim),
    "dim_feedforward": lambda layer: layer.linear1.out_features,
    "dropout": lambda layer: getattr(layer.dropout, "p", 0.0),
    "activation": _read_activation,
    "layer_norm_eps": lambda layer: layer.norm1.eps or 1e-5,
    "batch_first": lambda layer: layer.self_attn.batch_first,
    "norm_first": lambda layer: layer.norm_first,
    "bias": lambda layer: has_bias(layer.linear1),
}
_EXAMPLE = {"d_model": 4, "nhead": 2, "dim_feedforward": 6}


def _register_side(side: str, inputs: list[tuple[int, ...]]) -> None:
    layer = getattr(nn, f"Transformer{side.title()}Layer")
    register(
        f"{side}layer",
        layer,
        "transformer",
        example=_EXAMPLE,
        inputs=inputs,
        implied=True,
        signature=signature_of(layer, activation="relu"),
        make=partial(_make, layer, {}),
        read=_LAYER_OPTIONS,
        reads=("d_model", -1),
        convert={"activation": _convert_activation},
        derive=_fast_path if side == "encoder" else None,
    )
    stack = getattr(nn, f"Transformer{side.title()}")
    nested = {f"{side}_layer": Nested(f"{side}layer"), "norm": _NORM}
    register(
        side,
        stack,
        "transformer",
        example={f"{side}_layer": _EXAMPLE, "num_layers": 2},
        inputs=inputs,
        implied=True,
        signature=signature_of(stack, norm={}),
        make=partial(_make, stack, nested),
        read={
            f"{side}_layer": lambda module: nested[f"{side}_layer"].read(module.layers[0]),
            "num_layers": lambda module: len(module.layers),
            "norm": lambda module: _NORM.read(module.norm),
        },
        convert={name: option.convert for name, option in nested.items()},
    )


def _first_layer(model: Any) -> Any:
    """The layer that the flat options describe: that of the first stack which has one."""
    stacks = [stack for stack in (model.encoder, model.decoder) if hasattr(stack, "layers")]
    standard = [stack for stack in stacks if stack.norm is not None]
    return (standard or stacks)[0].layers[0]


def _stack_size(side: str, model: Any) -> int:
    return 6 if _custom_stack(side, model) else len(getattr(model, side).layers)


def _custom_stack(side: str, model: Any) -> dict[str, Any]:
    """The stack's description, unless it is the one that the flat options would make."""
    stack, layer = _ANY.read(getattr(model, side)), _first_layer(model)
    flat, count = KINDS["encoderlayer"].read_options(layer), stack["options"].get("num_layers")
    standard = {f"{side}_layer": flat, "num_layers": count, "norm": _NORM.read(layer.norm1)}
    return {} if stack == {"module": side, "options": standard} else stack


def _flat_option(name: str, model: Any) -> Any:
    return _LAYER_OPTIONS[name](_first_layer(model))


_register_side("encoder", [(3, 2, 4)])
_register_side("decoder", [(2, 2, 4), (3, 2, 4)])

_STACKS = {"custom_encoder": _ANY, "custom_decoder": _ANY}
register(
    "transformer",
    nn.Transformer,
    "transformer",
    example={"d_model": 4, "nhead": 2, "num_encoder_layers": 1, "num_decoder_layers": 1} | _EXAMPLE,
    inputs=[(3, 2, 4), (2, 2, 4)],
    implied=True,
    signature=signature_of(nn.Transformer, activation="relu", custom_encoder={}, custom_decoder={}),
    make=partial(_make, nn.Transformer, _STACKS),
    read={
        **{
            name: partial(_flat_option, name)
            for name in _LAYER_OPTIONS
            if name not in ("d_model", "nhead", "batch_first")  # These three it keeps itself.
        },
        **{f"num_{side}_layers": partial(_stack_size, side) for side in ("encoder", "decoder")},
        **{f"custom_{side}": partial(_custom_stack, side) for side in ("encoder", "decoder")},
    },
    convert={"activation": _convert_activation} | dict.fromkeys(_STACKS, _ANY.convert),
)
