"""The kinds' functional forms: tensor in, tensor out; array in, array out.

Positional options follow torch's function. Named ones also take ktorch's keys.

>>> maxpool1d(np.array([[1.0, 3.0, 2.0, 0.0]]), size=2)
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


def _form(name: str, function: Callable[..., Any], tensors: int = 1) -> Callable[..., Any]:
    """`tensors` is how many of the first arguments are tensors."""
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
    form.__doc__ = f"The functional form of `{name}`, for tensors or arrays."
    return form


def _tensor(value: Any, like: Tensor | None) -> Any:
    if value is None or isinstance(value, Tensor):
        return value
    tensor = torch.from_numpy(np.array(value, order="C"))
    return tensor if like is None else tensor.to(like)


def _through_module(name: str) -> Callable[..., Any]:
    def run(x: Tensor, *args: Any, **options: Any) -> Any:
        kind = KINDS[name]
        with torch.device(x.device):
            module = kind.construct(kind.bind(args, options, {}))
        return module(x)

    return _form(name, run)


def _over_axis(name: str, function: Callable[..., Tensor]) -> Callable[..., Any]:
    def run(x: Tensor, dim: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
        return function(x, int(x.ndim not in (0, 1, 3)) if dim is None else dim, dtype=dtype)

    return _form(name, run)


def _zscore(x: Tensor, mean: Any, std: Any, inplace: bool = False) -> Any:
    # The statistics take the input's precision, which a module's float32 buffers would not.
    like = x if x.is_floating_point() else x.float()
    return KINDS["zscore"].cls(_tensor(mean, like), _tensor(std, like), inplace)(x)


adaptavg1d = _form("adaptavg1d", F.adaptive_avg_pool1d)
adaptavg2d = _form("adaptavg2d", F.adaptive_avg_pool2d)
adaptavg3d = _form("adaptavg3d", F.adaptive_avg_pool3d)
adaptmax1d = _form("adaptmax1d", F.adaptive_max_pool1d)
adaptmax2d = _form("adaptmax2d", F.adaptive_max_pool2d)
adaptmax3d = _form("adaptmax3d", F.adaptive_max_pool3d)
avgpool1d = _form("avgpool1d", F.avg_pool1d)
avgpool2d = _form("avgpool2d", F.avg_pool2d)
avgpool3d = _form("avgpool3d", F.avg_pool3d)
bilinear = _form("bilinear", F.bilinear, tensors=4)
celu = _form("celu", F.celu)
elu = _form("elu", F.elu)
flatten = _form("flatten", torch.flatten)
fmaxpool2d = _form("fmaxpool2d", F.fractional_max_pool2d)
fmaxpool3d = _form("fmaxpool3d", F.fractional_max_pool3d)
fold = _form("fold", F.fold)
glu = _form("glu", F.glu)
hardshrink = _form("hardshrink", F.hardshrink)
hardtanh = _form("hardtanh", F.hardtanh)
interpolate = _through_module("interpolate")
leakyrelu = _form("leakyrelu", F.leaky_relu)
linear = _form("linear", F.linear, tensors=3)
logsigmoid = _form("logsigmoid", F.logsigmoid)
logsoftmax = _over_axis("logsoftmax", F.log_softmax)
lppool1d = _form("lppool1d", F.lp_pool1d)
lppool2d = _form("lppool2d", F.lp_pool2d)
maxpool1d = _form("maxpool1d", F.max_pool1d)
maxpool2d = _form("maxpool2d", F.max_pool2d)
maxpool3d = _form("maxpool3d", F.max_pool3d)
normalize = _form("normalize", F.normalize)
onehot = _through_module("onehot")
pad = _through_module("pad")
pairwise = _form("pairwise", F.pairwise_distance, tensors=2)
pdist = _form("pdist", F.pdist)
prelu = _form("prelu", F.prelu, tensors=2)
randomcrop = _through_module("randomcrop")
randomflip = _through_module("randomflip")
relu = _form("relu", F.relu)
relu6 = _form("relu6", F.relu6)
rrelu = _form("rrelu", F.rrelu)
selu = _form("selu", F.selu)
similar = _form("similar", F.cosine_similarity, tensors=2)
softmax = _over_axis("softmax", F.softmax)
softmin = _over_axis("softmin", F.softmin)
softplus = _form("softplus", F.softplus)
softshrink = _form("softshrink", F.softshrink)
softsign = _form("softsign", F.softsign)
tanhshrink = _form("tanhshrink", F.tanhshrink)
threshold = _form("threshold", F.threshold)
unfold = _form("unfold", F.unfold)
zscore = _form("zscore", _zscore)
