"""Handles the tensors that the example's pass never used."""

from collections import defaultdict

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from workbench.editing.widths.axes import Axis
from workbench.editing.widths.dependencies import DependencyGraph, Sizes
from workbench.editing.widths.options import tensors_of
from workbench.rows.row import is_within, join, parent_path


def tie_unused(graph: DependencyGraph) -> None:
    """Tie unused tensors to used ones that evidently have the same axes."""
    unused = [tensor for tensor in graph.unused() if tensor.ndim]
    for tensor in unused:
        _tie_to_own_row(graph, tensor)
    if any(id(tensor) not in graph.tensors for tensor in unused):
        for path, module in graph.modules.items():
            if isinstance(module, nn.ModuleList | nn.ModuleDict):
                _tie_to_siblings(graph, path, module)


def _tie_to_own_row(graph: DependencyGraph, tensor: Tensor) -> None:
    """Tie it to a parameter of its own module, as suits a bias that the forward skips."""
    for other in graph.holders[id(tensor)][0].module._parameters.values():
        axes = graph.axes_of(other)
        if tuple(tensor.shape) in (graph.shape(axes, {}), graph.shape(axes[:1], {})):
            for pair in zip(axes, graph.of_tensor(tensor, tensor.shape), strict=False):
                graph.tie(*pair)
            return


def _tie_to_siblings(graph: DependencyGraph, path: str, parent: nn.Module) -> None:
    """Tie unused children to a used one of the same shapes, such as experts that got no token.

    Only the axes that connect to the rest of the model are tied, and not the inner widths.
    """
    alike: dict[object, list[tuple[str, list[Tensor]]]] = defaultdict(list)
    for name, child in parent.named_children():
        tensors = {key: t for key, t in tensors_of(child).items() if not is_lazy(t)}
        outline = type(child), *((key, tensor.shape) for key, tensor in tensors.items())
        alike[outline].append((join(path, name), list(tensors.values())))
    for group in alike.values():
        unused = [own for _, own in group if not any(id(t) in graph.tensors for t in own)]
        used = next((pair for pair in group if any(id(t) in graph.tensors for t in pair[1])), None)
        if not (unused and used):
            continue
        outside = {
            graph.root(axis)
            for key, (_, axes) in graph.tensors.items()
            if not any(is_within(holder.path, used[0]) for holder in graph.holders.get(key, ()))
            for axis in axes
        }
        if _stops_in(graph, path):
            outside &= _through_all(graph, path)
        # For a single token the batch axis gets reshaped away, which puts the width in a product.
        for relation in reversed(graph.relations):
            if relation.is_product and graph.root(relation.whole) in outside:
                outside.update(map(graph.root, relation.parts))
        for own in unused:
            for model, tensor in zip(used[1], own, strict=True):
                axes = graph.axes_of(model)
                for pair in zip(axes, graph.of_tensor(tensor, tensor.shape), strict=False):
                    if graph.root(pair[0]) in outside:
                        graph.tie_with_roles(*pair)


def _stops_in(graph: DependencyGraph, path: str) -> bool:
    failure = graph.traces[0].failure
    return failure is not None and is_within(failure.call.path, path)


def _through_all(graph: DependencyGraph, path: str) -> set[Axis]:
    """The axes that each of a list's layers was given, and which the later ones would get too."""
    layers = (span for at, span in graph.spans.items() if at and parent_path(at) == path)
    given = ((span.inputs or span.arguments.values()) for span in layers)
    axes = [{graph.root(axis) for value in each for axis in graph[value]} for each in given]
    return set.intersection(*axes) if axes else set()


def unresized_parameters(graph: DependencyGraph, sizes: Sizes) -> list[str]:
    """The paths of unused parameters that still have a size which has changed elsewhere."""
    new_sizes = graph.size_changes(sizes)
    parameters = (tensor for tensor in graph.unused() if isinstance(tensor, nn.Parameter))
    unused = (tensor for tensor in parameters if new_sizes.keys() & tensor.shape)
    return sorted(join(holder.path, holder.name) for t in unused for holder in graph.holders[id(t)])
