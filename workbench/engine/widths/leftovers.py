"""What the example's pass never used, and must follow or be mentioned all the same."""

import re
from collections import defaultdict
from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from workbench.engine.widths.graph import Axis, Pin
from workbench.engine.widths.options import Setting, stored_sizes, tensors_of
from workbench.engine.widths.solve import Conflict
from workbench.engine.widths.ties import Sizes, Ties
from workbench.rows.row import ancestors, is_within, join

# Attributes that are widths by custom. With any other name, an equal number may be chance.
COUNTS = re.compile(r"vocab_size|(num|n)_(classes|labels)")
_WIDTHS = re.compile(
    r"num_features|d_model|n_embd|(hidden|embed|embedding|latent|intermediate)_(size|dim)"
)


def tie_unused(ties: Ties) -> None:
    unused = [tensor for tensor in ties.unused() if tensor.ndim]
    for tensor in unused:
        _tie_to_own_row(ties, tensor)
    if any(id(tensor) not in ties.tensors for tensor in unused):
        for path, module in ties.modules.items():
            if isinstance(module, nn.ModuleList | nn.ModuleDict):
                _tie_to_siblings(ties, path, module)


def _tie_to_own_row(ties: Ties, tensor: Tensor) -> None:
    """As for a bias that the forward skips, or the weight that pruning computes anew."""
    for other in ties.holders[id(tensor)][0].module._parameters.values():
        axes = ties.axes_of(other)
        if tuple(tensor.shape) in (ties.shape(axes, {}), ties.shape(axes[:1], {})):
            for pair in zip(axes, ties.of_tensor(tensor, tensor.shape), strict=False):
                ties.tie(*pair)
            return


def _tie_to_siblings(ties: Ties, path: str, parent: nn.Module) -> None:
    """An expert that got no token meets the rest of the model where one that did meets it."""
    alike: dict[object, list[tuple[str, list[Tensor]]]] = defaultdict(list)
    for name, child in parent.named_children():
        tensors = {key: t for key, t in tensors_of(child).items() if not is_lazy(t)}
        outline = type(child), *((key, tensor.shape) for key, tensor in tensors.items())
        alike[outline].append((join(path, name), list(tensors.values())))
    for group in alike.values():
        idle = [own for _, own in group if not any(id(t) in ties.tensors for t in own)]
        busy = next((pair for pair in group if any(id(t) in ties.tensors for t in pair[1])), None)
        if not (idle and busy):
            continue
        outside = {
            ties.root(axis)
            for key, (_, axes) in ties.tensors.items()
            if not any(is_within(holder.path, busy[0]) for holder in ties.holders.get(key, ()))
            for axis in axes
        }
        # A single token's row loses its batch axis on the way, which makes a product of it.
        for relation in reversed(ties.relations):
            if relation.is_product and ties.root(relation.whole) in outside:
                outside.update(map(ties.root, relation.parts))
        for own in idle:
            for model, tensor in zip(busy[1], own, strict=True):
                axes = ties.axes_of(model)
                for pair in zip(axes, ties.of_tensor(tensor, tensor.shape), strict=False):
                    if ties.root(pair[0]) in outside:
                        ties.mirror(*pair)


def left_behind(ties: Ties, sizes: Sizes) -> list[str]:
    """The parameters that nothing used, and that have a size which has changed elsewhere."""
    moves = ties.moves(sizes)
    unused = (t for t in ties.unused() if isinstance(t, nn.Parameter) and moves.keys() & t.shape)
    return sorted(join(holder.path, holder.name) for t in unused for holder in ties.holders[id(t)])


def customary_sizes(ties: Ties, sizes: Sizes) -> Iterator[tuple[Setting, bool]]:
    """Stale sizes such as `config.vocab_size`, and whether no tensor has the old size now."""
    moves = ties.moves(sizes)
    above = sorted({path for row in ties.owners(sizes) for path in ancestors(row)})
    for setting in stored_sizes(ties, sizes, above):
        old = setting.store[setting.name]
        if _is_customary(setting.name) and type(old) is int and len(moves[old]) == 1:
            # A config may be shared with any row.
            scope = setting.path if setting.store is vars(ties.modules[setting.path]) else ""
            yield setting, old not in _sizes_within(ties, sizes, scope)


def recorded_width(ties: Ties, setting: Setting) -> dict[Axis, int]:
    """What a customary size asks for, if its row only records it, as many an MLP does."""
    path, store, name, new = setting
    if not (_is_customary(name) and type(old := store.get(name)) is int and type(new) is int):
        return {}
    weights = list(ties.modules[path].parameters())
    if COUNTS.fullmatch(name) and any(not is_lazy(w) and w.shape[:1] == (new,) for w in weights):
        return {}  # The head has changed already, and the count is catching up.
    # Later axes are a kernel's.
    axes = {ties.root(axis) for weight in weights for axis in ties.axes_of(weight)[:2]}
    # A detector's head has its classes once for each anchor.
    products = (r for r in ties.relations if r.is_product and is_within(r.path, path))
    multiples = {ties.root(r.whole) for r in products if old in ties.shape(r.parts, {})}
    roots = {axis for axis in axes if ties.sizes[axis] == old} or axes & multiples
    if len(roots) > 1:
        cause = f"several widths in it are {old}, so set the one you mean on a row below"
        raise Conflict(Pin(path, cause))
    return {root: ties.sizes[root] // old * new for root in roots}


def _is_customary(name: str) -> bool:
    return bool(COUNTS.fullmatch(name) or _WIDTHS.fullmatch(name))


def _sizes_within(ties: Ties, sizes: Sizes, scope: str) -> Iterator[int]:
    """Those of a row's tensors, and of all below it, that the edit leaves as they were."""
    for key, holders in ties.holders.items():
        if any(is_within(holder.path, scope) for holder in holders):
            if key in ties.tensors:
                yield from (
                    ties.sizes[a] for a in ties.tensors[key][1] if ties.root(a) not in sizes
                )
            elif not is_lazy(tensor := holders[0].store[holders[0].name]):
                yield from tensor.shape
