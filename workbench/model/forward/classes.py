"""The class that a module has with some edits of its `forward`."""

import inspect
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

from torch import nn

from workbench.catalog import edited_classes
from workbench.catalog.edited_classes import BASE, EDITS
from workbench.errors import TableError, first_line
from workbench.model.dynamic_classes import static_class
from workbench.model.forward.edits import OPTION, Edits, called_children, from_option, to_option
from workbench.model.forward.methods import edited_methods

# Layers with the same edits share a class, so that torch.compile reuses its work.
_CLASSES: WeakValueDictionary[Any, type[nn.Module]] = WeakValueDictionary()


def edits_of(module: nn.Module) -> Edits:
    return from_option(getattr(type(module), EDITS, None))


def class_with(module: nn.Module, edits: Edits, like: nn.Module | None = None) -> type[nn.Module]:
    """The class that gives a module these edits, and no others.

    If `like` has them already, its class is taken, which needs no source.
    """
    cls, base = type(module), static_class(module)
    if edits == edits_of(module):
        return cls
    if like is not None and static_class(like) is base and edits_of(like) == edits and edits:
        wanted = next(each for each in type(like).__mro__ if BASE in vars(each))
    else:
        wanted = _subclass(base, edits) if edits else base
    if vars(cls).get(BASE, cls) is base:
        return wanted
    # A parametrized module has a class of its own, which holds the properties of its tensors.
    return type(cls.__name__, (wanted,), dict(vars(cls)))


def _subclass(base: type[nn.Module], edits: Edits) -> type[nn.Module]:
    if taken := sorted(filter(lambda name: hasattr(base, name), called_children(edits))):
        raise TableError(f"A child cannot be named {taken[0]!r}: {base.__name__} uses that name.")
    methods = edited_methods(base, edits)
    # A notebook may define a helper again, and autoreload swaps a function's code.
    key = base, edits, *(method.original.layers[-1].__code__ for method in methods)
    if (cls := _CLASSES.get(key)) is None:
        parts = [(each.name, each.text, *each.original, each.variables) for each in methods]
        try:
            cls = edited_classes.subclass(base, to_option(edits), parts, _runtime_source())
        except SyntaxError as error:
            cause = f"Python does not allow its {OPTION} in that place: {error.msg}."
            raise TableError(cause) from error
        except Exception as error:  # From its metaclass, or its `__init_subclass__`.
            cause = f"An edited forward needs a subclass, which {base.__name__} refuses"
            raise TableError(f"{cause}: {first_line(error)}") from error
        _CLASSES[key] = cls
    return cls


@cache
def _runtime_source() -> str:
    return inspect.getsource(edited_classes)
