"""The class that a module has with some edits of its `forward`."""

import inspect
from functools import cache
from types import MethodType
from typing import Any
from weakref import WeakValueDictionary

from torch import nn

from workbench.catalog import edited_classes
from workbench.catalog.edited_classes import BASE, EDITS, METHODS, layers
from workbench.errors import TableError, first_line
from workbench.model.dynamic_classes import static_class
from workbench.model.forward.edits import OPTION, Edits, called_children, from_option, to_option
from workbench.model.forward.methods import edited_methods
from workbench.model.writes import SetClass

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


def edited_members(module: nn.Module) -> dict[str, Any]:
    """The methods that edits have given the module's class, by name."""
    cls = type(module)
    return {name: getattr(cls, name) for name in getattr(cls, METHODS, ())}


class SetEditedClass(SetClass):
    """Changes a module's class to one with other edits.

    The methods that the module has stored follow, such as the `forward` that accelerate's hooks
    call. Code may store them at any time, so they are looked for whenever the write is made.
    """

    def __call__(self) -> None:
        module = self._module
        names = {*getattr(type(module), METHODS, ()), *getattr(self._cls, METHODS, ())}
        wrapper = getattr(vars(module).get("forward"), "__func__", None)
        if "forward" in names and type(module).forward in layers(wrapper, "forward")[1:]:
            raise TableError(
                f"Other code has wrapped the forward of a {type(module).__name__}, as mixed "
                "precision does, and would go on calling the present one. Unwrap the model first."
            )
        methods = {id(getattr(type(module), name, None)): name for name in names}
        super().__call__()
        for key, value in vars(module).items():
            if isinstance(value, MethodType) and value.__self__ is module:
                function = getattr(type(module), methods.get(id(value.__func__), ""), None)
                vars(module)[key] = MethodType(function, module) if function else value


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
