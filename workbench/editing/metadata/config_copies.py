"""Gives an edited model its own copy of each config object that the edit changes.

A constructor keeps the very object that it is given. So a teacher and a student that are built
from one config share it with each other, and with whatever the user builds from it later.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from workbench import conventions
from workbench.catalog.layer_config import LayerConfig
from workbench.editing.configs.libraries import config_of, saves_adapters, sub_configs
from workbench.editing.settings import Setting, Store, configs_of, swaps
from workbench.model.writes import Swap, Write, perform

_ABSENT = object()


class ConfigCopies:
    """The values that a model's configs had before an edit.

    The edit writes into the config objects themselves. `separate` then moves the new values into
    copies, and gives the originals their old values back. `holders` are the modules of `root`
    whose configs the edit may change.
    """

    def __init__(self, root: nn.Module, holders: Iterable[nn.Module]) -> None:
        self._root = root
        self._saved: dict[int, tuple[Any, Store]] = {}
        for module in holders:
            for store, name in _references(module):
                self._remember(store[name])
        models = [m for m in _models_in(root) if any(True for _ in m.parameters())] if self else []
        # With several models in one module, only the one that the edit changed gets the copy.
        self._structures = {model: _structure(model) for model in models if len(models) > 1}

    def __bool__(self) -> bool:
        return bool(self._saved)

    def _remember(self, config: Any) -> None:
        if id(config) not in self._saved:
            self._saved[id(config)] = config, dict(vars(config))
            for part in sub_configs(config).values():
                self._remember(part)

    def separate(self, edited: nn.Module | None = None) -> None:
        """Copy the configs that have changed since the last call.

        They have changed for the sake of `edited`, or by default of the models whose layers or
        parameters have been replaced.
        """
        swapped = {key: Swap(vars(config), old) for key, (config, old) in self._saved.items()}
        if not (restoring := {key: swap for key, swap in swapped.items() if swap}):
            return
        copies: dict[int, Any] = {}

        def own(config: Any) -> Any:
            if id(config) not in copies:
                parts = {name: own(part) for name, part in sub_configs(config).items()}
                has_new_part = any(part is not vars(config)[name] for name, part in parts.items())
                if id(config) not in restoring and not has_new_part:
                    return config
                copies[id(config)] = copy.copy(config)
                vars(copies[id(config)]).update(parts)
            return copies[id(config)]

        bystanders = {module for model in self._unedited(edited) for module in model.modules()}
        settings = [
            Setting("", store, name, new)
            for module in self._root.modules()
            if module not in bystanders
            for store, name in _references(module)
            if (new := own(store[name])) is not store[name]
        ]
        carrying = (_CarryChanges(*self._saved[k], copies[k]) for k in copies.keys() & self._saved)
        perform([*restoring.values(), *swaps(settings), *carrying])
        for config in copies.values():
            self._remember(config)

    def _unedited(self, edited: nn.Module | None) -> list[nn.Module]:
        if edited is None:
            found = [model for model, old in self._structures.items() if _structure(model) == old]
        else:
            found = [model for model in self._structures if edited not in model.modules()]
        return found if len(found) < len(self._structures) else []


def unneeded_layer_configs(paths: Mapping[nn.Module, str]) -> Iterator[Setting]:
    """The settings that give layers the shared config back, where it has caught up with theirs."""
    for module, path in paths.items():
        for name, config in list(vars(module).items()):
            if type(config) is LayerConfig:
                own = (item for item in vars(config).items() if item[1] is not config.shared)
                if all(getattr(config.shared, key) == value for key, value in own):
                    yield Setting(path, vars(module), name, config.shared)


class _CarryChanges(Write):
    """Keeps what the user has set on a config, when undo or redo switches to the other object."""

    def __init__(self, original: Any, values: Store, duplicate: Any) -> None:
        self._source, self._target, self._seen = vars(original), vars(duplicate), values

    def __call__(self) -> None:
        for name, value in self._source.items():
            # A key in which the two differed belongs to the edit.
            if self._target.get(name, _ABSENT) is self._seen.get(name, _ABSENT):
                self._target[name] = value
        self._source, self._target, self._seen = self._target, self._source, dict(self._target)


def _references(module: nn.Module) -> Iterator[tuple[Store, str]]:
    """Each dict and key through which the module refers to a config."""
    yield from ((vars(module), name) for name in configs_of(module))
    if isinstance(adapters := vars(module).get(conventions.PEFT_CONFIGS), dict):
        yield from ((adapters, name) for name in adapters)


def _models_in(module: nn.Module) -> list[nn.Module]:
    """The outermost models of a library or, where there are none, modules that hold a config."""
    if _is_library_model(module):
        return [module]
    inner = [model for child in module.children() for model in _models_in(child)]
    return [module] if configs_of(module) and not any(map(_is_library_model, inner)) else inner


def _is_library_model(module: nn.Module) -> bool:
    return config_of(module) is not None or saves_adapters(module)


def _structure(model: nn.Module) -> list[object]:
    return [*model.modules(), *((id(p), p.numel()) for p in model.parameters() if not is_lazy(p))]
