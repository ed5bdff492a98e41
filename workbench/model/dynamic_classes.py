"""Modules whose class is created at run time: parametrized, fx graph and edited modules."""

from typing import Any

import torch
from torch import fx, nn
from torch.nn.utils import parametrizations, parametrize

from workbench import _torch
from workbench.catalog.edited_classes import BASE
from workbench.catalog.restoring import register_outputs
from workbench.conventions import RECORDABLE_OUTPUTS


def static_class(module: nn.Module) -> type[nn.Module]:
    """The module's class without the subclass that was created at run time, if any."""
    cls = type(module)
    if "parametrizations" in module._modules:
        cls = parametrize.type_before_parametrizations(module)
    while cls.__qualname__.endswith("GraphModuleImpl"):
        cls = cls.__bases__[0]
    base: type[nn.Module] = cls.__dict__.get(BASE, cls)
    return base


def instantiate(cls: type[nn.Module]) -> nn.Module:
    """An empty module of this class, without calling its constructor."""
    module = cls.__new__(cls) if issubclass(cls, fx.GraphModule) else object.__new__(cls)
    vars(module).update(vars(nn.Module()))
    return module


def restore_dynamic_class(module: nn.Module) -> None:
    """Create a restored module's run-time class, once it has its attributes and children."""
    if isinstance(module, fx.GraphModule):
        module.graph = module._graph
    if records_outputs(module):
        register_outputs(module)
    chains = module._modules.get("parametrizations")
    if isinstance(chains, nn.ModuleDict) and parametrize.is_parametrized(module):
        _torch.inject_parametrized_class(module)
        for name, chain in chains.items():
            _torch.inject_parametrized_property(module, name)
            if any(type(part) is _torch.WeightNorm for part in chain.children()):
                _accept_old_weight_norm_keys(module, name)


def records_outputs(module: nn.Module) -> bool:
    """Whether it is a transformers model whose constructor registers what it can record."""
    return bool(getattr(type(module), RECORDABLE_OUTPUTS, None))


def is_added_by_torch(hook: Any) -> bool:
    """Whether torch registers this hook again by itself, for a lazy module or weight norm."""
    name = getattr(getattr(hook, "hook", hook), "__qualname__", "")
    return name.startswith(("LazyModuleMixin.", "weight_norm.<locals>."))


def _accept_old_weight_norm_keys(module: nn.Module, name: str) -> None:
    """Add torch's hook for old checkpoints. It is a closure that only `weight_norm` can make."""
    donor = nn.Module()
    donor.register_parameter(name, nn.Parameter(torch.ones(1, 1)))
    parametrizations.weight_norm(donor, name)
    module._load_state_dict_pre_hooks.update(donor._load_state_dict_pre_hooks)
