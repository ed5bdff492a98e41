"""What the example's pass never used, and must follow or be mentioned all the same."""

from collections import defaultdict

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from workbench.editing.widths.dependencies import DependencyGraph, Sizes
from workbench.editing.widths.options import tensors_of
from workbench.rows.row import is_within, join


def tie_unused(graph: DependencyGraph) -> None:
    unused = [tensor for tensor in graph.unused() if tensor.ndim]
    for tensor in unused:
        _tie_to_own_row(graph, tensor)
    if any(id(tensor) not in graph.tensors for tensor in unused):
        for path, module in graph.modules.items():
            if isinstance(module, nn.ModuleList | nn.ModuleDict):
                _tie_to_siblings(graph, path, module)


def _tie_to_own_row(graph: DependencyGraph, tensor: Tensor) -> None:
    """As for a bias that the forward skips, or the weight that pruning computes anew."""
    for other in graph.holders[id(tensor)][0].module._parameters.values():
        axes = graph.axes_of(other)
        if tuple(tensor.shape) in (graph.shape(axes, {}), graph.shape(axes[:1], {})):
            for pair in zip(axes, graph.of_tensor(tensor, tensor.shape), strict=False):
                graph.tie(*pair)
            return


def _tie_to_siblings(graph: DependencyGraph, path: str, parent: nn.Module) -> None:
    """An expert that got no token meets the rest of the model where one that did meets it."""
    alike: dict[object, list[tuple[str, list[Tensor]]]] = defaultdict(list)
    for name, child in parent.named_children():
        tensors = {key: t for key, t in tensors_of(child).items() if not is_lazy(t)}
        outline = type(child), *((key, tensor.shape) for key, tensor in tensors.items())
        alike[outline].append((join(path, name), list(tensors.values())))
    for group in alike.values():
        idle = [own for _, own in group if not any(id(t) in graph.tensors for t in own)]
        busy = next((pair for pair in group if any(id(t) in graph.tensors for t in pair[1])), None)
        if not (idle and busy):
            continue
        outside = {
            graph.root(axis)
            for key, (_, axes) in graph.tensors.items()
            if not any(is_within(holder.path, busy[0]) for holder in graph.holders.get(key, ()))
            for axis in axes
        }
        # A single token's row loses its batch axis on the way, which makes a product of it.
        for relation in reversed(graph.relations):
            if relation.is_product and graph.root(relation.whole) in outside:
                outside.update(map(graph.root, relation.parts))
        for own in idle:
            for model, tensor in zip(busy[1], own, strict=True):
                axes = graph.axes_of(model)
                for pair in zip(axes, graph.of_tensor(tensor, tensor.shape), strict=False):
                    if graph.root(pair[0]) in outside:
                        graph.mirror(*pair)


def unresized_parameters(graph: DependencyGraph, sizes: Sizes) -> list[str]:
    """The parameters that nothing used, and that have a size which has changed elsewhere."""
    moves = graph.moves(sizes)
    unused = (t for t in graph.unused() if isinstance(t, nn.Parameter) and moves.keys() & t.shape)
    return sorted(join(holder.path, holder.name) for t in unused for holder in graph.holders[id(t)])
