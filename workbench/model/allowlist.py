"""The names that a file may use besides those of the packages that the user trusts.

`NO_TRUST` holds what is safe in any file. `is_common` matches what the attributes of any package's
models are made of, which trust in any one package covers. Neither has anything that opens a file,
imports a module, evaluates text or looks an attribute up by name.
"""

import enum
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils import parametrize

from workbench import _torch
from workbench.catalog.head_selection import HeadSelection
from workbench.catalog.layer_config import LayerConfig
from workbench.catalog.registry import KINDS
from workbench.catalog.resized_attention import ResizedAttention
from workbench.conventions import HELPER_NAMES
from workbench.rows.names import importable_name
from workbench.rows.row import Row

_ACTIVATIONS = (
    "celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_softmax logsigmoid "
    "mish relu relu6 selu sigmoid silu softmax softmin softplus softshrink softsign tanh tanhshrink"
)
TORCH_LAYERS = [
    cls for cls in vars(nn.modules).values() if isinstance(cls, type) and issubclass(cls, nn.Module)
]
NO_TRUST: dict[str, Any] = {
    str(importable_name(value)): value
    for value in (
        *TORCH_LAYERS,
        NonDynamicallyQuantizableLinear,
        *(HeadSelection, LayerConfig, ResizedAttention),
        *(kind.cls for kind in KINDS.values()),
        *(getattr(F, name) for name in _ACTIVATIONS.split()),
        *(torch.relu, torch.sigmoid, torch.tanh),
        *(torch.channels_last, torch.channels_last_3d, torch.contiguous_format, torch.strided),
        parametrize.ParametrizationList,
        _torch.Orthogonal,
        _torch.OrthogonalMaps,
        _torch.SpectralNorm,
        _torch.WeightNorm,
    )
}
NO_TRUST |= {f"torch.nn.functional.{name}": getattr(F, name) for name in _ACTIVATIONS.split()}

_COMMON_PATTERNS = (
    # Layers, tensor functions, and what wraps or hooks a layer.
    r"torch(\.(nn|functional|linalg|fft|special|distributions|optim|amp|cuda\.amp)(\.\w+)*)?",
    r"torch\.(ao\.nn|ao\.quantization\.(observer|fake_quantize|qconfig))(\.\w+)+",
    r"torch\.(autograd\.grad_mode|utils\.(checkpoint|hooks|_contextlib))(\.\w+)+",
    r"torch\.utils\.data\.(dataset|dataloader|sampler|_utils\.collate)\.\w+",
    r"torch\.(Tensor|_tensor\.Tensor|_C\.(TensorBase|_nn|_linalg|_fft|_special))\.\w+",
    r"torch\.([A-Za-z0-9]*Tensor|Size|(_C\.)?Generator|device|dtype|_assert|autocast|no_grad)",
    r"torch\.(ops\.\w+\.\w+(\.\w+)?)",
    r"torch\.(fx\._symbolic_trace\.Tracer|_dynamo\.external_utils\.wrap_inline)",
    # NumPy's reductions, dtypes and random generators.
    r"numpy(\.(mean|median|sum|prod|std|var|a?min|a?max|ndarray|dtype))?",
    r"numpy\._?core\.multiarray\.(_reconstruct|scalar)",
    r"numpy\.random\.(_pickle\.\w+_ctor|bit_generator\.\w*SeedSequence|\w+\.(MT19937|PCG64))",
    # Plain data and arithmetic.
    r"builtins\.(bool|int|float|complex|str|bytes|list|tuple|dict|set|frozenset|slice|range)",
    r"builtins\.(object|None\.__class__|abs|all|any|len|max|min|pow|print|round|sorted|sum)",
    r"collections\.(Counter|OrderedDict|defaultdict|deque|abc\.[A-Z]\w+)",
    r"_?operator\.(i?(add|sub|mul|matmul|truediv|floordiv|mod|pow|xor|[lr]shift)|and_|or_|iand|ior)",
    r"_?operator\.(eq|ne|[lg][te]|is_|is_not|not_|abs|neg|pos|invert|[gs]etitem|itemgetter)",
    r"math(\.\w+)?|_?functools\.(partial|reduce)|argparse\.Namespace",
    r"pathlib(\._local)?\.\w*Path|logging\.(getLogger|Logger\.(debug|info|warning|error))",
    # Annotations and signatures, which PyG keeps and which wrapped functions carry.
    r"types\.(NoneType|MethodType|SimpleNamespace|GenericAlias|UnionType)|typing\._?[A-Z]\w*",
    r"inspect\.(_empty|_ParameterKind|Parameter|Signature)",
    *map(re.escape, HELPER_NAMES),
)
_COMMON = re.compile("|".join(_COMMON_PATTERNS))
# Members of the namespaces above that use files, or that lead to an object's inner workings.
_EXCLUDED = re.compile(r"from_file|save|load|load_tensor|to_folder|__(?!(call|class)__)\w+__")
_CONSTANTS = torch.dtype | torch.device | torch.layout | torch.memory_format | torch.qscheme
_GRAPH_LEAVES = fx.Node | enum.Enum | bool | int | float | complex | str | _CONSTANTS | None


def is_common(name: str) -> bool:
    """Whether trust in any package covers this dotted name. Nothing is imported."""
    package, _, rest = name.partition(".")
    if any(map(is_excluded, rest.split("."))):
        return False
    if _COMMON.fullmatch(name):
        return True
    if package == "torch":
        value = vars(torch).get(rest)
        is_operator = inspect.isbuiltin(value) and value.__module__ == "torch"
        return is_operator or rest in torch.functional.__all__ or isinstance(value, _CONSTANTS)
    value = vars(np).get(rest) if package == "numpy" else None
    return isinstance(value, np.ufunc) or value in np.sctypeDict.values()


def is_excluded(attribute: str) -> bool:
    """Whether a member of an allowed class or Python module still needs its package trusted."""
    return _EXCLUDED.fullmatch(attribute) is not None


def is_plain_node(
    owner: Row, op: str, target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> bool:
    """Whether a node of an fx graph only calls a row, a named function or a tensor's method.

    torch.fx pastes the parts of a node into source code and runs that, so any other node could
    run any code. `owner` is the row whose graph it is.
    """
    if not all(isinstance(key, str) and key.isidentifier() for key in kwargs):
        return False
    if not all(leaf is ... or isinstance(leaf, _GRAPH_LEAVES) for leaf in _leaves((args, kwargs))):
        return False
    if target is getattr:
        return len(args) == 2 and _is_tensor_member(args[1])
    if op == "call_function":
        return importable_name(target) is not None
    if op == "call_method":
        return _is_tensor_member(target)
    if not isinstance(target, str) or not re.fullmatch(r"\*{0,2}[\w./ -]+", target):
        return False
    if op in ("placeholder", "output"):
        return target.lstrip("*").isidentifier()
    *rows, last = target.split(".")
    for name in rows if op == "get_attr" else (*rows, last):
        if name not in owner.named:
            return False
        owner = owner.named[name]
    return not is_excluded(last)


def _is_tensor_member(name: Any) -> bool:
    return isinstance(name, str) and hasattr(Tensor, name) and not is_excluded(name)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, list | tuple | dict):
        for part in value.items() if isinstance(value, dict) else value:
            yield from _leaves(part)
    else:
        yield value
