"""Which inputs of an operator are a layer's weights, and the widths that those have.

ONNX has no attribute for a layer's width. A row shows it under torch's name, such as
`out_channels`, and reads it from the shape of its weight.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

Shapes = Mapping[str, Sequence[int]]
Options = Mapping[str, Any]

# For each form of layer, the options for the widths that it reads and writes.
WIDTHS = {
    "conv": ("in_channels", "out_channels"),
    "conv_transpose": ("in_channels", "out_channels"),
    "matrix": ("in_features", "out_features"),
    "table": ("num_embeddings", "embedding_dim"),
    "norm": ("num_features",),
    "recurrent": (),
}


class Layer(NamedTuple):
    """The form of an operator that has weights, and the names of its inputs that are those."""

    form: str
    weight: str
    bias: str = ""
    scale: str = ""
    zero_point: str = ""
    # A norm's running mean and variance.
    statistics: tuple[str, ...] = ()

    def dims(self, options: Options) -> dict[str, int]:
        """By option, the dimension of the weight that has this width."""
        is_output_first = self.form == "conv" or options.get("transB")
        dims = (1, 0) if is_output_first else (0, 1)
        return dict(zip(WIDTHS[self.form], dims, strict=False))

    def widths(self, options: Options, shapes: Shapes) -> dict[str, int]:
        """Its widths, given its inputs' shapes. A MatMul of a batch of matrices has none."""
        shape = shapes.get(self.weight, ())
        rank = {"matrix": 2, "table": 2, "norm": 1}.get(self.form, max(len(shape), 3))
        if len(shape) != rank or (self.form == "table" and options.get("axis")):
            return {}
        # A convolution's second dimension has the channels of one group.
        groups = options.get("group", 1)
        return {name: shape[dim] * groups**dim for name, dim in self.dims(options).items()}


RECURRENT = "RNN", "GRU", "LSTM", "DynamicQuantizeLSTM"
LAYERS = {
    "Conv": Layer("conv", "W", "B"),
    "ConvInteger": Layer("conv", "w", zero_point="w_zero_point"),
    "QLinearConv": Layer("conv", "w", "B", "w_scale", "w_zero_point"),
    "ConvTranspose": Layer("conv_transpose", "W", "B"),
    "Gemm": Layer("matrix", "B", "C"),
    "QGemm": Layer("matrix", "B", "C", "b_scale", "b_zero_point"),
    "MatMul": Layer("matrix", "B"),
    "MatMulInteger": Layer("matrix", "B", zero_point="b_zero_point"),
    "QLinearMatMul": Layer("matrix", "b", "", "b_scale", "b_zero_point"),
    "DynamicQuantizeMatMul": Layer("matrix", "B", "bias", "b_scale", "b_zero_point"),
    "FusedConv": Layer("conv", "W", "B"),
    "FusedGemm": Layer("matrix", "B", "C"),
    "Attention": Layer("matrix", "weights", "bias"),
    "QAttention": Layer("matrix", "weight", "bias", "weight_scale", "weight_zero_point"),
    "EmbedLayerNormalization": Layer("norm", "gamma", "beta"),
    "SkipLayerNormalization": Layer("norm", "gamma", "beta"),
    "SkipSimplifiedLayerNormalization": Layer("norm", "gamma"),
    "Gather": Layer("table", "data"),
    "BatchNormalization": Layer("norm", "scale", "B", statistics=("input_mean", "input_var")),
    "InstanceNormalization": Layer("norm", "scale", "B"),
    "LayerNormalization": Layer("norm", "Scale", "B"),
    **dict.fromkeys(RECURRENT, Layer("recurrent", "W", "B")),
}


class Quantised(NamedTuple):
    """Integers that stand for `(codes - zero_point) * scale`, with those along `dim` or alone."""

    codes: Tensor
    zero_point: Tensor | None
    scale: Tensor | None
    # None if they have a row for each matrix in a stack, as for an LSTM's directions.
    dim: int | None

    def along(self, vector: Tensor | None, missing: int) -> Tensor:
        """The zero points or the scales, in a shape that broadcasts against the codes."""
        if vector is not None and self.dim is None:
            return vector.reshape(len(self.codes), 1, -1)
        if vector is None or self.dim is None or vector.ndim > 1:
            return self.codes.new_tensor(missing)
        return vector.reshape(-1, *[1] * (self.codes.ndim - 1 - self.dim % self.codes.ndim))

    def values(self) -> Tensor:
        return (self.codes.float() - self.along(self.zero_point, 0)) * self.along(self.scale, 1)


def quantised_weights(
    op_type: str, options: Options, held: Mapping[str, Any]
) -> Iterator[Quantised]:
    """The quantised weights among the tensors that an operator holds."""
    places: list[tuple[str, str, str, int | None]] = []
    if op_type == "DequantizeLinear":
        places = [("x", "x_zero_point", "x_scale", options.get("axis", 1))]
    elif op_type == "DynamicQuantizeLSTM":
        places = [(name, f"{name}_zero_point", f"{name}_scale", None) for name in "WR"]
    elif op_type == "QEmbedLayerNormalization":
        names = ["word", "position", "segment", "gamma", "beta"]
        places = [(name, f"{name}_zero_point", f"{name}_scale", 0) for name in names]
    elif layer := LAYERS.get(op_type):
        dims = 0, *layer.dims(options).values()
        places = [(layer.weight, layer.zero_point, layer.scale, dims[-1])]
    for *keys, dim in places:
        codes, zero_point, scale = map(held.get, keys)
        if (
            codes is not None
            and codes.ndim
            and not codes.is_floating_point()
            and codes.itemsize < 8
        ):
            yield Quantised(codes, zero_point, scale, dim)


def width_names(op_type: str) -> tuple[str, ...]:
    return WIDTHS[LAYERS[op_type].form] if op_type in LAYERS else ()
