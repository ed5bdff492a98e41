"""The options that must be positive. Torch accepts a zero for most, and fails later or never."""

from collections.abc import Iterator, Mapping
from typing import Any

from workbench.catalog.registry import KINDS
from workbench.errors import TableError
from workbench.rows.options import format_value, same
from workbench.rows.row import Row, walk

_POSITIVE = frozenset(
    {
        *("in_features", "in1_features", "in2_features", "out_features", "num_features"),
        *("in_channels", "out_channels", "num_channels", "groups", "num_groups", "num_parameters"),
        *("kernel_size", "stride", "dilation", "output_size", "normalized_shape"),
        *("num_embeddings", "embedding_dim", "max_length", "input_size", "hidden_size"),
        *("embed_dim", "kdim", "vdim", "num_heads", "d_model", "nhead", "dim_feedforward"),
        *("num_layers", "scale_factor", "upscale_factor", "downscale_factor", "output_ratio"),
    }
)
# In these, -1 stands for a size that comes from the input.
_POSITIVE_OR_INFERRED = frozenset({"size", "shape", "unflattened_size", "num_classes"})


def require_positive_sizes(row: Row) -> None:
    """Refuse a size of zero or less, unless the row had it when it was read from a model."""
    accepted = row.origin.options if row.origin else {}
    edited = {k: v for k, v in row.options.items() if not same(v, accepted.get(k, ...))}
    for name, value in _empty_sizes(row.module, edited):
        raise TableError(f"{name} must be positive, not {format_value(value)}.", column="options")


def empty_mark(root: Row) -> dict[str, bool]:
    """The root's option by which a file says that its sizes of zero were a real model's."""
    has_any = any(any(_empty_sizes(row.module, row.options)) for _, _, row in walk(root))
    return {"@empty": True} if has_any else {}


def _empty_sizes(module: str, options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A user's own kinds and ONNX operators give these names their own meanings."""
    kind = KINDS.get(module)
    if kind is None or kind.unchecked or module.startswith("onnx."):
        return
    for name, value in options.items():
        if isinstance(value, Mapping) and name in kind.convert:  # Such as an encoder's layer.
            yield from _empty_sizes(value.get("module", module), value.get("options", value))
        elif name in _POSITIVE or name in _POSITIVE_OR_INFERRED:
            sizes = value if isinstance(value, tuple | list) else (value,)
            lowest = [size for size in sizes if isinstance(size, int | float) and size <= 0]
            if lowest and (name in _POSITIVE or set(lowest) != {-1}):
                yield name, value
