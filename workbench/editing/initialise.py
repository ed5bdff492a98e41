"""Torch's initialisation schemes, applied to a subtree."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from workbench.catalog.graph import Graph
from workbench.editing.operator_weights import Weight, operator_weights
from workbench.errors import TableError, first_line, suggest
from workbench.execution.calls import module_paths
from workbench.execution.isolation import devices_of, isolate
from workbench.model import interrupts
from workbench.model.weights import own_tensors
from workbench.rows.row import join, parent_path
from workbench.seeds import random_state

DEFAULT = "default"
_FUNCTIONS = """kaiming_normal kaiming_uniform xavier_normal xavier_uniform orthogonal normal
    trunc_normal uniform zeros ones constant eye dirac sparse"""
SCHEMES = (DEFAULT, *_FUNCTIONS.split())


def scheme_name(scheme: str | Callable[..., Any]) -> str:
    name = str(getattr(scheme, "__name__", scheme)).strip().lower().removesuffix("_")
    is_torchs = isinstance(scheme, str) or scheme is getattr(nn.init, f"{name}_", None)
    if name not in SCHEMES or not is_torchs:
        hint = suggest(name, SCHEMES, f"The schemes are {', '.join(SCHEMES)}.")
        raise TableError(f"There is no scheme {name!r}{hint}")
    return name


def initial_values(
    module: nn.Module,
    path: str,
    scheme: str,
    settings: Mapping[str, Any],
    parent: nn.Module | None = None,
) -> dict[Tensor, tuple[str, Tensor]]:
    """New values for the tensors of a subtree, with their paths. The model does not change.

    If the `parent` is a graph, an operator's weights count as its own whichever row holds them.
    """
    rows = [(join(path, below).rstrip("."), part) for below, part in module_paths(module)]
    # By tensor: the first row that has it, its name there, and that row's module.
    tensors: dict[Tensor, tuple[str, str, nn.Module]] = {}
    for row, part in rows:
        for name, tensor in own_tensors(part).items():
            if not is_lazy(tensor):
                tensors.setdefault(tensor, (row, name, part))
    weights, parts = {}, {part for _, part in rows}
    for scope, graph in [(parent_path(path), parent), *rows]:
        for tensor, weight in operator_weights(graph) if isinstance(graph, Graph) else ():
            if weight.user in parts or tensor in tensors:
                weights[tensor] = weight
                tensors[tensor] = join(scope, weight.holder), weight.key, weight.user
    if scheme == DEFAULT and settings:
        raise TableError("The default scheme takes no settings.", row=path)
    if scheme == DEFAULT:
        found = [*_reset(rows), *((t, each.default(t.detach())) for t, each in weights.items())]
    else:
        found = [*_by_scheme(tensors, scheme, settings, weights)]
    values = {old: (join(*tensors[old][:2]), new) for old, new in found if old in tensors}
    if not values:
        is_quantised = any(tensor.dtype in (torch.int8, torch.uint8) for tensor in tensors)
        why = " Quantised ones keep their values, for which the scales were chosen." * is_quantised
        raise TableError(f"It has no weights that {scheme} applies to.{why}", row=path)
    return values


def own_reset(module: nn.Module) -> Callable[[], None] | None:
    """The method with which the module's constructor initialises it, if it has one."""
    return getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))


def _reset(rows: list[tuple[str, nn.Module]]) -> Iterator[tuple[Tensor, Tensor]]:
    """Initialise as the constructors do: children first, then the modules that own them."""
    modules = list(dict.fromkeys(module for _, module in rows))
    with isolate(rows) as sandbox:
        before = {tensor: tensor._version for m in modules for tensor in own_tensors(m).values()}
        for module in sorted(modules, key=lambda module: sum(1 for _ in module.modules())):
            if reset := own_reset(module):
                _reset_through_wrappers(module, reset)
        # The sandbox restores the random state, but these draws must advance it.
        advance = random_state(devices_of(modules))
    advance()
    for tensor, version in before.items():
        old = sandbox.original(tensor)
        has_values = not (is_lazy(old) or old.is_meta)
        if tensor._version != version or (has_values and not torch.equal(tensor, old)):
            yield old, tensor.detach()


@torch.no_grad()
def _reset_through_wrappers(module: nn.Module, reset: Callable[[], None]) -> None:
    """Under weight norm or pruning, `reset` fills a computed weight and not the stored one."""
    with parametrize.cached():
        reset()
        chains: Any = module._modules.get("parametrizations") or {}
        drawn = {name: getattr(module, name) for name in chains}
    for name, values in drawn.items():
        setattr(module, name, values)
    stored = module._parameters
    for name, values in vars(module).items():
        for source in (stored.get(f"{name}_orig"), stored.get(f"{name}_v")):
            if source is not None:
                source.copy_(values)
        if (length := stored.get(f"{name}_g")) is not None:
            length.copy_(values.square().sum_to_size(length.shape).sqrt())


def _by_scheme(
    tensors: Mapping[Tensor, tuple[str, str, nn.Module]],
    scheme: str,
    settings: Mapping[str, Any],
    of_operators: Mapping[Tensor, Weight],
) -> Iterator[tuple[Tensor, Tensor]]:
    """The scheme for matrices and kernels, and zero for their biases.

    Norms and scales are left alone, unless there is nothing else, as on a norm's own row.
    """
    parameters = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter)]
    names = {t: of_operators[t].role if t in of_operators else tensors[t][1] for t in parameters}
    biases = {tensor for tensor in parameters if "bias" in names[tensor]}
    weights = [tensor for tensor in parameters if tensor not in biases]
    matrices = [tensor for tensor in weights if _is_matrix(tensor, names[tensor])]
    weights = matrices or weights
    owners = {tensors[tensor][2] for tensor in weights}
    for tensor in weights:
        interrupts.raise_pending()
        row, name, owner = tensors[tensor]
        # Some schemes do not run in half precision.
        values = torch.empty_like(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))
        view = of_operators[tensor].as_in_torch(values) if tensor in of_operators else values
        try:
            view.copy_(getattr(nn.init, f"{scheme}_")(view.contiguous(), **settings))
        except (ValueError, TypeError, RuntimeError) as error:
            cause = f"{scheme} cannot make its {name}: {first_line(error)}"
            raise TableError(cause, row=row) from None
        if isinstance(owner, nn.Embedding | nn.EmbeddingBag) and owner.padding_idx is not None:
            values[owner.padding_idx] = 0
        yield tensor, values
    for tensor in parameters:
        if tensor in biases and tensors[tensor][2] in owners:
            yield tensor, torch.zeros_like(tensor)


def _is_matrix(tensor: Tensor, name: str) -> bool:
    """A layer scale of 96×1×1 is not a matrix, but a convolution's weight of that shape is."""
    return tensor.squeeze().ndim > 1 or (tensor.ndim > 1 and "weight" in name)
