"""The functional forms of the kinds. They take and return either tensors or NumPy arrays.

Examples:
    >>> wb.functional.maxpool1d(np.array([[1.0, 3.0, 2.0, 0.0]]), size=2)
    array([[3., 2.]])
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from workbench.catalog.registry import KINDS
from workbench.errors import TableError
from workbench.model.nested import map_tensors

_TENSOR_KEYS = ("weight", "bias")
# The arguments of a function's example, and the shape of its result.
_Example = tuple[str, tuple[int, ...]]
_MATRIX = "np.ones((2, 4))"
_SAME_SHAPE = _MATRIX, (2, 4)
_DOCSTRING = """Apply the functional form of `{name}` to a tensor or an array.

Args:
    x: The input.
    *args: Further arguments, in the order of torch's function or module.
    **options: Options under torch's names, or under the short ones that tables take.

Returns:
    A tensor if `x` is one, and otherwise an array.

Examples:
    >>> wb.functional.{name}({arguments}).shape
    {shape}
"""


def _form(
    name: str, function: Callable[..., Any], example: _Example = _SAME_SHAPE, tensors: int = 1
) -> Callable[..., Any]:
    """Wrap a torch function, of whose arguments the first `tensors` are tensors."""
    kind = KINDS.get(name)

    def option_name(key: str) -> str:
        try:
            return kind.option_name(key) if kind else key
        except TableError:
            return key  # The function may have options that the module lacks.

    def form(x: Any, /, *args: Any, **options: Any) -> Any:
        first = _tensor(x, None)
        inputs = [_tensor(arg, first) for arg in args[: tensors - 1]]
        named = {
            option_name(k): _tensor(v, first) if k in _TENSOR_KEYS else v
            for k, v in options.items()
        }
        result = function(first, *inputs, *args[tensors - 1 :], **named)
        return (
            result if isinstance(x, Tensor) else map_tensors(lambda t: t.numpy(force=True), result)
        )

    form.__name__ = form.__qualname__ = name
    form.__doc__ = _DOCSTRING.format(name=name, arguments=example[0], shape=example[1])
    return form


def _tensor(value: Any, like: Tensor | None) -> Any:
    if value is None or isinstance(value, Tensor):
        return value
    tensor = torch.from_numpy(np.array(value, order="C"))
    return tensor if like is None else tensor.to(like)


def _through_module(name: str, example: _Example) -> Callable[..., Any]:
    def run(x: Tensor, *args: Any, **options: Any) -> Any:
        kind = KINDS[name]
        with torch.device(x.device):
            module = kind.construct(kind.bind(args, options, {}))
        return module(x)

    return _form(name, run, example)


def _over_axis(name: str, function: Callable[..., Tensor]) -> Callable[..., Any]:
    def run(x: Tensor, dim: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
        return function(x, int(x.ndim not in (0, 1, 3)) if dim is None else dim, dtype=dtype)

    return _form(name, run)


def _pool(name: str, function: Callable[..., Any], options: str = "2") -> Callable[..., Any]:
    """A pooling function, whose name ends in its number of dimensions."""
    dimensions = int(name[-2])
    example = f"np.ones({(1, *[4] * dimensions)}), {options}", (1, *[2] * dimensions)
    return _form(name, function, example)


def _zscore(x: Tensor, mean: Any, std: Any, inplace: bool = False) -> Any:
    # The statistics take the input's precision, which a module's float32 buffers would not.
    like = x if x.is_floating_point() else x.float()
    return KINDS["zscore"].cls(_tensor(mean, like), _tensor(std, like), inplace)(x)


adaptavg1d = _pool("adaptavg1d", F.adaptive_avg_pool1d)
adaptavg2d = _pool("adaptavg2d", F.adaptive_avg_pool2d)
adaptavg3d = _pool("adaptavg3d", F.adaptive_avg_pool3d)
adaptmax1d = _pool("adaptmax1d", F.adaptive_max_pool1d)
adaptmax2d = _pool("adaptmax2d", F.adaptive_max_pool2d)
adaptmax3d = _pool("adaptmax3d", F.adaptive_max_pool3d)
avgpool1d = _pool("avgpool1d", F.avg_pool1d)
avgpool2d = _pool("avgpool2d", F.avg_pool2d)
avgpool3d = _pool("avgpool3d", F.avg_pool3d)
bilinear = _form(
    "bilinear", F.bilinear, (f"{_MATRIX}, {_MATRIX}, np.ones((3, 4, 4))", (2, 3)), tensors=4
)
celu = _form("celu", F.celu)
elu = _form("elu", F.elu)
flatten = _form("flatten", torch.flatten, (_MATRIX, (8,)))
fmaxpool2d = _pool("fmaxpool2d", F.fractional_max_pool2d, "2, output_size=2")
fmaxpool3d = _pool("fmaxpool3d", F.fractional_max_pool3d, "2, output_size=2")
fold = _form("fold", F.fold, ("np.ones((4, 4)), 4, 2, stride=2", (1, 4, 4)))
glu = _form("glu", F.glu, (_MATRIX, (2, 2)))
hardshrink = _form("hardshrink", F.hardshrink)
hardtanh = _form("hardtanh", F.hardtanh)
interpolate = _through_module("interpolate", ("np.ones((1, 1, 2)), size=4", (1, 1, 4)))
leakyrelu = _form("leakyrelu", F.leaky_relu)
linear = _form("linear", F.linear, (f"{_MATRIX}, np.ones((3, 4))", (2, 3)), tensors=3)
logsigmoid = _form("logsigmoid", F.logsigmoid)
logsoftmax = _over_axis("logsoftmax", F.log_softmax)
lppool1d = _pool("lppool1d", F.lp_pool1d, "2, 2")
lppool2d = _pool("lppool2d", F.lp_pool2d, "2, 2")
maxpool1d = _pool("maxpool1d", F.max_pool1d)
maxpool2d = _pool("maxpool2d", F.max_pool2d)
maxpool3d = _pool("maxpool3d", F.max_pool3d)
normalize = _form("normalize", F.normalize)
onehot = _through_module("onehot", ("np.array([0, 2]), 3", (2, 3)))
pad = _through_module("pad", (f"{_MATRIX}, (1, 1)", (2, 6)))
pairwise = _form("pairwise", F.pairwise_distance, (f"{_MATRIX}, {_MATRIX}", (2,)), tensors=2)
pdist = _form("pdist", F.pdist, (_MATRIX, (1,)))
prelu = _form("prelu", F.prelu, (f"{_MATRIX}, np.array([0.25])", (2, 4)), tensors=2)
randomcrop = _through_module("randomcrop", ("np.ones((1, 4, 4)), 2", (1, 2, 2)))
randomflip = _through_module("randomflip", ("np.ones((1, 4, 4))", (1, 4, 4)))
relu = _form("relu", F.relu)
relu6 = _form("relu6", F.relu6)
rrelu = _form("rrelu", F.rrelu)
selu = _form("selu", F.selu)
similar = _form("similar", F.cosine_similarity, (f"{_MATRIX}, {_MATRIX}", (2,)), tensors=2)
softmax = _over_axis("softmax", F.softmax)
softmin = _over_axis("softmin", F.softmin)
softplus = _form("softplus", F.softplus)
softshrink = _form("softshrink", F.softshrink)
softsign = _form("softsign", F.softsign)
tanhshrink = _form("tanhshrink", F.tanhshrink)
threshold = _form("threshold", F.threshold, (f"{_MATRIX}, 0.5, 0.0", (2, 4)))
unfold = _form("unfold", F.unfold, ("np.ones((1, 1, 4, 4)), 2", (1, 4, 9)))
zscore = _form("zscore", _zscore, (f"{_MATRIX}, 0.5, 2.0", (2, 4)))
