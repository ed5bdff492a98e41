"""Works out which calls added a module's parametrizations, pruning and hook-based norms."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from workbench import _torch
from workbench.errors import TableError
from workbench.execution.isolation import isolate
from workbench.model.dynamic_classes import static_class


@dataclass(frozen=True)
class Wrapper:
    """One such call: `function(module, name, parametrization, **options)`."""

    function: Callable[..., Any]
    name: str
    options: dict[str, Any] = field(default_factory=dict)
    parametrization: nn.Module | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments that differ from their defaults."""
        defaults = inspect.signature(self.function).parameters
        given = {"name": self.name} if self.parametrization is None else {}
        return {k: v for k, v in (given | self.options).items() if v != defaults[k].default}


def unwrapped(module: nn.Module) -> tuple[nn.Module, list[Wrapper]]:
    """A shallow copy of the module as it was before it was wrapped, and the calls that did so."""
    is_parametrized = parametrize.is_parametrized(module)
    hooks = [hook for hook in module._forward_pre_hooks.values() if is_wrapper_hook(hook)]
    if not (is_parametrized or hooks):
        return module, []
    bare = object.__new__(static_class(module))
    vars(bare).update(vars(module))
    for store in ("_parameters", "_buffers", "_modules"):
        vars(bare)[store] = dict(vars(module)[store])
    wrappers = [_undo(hook, bare) for hook in reversed(hooks)][::-1]
    chains: Any = bare._modules.pop("parametrizations") if is_parametrized else {}
    for name, chain in chains.items():
        # Computing it may step a power iteration, or draw random numbers.
        with isolate(module, "buffers"), torch.no_grad():
            computed = torch.empty_like(getattr(module, name), device="meta")
        if chain._parameters:
            bare._parameters[name] = nn.Parameter(computed)
        else:
            bare._buffers[name] = computed
        wrappers += _registrations(name, chain)
    return bare, wrappers


def is_wrapper_hook(hook: Any) -> bool:
    """Whether one of the calls adds this hook again."""
    hook = getattr(hook, "hook", hook)
    is_spectral = type(hook).__module__ == SpectralNorm.__module__
    return is_spectral or isinstance(hook, prune.BasePruningMethod | WeightNorm)


def _undo(hook: Any, bare: nn.Module) -> Wrapper:
    """Take a hook's tensors off `bare`, and return the call that adds the hook."""
    if isinstance(hook, WeightNorm):
        wrapper = Wrapper(nn.utils.weight_norm, hook.name, {"dim": hook.dim})
        original, others = "v", ["g"]
    elif isinstance(hook, SpectralNorm):
        options = {key: getattr(hook, key) for key in ("n_power_iterations", "eps", "dim")}
        wrapper = Wrapper(nn.utils.spectral_norm, hook.name, options)
        original, others = "orig", ["u", "v"]
    else:
        wrapper = Wrapper(prune.identity, hook._tensor_name)
        original, others = "orig", ["mask"]
    vars(bare).pop(wrapper.name, None)
    for name in (f"{wrapper.name}_{suffix}" for suffix in others):
        bare._parameters.pop(name, None)
        bare._buffers.pop(name, None)
    kept = f"{wrapper.name}_{original}"
    if kept not in bare._parameters:
        fix = "Make the first permanent, as prune.remove does."
        raise TableError(f"Its {wrapper.name} is wrapped in two ways that cannot be written. {fix}")
    bare._parameters[wrapper.name] = bare._parameters.pop(kept)
    return wrapper


def _registrations(name: str, chain: Any) -> Iterator[Wrapper]:
    for part in chain:
        if type(part) is _torch.WeightNorm:
            dim = None if part.dim == -1 else part.dim
            yield Wrapper(parametrizations.weight_norm, name, {"dim": dim})
        elif type(part) is _torch.SpectralNorm:
            steps = getattr(part, "n_power_iterations", 1)
            options = {"n_power_iterations": steps, "eps": part.eps, "dim": part.dim}
            yield Wrapper(parametrizations.spectral_norm, name, options)
        elif type(part) is _torch.Orthogonal:
            way, is_trivialized = part.orthogonal_map.name, hasattr(part, "base")
            options = {"orthogonal_map": way, "use_trivialization": is_trivialized}
            yield Wrapper(parametrizations.orthogonal, name, options)
        else:
            # Torch's checks would run it before its own tensors have their values.
            yield Wrapper(parametrize.register_parametrization, name, {"unsafe": True}, part)
