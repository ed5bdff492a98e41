"""The words on the graph's boxes, in the manner of a paper's figure."""

import re
from typing import Any, cast

from torch import nn

from workbench.catalog.onnx.operator import Operator
from workbench.conventions import KERNEL_OPTIONS, STRIDE_OPTIONS, WIDTH_OPTIONS, layer_family
from workbench.rows.row import is_position
from workbench.widgets.protocol.graph import Family, GraphNode

_SYMBOLS = {"add": "+", "sum": "+", "sub": "\N{MINUS SIGN}", "mul": "×", "div": "÷"}
_SHORTER = {"scaled_dot_product_attention": "attention"}


def label(node: GraphNode, what: str, details: str = "") -> None:
    """Give a node its title, its family and its symbol, from the name of a class or a function."""
    # A kernel of 3×3 says already that there are two dimensions.
    short = re.sub(r"\dd$", "", what) if "×" in details else _SHORTER.get(what, what)
    node["title"] = f"{short} {details}".rstrip()
    if family := layer_family(what):
        node["family"] = cast(Family, family)
    if len(node["inputs"]) > 1 and (symbol := _SYMBOLS.get(what.lower())):
        node["symbol"] = symbol


def is_join(name: str) -> bool:
    """Whether a function combines tensors as equals, unlike a layer its weight."""
    return name in (*_SYMBOLS, "cat")


def class_name(module: nn.Module) -> str:
    return module.op_type if isinstance(module, Operator) else type(module).__name__


def last_name(path: str) -> str:
    """`conv1` or `layer1.0`. A position alone would say nothing."""
    parts = path.split(".")
    named = [at for at, part in enumerate(parts) if not is_position(part)]
    name = ".".join(parts[max(named, default=0) :])
    # An exporter names an ONNX node by its modules and its operator: `layer1/conv1/Conv`.
    return "/".join(name.split("/")[-3:-1]) or name


def sizes(module: nn.Module) -> str:
    """A layer's kernel, width and stride, as `3×3, 64, /2`."""
    options = module.attributes if isinstance(module, Operator) else vars(module)
    kernel, stride, width = (
        next(filter(None, (_size(options.get(name)) for name in names)), "")
        for names in (KERNEL_OPTIONS, STRIDE_OPTIONS, WIDTH_OPTIONS)
    )
    steps = set(stride.split("×"))
    stride = "" if steps <= {"", "1"} else steps.pop() if len(steps) == 1 else stride
    sign = "↑" if "Transpose" in class_name(module) else "/"
    return ", ".join(filter(None, (kernel, width, stride and sign + stride)))


def _size(value: Any) -> str:
    parts = value if isinstance(value, tuple | list) else (value,)
    return "×".join(map(str, parts)) if all(type(part) is int for part in parts) else ""
