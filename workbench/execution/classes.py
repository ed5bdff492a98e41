"""Targets that were text, and so are classes whatever the model's output looks like."""

from typing import Any, Self

from torch import Tensor

from workbench.errors import TableError
from workbench.model.nested import map_tensors

# These select or move samples, so their results are class codes too.
_KEEP_CLASSES = (
    Tensor.__getitem__,
    Tensor.__deepcopy__,
    Tensor.detach,
    Tensor.clone,
    Tensor.narrow,
    Tensor.to,
)


class ClassCodes(Tensor):
    """The integer codes of text classes, which remember how many classes the whole data has.

    Plain integers may be counts or ratings, which a model with one output regresses on. These
    have no order, so that would be meaningless.
    """

    classes: int

    @classmethod
    def of(cls, codes: Tensor, classes: int) -> Self:
        marked = codes.as_subclass(cls)
        marked.classes = classes
        return marked

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        plain_args, plain_kwargs = map_tensors(plain, (args, kwargs or {}))
        if func is Tensor.__deepcopy__:  # Its memo must stay the caller's own dict.
            plain_args = plain_args[0], args[1]
        result = func(*plain_args, **plain_kwargs)
        is_kept = func in _KEEP_CLASSES and isinstance(args[0], cls)
        return cls.of(result, args[0].classes) if is_kept else result


def plain(target: Any) -> Any:
    return target.as_subclass(Tensor) if isinstance(target, ClassCodes) else target


def require_outputs(target: Any, outputs: int) -> None:
    """Refuses text classes that a model with so many outputs for each target cannot tell apart."""
    if isinstance(target, ClassCodes) and target.classes > max(outputs, 2):
        raise TableError(
            f"The target is text with {target.classes} classes, but the model has {outputs} "
            f"output{'s' * (outputs != 1)}. Give its last layer {target.classes}, one for each "
            "class. To predict an amount, write the target as numbers."
        )
