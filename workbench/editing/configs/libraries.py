"""How each library stores a model's config, and builds a model from it when it loads one."""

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

from workbench.editing.settings import DELETE, Setting
from workbench.model import save_guard
from workbench.rows.options import is_literal

# A config as plain values. A config within it is a dict.
Values = dict[str, Any]


class Config(ABC):
    """The config of one module that a library can save and load."""

    # The library's way of saving, for messages.
    saver = save_guard.METHOD

    def __init__(self, module: Any) -> None:
        self.module = module

    @abstractmethod
    def values(self) -> Values: ...

    @abstractmethod
    def construct(self, values: Values) -> nn.Module:
        """The module that loading would make from these values, before it reads the weights."""

    @abstractmethod
    def settings(self, path: str, values: Values, *, same_head: bool) -> Iterator[Setting]:
        """What stores these values. `same_head` says that classes have kept their meaning."""

    def repairs(self, path: str) -> Iterator[Setting]:
        """Further values that the library needs after an edit, though no constructor reads them."""
        return iter(())

    def objects(self) -> list[object]:
        """The config objects that it consists of and that other modules may share, own first."""
        return []

    def guarded_places(self) -> list[str] | None:
        return save_guard.guarded_places(self.module)

    def guard(self, path: str, reason: str, places: Iterable[str]) -> Setting:
        guard = save_guard.make_guard(self.module, reason, places)
        return Setting(path, vars(self.module), save_guard.METHOD, guard)

    def unguard(self, path: str) -> Setting:
        return Setting(path, vars(self.module), save_guard.METHOD, DELETE)


def _public(values: Mapping[str, Any]) -> Values:
    return {name: value for name, value in values.items() if not name.startswith("_")}


def _changed(old: Values, new: Values) -> Values:
    return {name: v for name, v in new.items() if v is not old.get(name) and v != old.get(name)}


def _implied_head_dim(values: Values) -> Values:
    """Decoders such as Qwen2 read this key if it is there, though their configs lack it."""
    keys = ("hidden_size", "num_attention_heads", "num_key_value_heads")
    if not all(type(values.get(key)) is int and values[key] for key in keys):
        return {}
    return {"head_dim": values["hidden_size"] // values["num_attention_heads"]}


class TransformersConfig(Config):
    """`model.config` of a transformers model."""

    def values(self) -> Values:
        return self._values(self.module.config)

    def _values(self, config: Any) -> Values:
        values = {k: v for k, v in _public(vars(config)).items() if is_literal(v)}
        values |= {name: self._values(part) for name, part in self._parts(config).items()}
        if values.pop("id2label", None) is not None:
            values["num_labels"] = config.num_labels
        values.pop("label2id", None)
        return _implied_head_dim(values) | values

    def _parts(self, config: Any) -> dict[str, Any]:
        return {name: part for name, part in vars(config).items() if is_transformers_config(part)}

    def repairs(self, path: str) -> Iterator[Setting]:
        # `generate` gives T5's cache as many layers as the encoder has, unless this key is there.
        store = vars(self.module.config)
        if store.get("is_encoder_decoder") and {"num_layers", "num_decoder_layers"} <= store.keys():
            count, cached = store["num_decoder_layers"], store.get("decoder_layers")
            if count != cached and (cached or count > store["num_layers"]):
                yield Setting(path, store, "decoder_layers", count)

    def objects(self) -> list[object]:
        found = [self.module.config]
        for config in found:
            found += self._parts(config).values()
        return found

    def construct(self, values: Values) -> nn.Module:
        live = self.module.config
        config = copy.deepcopy(live)
        for _, store, name, value in list(self._settings("", config, values, same_head=False)):
            store[name] = value
        # Loading runs the config's constructor, which checks some values and derives others.
        config = type(config).from_dict(config.to_dict())
        config._attn_implementation = "eager"
        model: nn.Module = type(self.module)(config)
        return model

    def settings(self, path: str, values: Values, *, same_head: bool) -> Iterator[Setting]:
        return self._settings(path, self.module.config, values, same_head=same_head)

    def _settings(
        self, path: str, config: Any, values: Values, *, same_head: bool
    ) -> Iterator[Setting]:
        parts, store = self._parts(config), vars(config)
        old = self._values(config) | ({} if "head_dim" in store else _implied_head_dim(values))
        for name, value in _changed(old, values).items():
            if name in parts:
                yield from self._settings(path, parts[name], value, same_head=same_head)
            elif name == "num_labels":
                known = config.id2label if same_head else {}
                labels = {number: known.get(number, f"LABEL_{number}") for number in range(value)}
                yield Setting(path, store, "id2label", labels)
                yield Setting(path, store, "label2id", {v: k for k, v in labels.items()})
                if config.problem_type and 1 in (value, config.num_labels):
                    yield Setting(path, store, "problem_type", None)  # The next loss chooses it.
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
            defaults = [name for name in old.get("_use_default_values", ()) if name not in changed]
            new = type(old)({**old, **changed, "_use_default_values": defaults})
            yield Setting(path, vars(self.module), "_internal_dict", new)


class HubMixinConfig(Config):
    """The constructor's arguments, as huggingface_hub's `PyTorchModelHubMixin` records them."""

    def values(self) -> Values:
        stored: Any = self.module._hub_mixin_config or {}
        return _public(stored if isinstance(stored, dict) else asdict(stored))

    def construct(self, values: Values) -> nn.Module:
        # The constructor is the user's own. On the meta device it cannot load a pretrained part.
        with torch.device("meta"):
            return self._call_constructor(values)

    def _call_constructor(self, values: Values) -> nn.Module:
        cls, stored = type(self.module), self.module._hub_mixin_config
        parameters, values = inspect.signature(cls.__init__).parameters, copy.deepcopy(values)
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        arguments = {k: v for k, v in values.items() if takes_all or k in parameters}
        if "config" in parameters:
            is_record = is_dataclass(stored) and not isinstance(stored, type)
            arguments["config"] = replace(stored, **values) if is_record else values
        model: nn.Module = cls(**arguments)
        return model

    def settings(self, path: str, values: Values, *, same_head: bool) -> Iterator[Setting]:
        stored, changed = self.module._hub_mixin_config, _changed(self.values(), values)
        if is_dataclass(stored):
            yield from (Setting(path, vars(stored), *item) for item in changed.items())
        elif changed:
            yield Setting(path, vars(self.module), "_hub_mixin_config", stored | changed)


class SmpConfig(HubMixinConfig):
    """That of segmentation_models_pytorch, whose constructors download weights by default."""

    def construct(self, values: Values) -> nn.Module:
        return self._call_constructor(values | {"encoder_weights": None})


class TimmConfig(Config):
    """The arguments of `timm.create_model`, which `save_for_hf` and `push_to_hf_hub` write."""

    saver = "timm's save_for_hf"
    ARGUMENTS = "_model_args"
    # It reads these from the model's own attributes.
    _ATTRIBUTES = ("num_classes", "in_chans")

    def values(self) -> Values:
        own = {k: v for k, v in vars(self.module).items() if k in self._ATTRIBUTES}
        takes_depth = "depth" in inspect.signature(type(self.module)).parameters
        return ({"depth": None} if takes_depth else {}) | self._arguments() | own

    def _arguments(self) -> Values:
        return {k: v for k, v in vars(self.module)[self.ARGUMENTS].items() if k.isidentifier()}

    def construct(self, values: Values) -> nn.Module:
        source = dict(self.module.pretrained_cfg)
        create = sys.modules["timm"].create_model
        model: nn.Module = create(source["architecture"], pretrained_cfg=source, **values)
        return model

    def settings(self, path: str, values: Values, *, same_head: bool) -> Iterator[Setting]:
        store, changed = vars(self.module), _changed(self.values(), values)
        yield from (Setting(path, store, k, v) for k, v in changed.items() if k in store)
        if changed:
            yield Setting(path, store, self.ARGUMENTS, store[self.ARGUMENTS] | changed)

    def guarded_places(self) -> list[str] | None:
        stored = vars(self.module)[self.ARGUMENTS]
        return next((sorted(v) for k, v in stored.items() if not k.isidentifier()), None)

    def guard(self, path: str, reason: str, places: Iterable[str]) -> Setting:
        """Saving is no method here. It refuses an argument that is no JSON, and quotes its name."""
        message = f"timm cannot build this edited model again: {reason}. {save_guard.ADVICE}"
        arguments = self._arguments() | {message: set(places)}
        return Setting(path, vars(self.module), self.ARGUMENTS, arguments)

    def unguard(self, path: str) -> Setting:
        return Setting(path, vars(self.module), self.ARGUMENTS, self._arguments())


# By the package and the name of a base class, so that no library has to be imported.
_CONFIGS: dict[tuple[str, str], type[Config]] = {
    ("transformers", "PreTrainedModel"): TransformersConfig,
    ("diffusers", "ModelMixin"): DiffusersConfig,
    ("segmentation_models_pytorch", "SMPHubMixin"): SmpConfig,
    ("huggingface_hub", "ModelHubMixin"): HubMixinConfig,
}


@lru_cache(maxsize=1024)
def bases_of(cls: type) -> tuple[tuple[str, str], ...]:
    return tuple((str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__)


@lru_cache(maxsize=1024)
def _config_class(cls: type) -> type[Config] | None:
    return next((_CONFIGS[base] for base in bases_of(cls) if base in _CONFIGS), None)


def config_of(module: nn.Module) -> Config | None:
    cls: type = type(module)
    if found := _config_class(cls):
        is_bare = found is DiffusersConfig and "_internal_dict" not in vars(module)
        return None if is_bare else found(module)
    store = vars(module)
    is_timm = TimmConfig.ARGUMENTS in store and "num_classes" in store and "timm" in sys.modules
    return TimmConfig(module) if is_timm else None


def is_transformers_config(value: Any) -> bool:
    """Whether it is a transformers config, which all the layers of one model refer to."""
    cls: type = type(value)
    return not {("transformers", f"Pre{t}rainedConfig") for t in "Tt"}.isdisjoint(bases_of(cls))
