"""Finds the model around an edited part, as when a Workbench is opened on `model.bert`."""

import gc
from collections.abc import Callable
from weakref import WeakKeyDictionary, ref

from torch import nn

from workbench.editing.configs.adapters import saves_adapters
from workbench.editing.configs.libraries import bases_of, config_of

_LIBRARIES = {"transformers", "diffusers", "segmentation_models_pytorch", "timm", "peft"}
_OWNERS: WeakKeyDictionary[nn.Module, Callable[[], nn.Module | None]] = WeakKeyDictionary()


def saved_with(part: nn.Module) -> tuple[nn.Module, str]:
    """The outermost model with a config that holds the part, and the part's path in it.

    A module does not know its parents, so the heap is searched, once for each part of a library's.
    """
    if part not in _OWNERS:
        is_library_part = any(map(_is_library_class, set(map(type, part.modules()))))
        _OWNERS[part] = ref(_search(part)) if is_library_part else lambda: None
    owner = _OWNERS[part]()
    rows = () if owner is None else owner.named_modules()
    path = next((path for path, module in rows if module is part), None)
    return (part, "") if owner is None or path is None else (owner, path)


def _search(part: nn.Module) -> nn.Module:
    objects = gc.get_objects()
    classes = {c for c in set(map(type, objects)) if _is_library_class(c)}
    # One whose constructor has failed, or is still running in another thread, may be empty.
    modules = (each for each in objects if type(each) in classes and "_modules" in vars(each))
    owners = [m for m in modules if (config_of(m) or saves_adapters(m)) and part in m.modules()]
    return max(owners, key=lambda owner: len(list(owner.modules())), default=part)


def _is_library_class(cls: type) -> bool:
    is_module = issubclass(cls, nn.Module)
    return is_module and any(package in _LIBRARIES for package, _ in bases_of(cls))
