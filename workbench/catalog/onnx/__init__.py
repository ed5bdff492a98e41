"""ONNX's operators as kinds. They need only torch, not the onnx package."""

from typing import Any

from workbench.catalog.onnx.operator import CLASSES


def __getattr__(name: str) -> Any:
    """Where pickle finds the operators' classes."""
    if name not in CLASSES:
        raise AttributeError(name)
    return CLASSES[name]
