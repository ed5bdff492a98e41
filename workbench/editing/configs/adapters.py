"""peft saves only a model's adapters, to be loaded onto the base model as that was."""

import math
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from workbench.editing.configs.libraries import bases_of
from workbench.editing.configs.outline import Aspect, Difference, differences, outline
from workbench.editing.metadata.writer import MetadataWriter
from workbench.editing.settings import Setting
from workbench.errors import describe_row
from workbench.model import save_guard
from workbench.rows.row import join

# What `update` puts into the config: a LoRA layer's rank and scale.
_DESCRIBED = re.compile(
    r".*\.lora_A\.[^.]+\.(out_features|out_channels|weight\.shape\[0\])"
    r"|.*\.lora_B\.[^.]+\.(in_features|in_channels|weight\.shape\[1\])"
    r"|.*\.(r|lora_alpha|scaling)"
)


def saves_adapters(module: nn.Module) -> bool:
    """Whether it is a `PeftModel`, or a transformers model after `add_adapter`."""
    cls: type = type(module)
    if vars(module).get("_hf_peft_config_loaded"):
        return ("transformers", "PreTrainedModel") in bases_of(cls)
    return ("peft", "PeftModel") in bases_of(cls)


class AdapterSnapshot:
    """A model with adapters, as it was before an edit."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self._outline = outline(module, adapters=True)
        self._weights = self._base_weights()

    def _base(self) -> nn.Module:
        base: nn.Module = getattr(self.module, "get_base_model", lambda: self.module)()
        return base

    def _base_weights(self) -> dict[str, tuple[nn.Parameter, int]]:
        """The weights that are not saved. The version of a tensor counts the writes into it."""
        return {
            name: (weight, 0 if weight.is_inference() else weight._version)
            for name, weight in self.module.named_parameters()
            if not self._is_adapters(name)
        }

    def _is_adapters(self, path: str) -> bool:
        return not self.module.peft_config.keys().isdisjoint(path.split("."))

    def update(self, path: str, amendments: MetadataWriter) -> None:
        live = outline(self.module, adapters=True)
        found = [d for d in differences(live, self._outline) if d.aspect is not Aspect.TRAINING]
        if found:
            for name, config in self.module.peft_config.items():
                settings = list(self._lora_settings(path, name, config))
                amendments.write(settings, is_read=False)
                changed = {f"config.{s.name}": s.value for s in settings if s.store is vars(config)}
                amendments.report(path, changed)
        reason = next(self._reasons(path, found), None)
        # The base model's old weights are gone, so only undo makes the checkpoint true again.
        if reason and save_guard.guarded_places(self.module) is None:
            reason += ", and only the adapters are saved"
            guard = save_guard.make_guard(self.module, reason, ())
            setting = Setting(path, vars(self.module), save_guard.METHOD, guard)
            amendments.write([setting], is_read=False)
            note = f"Only adapters are saved, not this edit, so {save_guard.METHOD} now refuses."
            amendments.notes.append(f"{note} Use wb.save, or merge_and_unload first.")

    def _reasons(self, path: str, found: list[Difference]) -> Iterator[str]:
        yield from (d.describe(path) for d in found if not self._is_described(d))
        for name, (weight, version) in self._base_weights().items():
            old, old_version = self._weights.get(name, (None, 0))
            if weight is not old or version != old_version:
                yield f"{describe_row(join(path, name).rpartition('.')[0])} has other weights"

    def _is_described(self, difference: Difference) -> bool:
        path, _, name, _, _ = difference
        part = self._outline.get(path)
        is_lora = self._is_adapters(path) or (part is not None and "lora_A" in part.children)
        return is_lora and bool(_DESCRIBED.fullmatch(join(path, name)))

    def _lora_settings(self, path: str, adapter: str, config: Any) -> Iterator[Setting]:
        """Each layer keeps its scale, so that its outputs stay, and alpha follows the rank."""
        ranks, alphas = {}, {}
        for name, layer in self._base().named_modules():
            store, down = vars(layer), layer._modules.get("lora_A")
            if down is None or adapter not in store.get("lora_alpha", ()):
                continue
            weight = getattr(down._modules.get(adapter), "weight", None)
            rank = store["r"][adapter] if weight is None else len(weight)
            alpha = store["scaling"][adapter] * (math.sqrt(rank) if config.use_rslora else rank)
            alpha = round(alpha) if math.isclose(alpha, round(alpha)) else alpha
            ranks[name], alphas[name] = rank, alpha
            for key, value in (("r", rank), ("lora_alpha", alpha)):
                if store[key][adapter] != value:
                    yield Setting(path, store, key, store[key] | {adapter: value})
        if ranks and config.peft_type == "LORA":
            yield from _by_pattern(path, config, "r", "rank_pattern", ranks)
            yield from _by_pattern(path, config, "lora_alpha", "alpha_pattern", alphas)


def _by_pattern(
    path: str, config: Any, key: str, pattern_key: str, values: dict[str, Any]
) -> Iterator[Setting]:
    """One value for all layers if they agree, or else the exceptions by the layers' paths."""
    store, distinct = vars(config), set(values.values())
    usual = distinct.pop() if len(distinct) == 1 else store[key]
    exceptions = {name: value for name, value in values.items() if value != usual}
    for name, value in ((key, usual), (pattern_key, exceptions)):
        if store[name] != value:
            yield Setting(path, store, name, value)
