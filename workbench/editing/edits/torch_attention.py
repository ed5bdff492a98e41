"""Frees the heads of `nn.MultiheadAttention`, which always add up to its `embed_dim`."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from workbench.catalog.resized_attention import ResizedAttention
from workbench.conventions import HEAD_DIM_KEY
from workbench.editing.edits.draft import Draft
from workbench.editing.report import Report
from workbench.editing.settings import Setting, swaps
from workbench.errors import TableError, describe_row
from workbench.model.read import module_at
from workbench.model.writes import SetClass, perform
from workbench.rows.row import parent_path


def free_heads(draft: Draft, path: str, options: Mapping[str, Any]) -> None:
    """Make such a module a `ResizedAttention`, if the options ask for another width of its heads.

    `num_heads` alone stays the constructor's option, which divides the same width in a new way.
    """
    is_output = path.rpartition(".")[2] == "out_proj" and options.keys() == {"in_features"}
    path = parent_path(path) if is_output else path
    if not (is_output or options.keys() & {"num_heads", HEAD_DIM_KEY}):
        return
    layer = module_at(draft.model, path)
    if type(layer) is not nn.MultiheadAttention or layer.bias_k is not None or layer.add_zero_attn:
        return
    if not (is_output or HEAD_DIM_KEY in options):
        if options.keys() == {"num_heads"}:
            _explain_regrouping(draft, path, layer, options["num_heads"])
        return
    sizes = options.get("num_heads", layer.num_heads), options.get(HEAD_DIM_KEY)
    if options.get("in_features") == layer.embed_dim or sizes == (layer.num_heads, layer.head_dim):
        return
    # torch's encoder layer would otherwise pass the weights to its fused kernel.
    unfused = swaps([Setting(path, vars(layer), "_qkv_same_embed_dim", False)])
    note = f"MultiheadAttention cannot have that width, so {describe_row(path)} is now a "
    undo = perform([SetClass(layer, ResizedAttention), *unfused])
    draft.record(undo, Report("", notes=(f"{note}ResizedAttention.",)))


def _explain_regrouping(draft: Draft, path: str, layer: nn.MultiheadAttention, heads: Any) -> None:
    """Whoever sets `num_heads` of a trained layer may well have meant to drop some."""
    if type(heads) is not int or heads < 1 or heads == layer.num_heads:
        return
    advice = f"To drop or add heads, set {HEAD_DIM_KEY}={layer.head_dim} in the same call."
    if layer.embed_dim % heads:
        cause = f"embed_dim must be divisible by num_heads, and is {layer.embed_dim}."
        raise TableError(cause, row=path, column="options", hint=advice)
    draft.note(f"The same weights are now divided into other heads. {advice}")
