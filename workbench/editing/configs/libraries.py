"""How each library stores a model's config, and constructs a model from it when loading."""

import copy
import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, is_dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from workbench import conventions
from workbench.editing.settings import DELETE, Setting
from workbench.model import save_guard
from workbench.rows.options import is_literal

# A config as plain values. A nested config is a dict.
Values = dict[str, Any]


class Config(ABC):
    """Reads and writes the config of one model. There is a subclass for each library."""

    # The name of the library's way of saving, for messages.
    save_method = save_guard.METHOD

    def __init__(self, module: Any) -> None:
        self.module = module

    @abstractmethod
    def values(self) -> Values:
        """The config as it is now."""

    @abstractmethod
    def construct(self, values: Values) -> nn.Module:
        """The module that loading would construct from these values, before reading weights."""

    @abstractmethod
    def settings(self, path: str, values: Values, *, same_head: bool) -> Iterator[Setting]:
        """The settings that store these values. With `same_head`, class labels are kept."""

    def extra_settings(self, path: str) -> Iterator[Setting]:
        """Further values that the library needs after an edit, though no constructor reads them."""
        return iter(())

    def objects(self) -> list[object]:
        """The config object and those inside it, if other modules may refer to them too."""
        return []

    def guarded_places(self) -> list[str] | None:
        """Where the model differs from its config if saving is blocked, and otherwise None."""
        return save_guard.guarded_places(self.module)

    def guard(self, path: str, reason: str, places: Iterable[str]) -> Setting:
        """The setting that makes saving raise an error which gives `reason`."""
        guard = save_guard.make_guard(self.module, reason, places)
        return Setting(path, vars(self.module), save_guard.METHOD, guard)

    def unguard(self, path: str) -> Setting:
        """The setting that allows saving again."""
        return Setting(path, vars(self.module), save_guard.METHOD, DELETE)


def _public(values: Mapping[str, Any]) -> Values:
    return {name: value for name, value in values.items() if not name.startswith("_")}


def _changed(old: Values, new: Values) -> Values:
    return {name: v for name, v in new.items() if v is not old.get(name) and v != old.get(name)}


def _implied_head_dim(values: Values) -> Values:
    """Decoders such as Qwen2 read `head_dim` if it is there, although their configs lack it."""
    width, heads, key_heads = map(values.get, conventions.HEAD_DIM_SOURCES)
    if isinstance(width, int) and isinstance(heads, int) and heads and isinstance(key_heads, int):
        return {conventions.HEAD_DIM_KEY: width // heads}
    return {}


class TransformersConfig(Config):
    """`model.config` of a transformers model."""

    def values(self) -> Values:
        return self._values(self.module.config)

    def _values(self, config: Any) -> Values:
        values = {k: v for k, v in _public(vars(config)).items() if is_literal(v)}
        values |= {name: self._values(part) for name, part in sub_configs(config).items()}
        if (labels := values.pop(conventions.LABEL_NAMES, None)) is not None:
            values[conventions.LABEL_COUNT] = len(labels)
        values.pop(conventions.LABEL_NUMBERS, None)
        return _implied_head_dim(values) | values

    def extra_settings(self, path: str) -> Iterator[Setting]:
        # `generate` gives T5's cache as many layers as the encoder has, unless this key is there.
        store = vars(self.module.config)
        encoder, decoder, cached = map(store.get, conventions.T5_LAYER_COUNTS)
        if not (store.get(conventions.IS_ENCODER_DECODER) and encoder and decoder):
            return
        if decoder != cached and (cached or decoder > encoder):
            yield Setting(path, store, conventions.T5_LAYER_COUNTS[-1], decoder)

    def objects(self) -> list[object]:
        found = [self.module.config]
        for config in found:
            found += sub_configs(config).values()
        return found

    def construct(self, values: Values) -> nn.Module:
        live = self.module.config
        config = copy.deepcopy(live)
        for _, store, name, value in list(self._settings("", config, values, same_head=False)):
            store[name] = value
        # Loading runs the config's constructor, which checks some values and derives others.
        config = type(config).from_dict(config.to_dict())
        setattr(config, conventions.ATTENTION_IMPLEMENTATION, "eager")
        model: nn.Module = type(self.module)(config)
        return model

    def settings(self, path: str, values: Values, *, same_head: bool) -> Iterator[Setting]:
        return self._settings(path, self.module.config, values, same_head=same_head)

    def _settings(
        self, path: str, config: Any, values: Values, *, same_head: bool
    ) -> Iterator[Setting]:
        parts, store = sub_configs(config), vars(config)
        implied = {} if conventions.HEAD_DIM_KEY in store else _implied_head_dim(values)
        old = self._values(config) | implied
        for name, value in _changed(old, values).items():
            if name in parts:
                yield from self._settings(path, parts[name], value, same_head=same_head)
            elif name == conventions.LABEL_COUNT:
                known = store[conventions.LABEL_NAMES] if same_head else {}
                labels = {number: known.get(number, f"LABEL_{number}") for number in range(value)}
                yield Setting(path, store, conventions.LABEL_NAMES, labels)
                numbers = {label: number for number, label in labels.items()}
                yield Setting(path, store, conventions.LABEL_NUMBERS, numbers)
                if store.get(conventions.PROBLEM_TYPE) and 1 in (value, old[name]):
                    # It switches between regression and classes. The next loss sets it again.
                    yield Setting(path, store, conventions.PROBLEM_TYPE, None)
            else:
                yield Setting(path, store, name, value)


class DiffusersConfig(Config):
    """The constructor's arguments, which a diffusers model keeps in a frozen dict."""

    def values(self) -> Values:
        return _public(self.module.config)

    def construct(self, values: Values) -> nn.Module:
        model: nn.Module = type(self.module).from_config(copy.deepcopy(values))
        return model

    def settings(self, path: str, values: Values, *, same_head: bool) -> Iterator[Setting]:
        old = self.module.config
        if changed := _changed(old, values):
            # `from_config` ignores the values that are listed as defaults.
            defaults = [n for n in old.get(conventions.DIFFUSERS_DEFAULTS, ()) if n not in changed]
            new = type(old)({**old, **changed, conventions.DIFFUSERS_DEFAULTS: defaults})
            yield Setting(path, vars(self.module), conventions.DIFFUSERS_CONFIG, new)


class HubMixinConfig(Config):
    """The constructor's arguments, as huggingface_hub's `PyTorchModelHubMixin` records them."""

    @property
    def _stored(self) -> Any:
        return getattr(self.module, conventions.HUB_CONFIG)

    def values(self) -> Values:
        stored = self._stored or {}
        return _public(stored if isinstance(stored, dict) else asdict(stored))

    def construct(self, values: Values) -> nn.Module:
        # The constructor is the user's own. On the meta device it cannot load a pretrained part.
        with torch.device("meta"):
            return self._call_constructor(values)

    def _call_constructor(self, values: Values) -> nn.Module:
        cls, stored = type(self.module), self._stored
        parameters, values = inspect.signature(cls.__init__).parameters, copy.deepcopy(values)
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        arguments = {k: v for k, v in values.items() if takes_all or k in parameters}
        if conventions.CONFIG in parameters:
            is_record = is_dataclass(stored) and not isinstance(stored, type)
            arguments[conventions.CONFIG] = replace(stored, **values) if is_record else values
        model: nn.Module = cls(**arguments)
        return model

    def settings(self, path: str, values: Values, *, same_head: bool) -> Iterator[Setting]:
        stored, changed = self._stored, _changed(self.values(), values)
        if is_dataclass(stored):
            yield from (Setting(path, vars(stored), *item) for item in changed.items())
        elif changed:
            yield Setting(path, vars(self.module), conventions.HUB_CONFIG, stored | changed)


class SmpConfig(HubMixinConfig):
    """The same for segmentation_models_pytorch, whose constructors download weights by default."""

    def construct(self, values: Values) -> nn.Module:
        return self._call_constructor(values | {conventions.SMP_WEIGHTS: None})


class TimmConfig(Config):
    """The arguments of `timm.create_model`, which `save_for_hf` and `push_to_hf_hub` write."""

    save_method = "timm's save_for_hf"

    def values(self) -> Values:
        own = {k: v for k, v in vars(self.module).items() if k in conventions.TIMM_ATTRIBUTES}
        parameters = inspect.signature(type(self.module)).parameters
        depth = dict.fromkeys(filter(conventions.DEPTH_KEY.fullmatch, parameters))
        return depth | self._arguments() | own

    @property
    def _stored(self) -> Any:
        return vars(self.module)[conventions.TIMM_ARGUMENTS]

    def _arguments(self) -> Values:
        """The stored arguments without the one that `guard` adds."""
        return {name: value for name, value in self._stored.items() if name.isidentifier()}

    def _storing(self, path: str, arguments: Values) -> Setting:
        return Setting(path, vars(self.module), conventions.TIMM_ARGUMENTS, arguments)

    def construct(self, values: Values) -> nn.Module:
        source = dict(getattr(self.module, conventions.TIMM_SOURCE))
        name = source[conventions.TIMM_ARCHITECTURE]
        model: nn.Module = sys.modules["timm"].create_model(name, pretrained_cfg=source, **values)
        return model

    def settings(self, path: str, values: Values, *, same_head: bool) -> Iterator[Setting]:
        store, changed = vars(self.module), _changed(self.values(), values)
        yield from (Setting(path, store, k, v) for k, v in changed.items() if k in store)
        if changed:
            yield self._storing(path, self._stored | changed)

    def guarded_places(self) -> list[str] | None:
        return next((sorted(v) for k, v in self._stored.items() if not k.isidentifier()), None)

    def guard(self, path: str, reason: str, places: Iterable[str]) -> Setting:
        """timm saves with a function, which refuses an argument that is not JSON and names it."""
        message = f"timm cannot build this edited model again: {reason}. {save_guard.ADVICE}"
        return self._storing(path, self._arguments() | {message: set(places)})

    def unguard(self, path: str) -> Setting:
        return self._storing(path, self._arguments())


_CONFIGS: dict[conventions.ClassName, type[Config]] = {
    conventions.TRANSFORMERS_MODEL: TransformersConfig,
    conventions.DIFFUSERS_MODEL: DiffusersConfig,
    conventions.SMP_MODEL: SmpConfig,
    conventions.HUB_MODEL: HubMixinConfig,
}


@lru_cache(maxsize=1024)
def _config_class(cls: type) -> type[Config] | None:
    return next((_CONFIGS[b] for b in conventions.base_classes(cls) if b in _CONFIGS), None)


def config_of(module: nn.Module) -> Config | None:
    """The module's config, if it is a model that one of the known libraries can save."""
    cls: type = type(module)
    store = vars(module)
    if found := _config_class(cls):
        is_bare = found is DiffusersConfig and conventions.DIFFUSERS_CONFIG not in store
        return None if is_bare else found(module)
    is_timm = conventions.TIMM_ARGUMENTS in store and conventions.TIMM_CLASSES in store
    return TimmConfig(module) if is_timm and "timm" in sys.modules else None


def saves_adapters(module: nn.Module) -> bool:
    """Whether it is a `PeftModel`, or a transformers model after `add_adapter`."""
    if vars(module).get(conventions.TRANSFORMERS_HAS_ADAPTERS):
        return conventions.is_instance(module, conventions.TRANSFORMERS_MODEL)
    return conventions.is_instance(module, conventions.PEFT_MODEL)


def is_transformers_config(value: Any) -> bool:
    """Whether it is a transformers config, which all the layers of one model refer to."""
    return conventions.is_instance(value, *conventions.TRANSFORMERS_CONFIGS)


def sub_configs(config: Any) -> dict[str, Any]:
    """The transformers configs inside a config, such as `text_config`, by name."""
    return {name: part for name, part in vars(config).items() if is_transformers_config(part)}
