"""Numbers of heads under their usual names: as a user asks for them, and as modules store them."""

from collections.abc import Iterator, Mapping

from workbench import conventions
from workbench.catalog.layer_config import LayerConfig
from workbench.catalog.registry import kind_of
from workbench.editing.settings import Setting, configs_of
from workbench.editing.widths.axes import Axis, Pin
from workbench.editing.widths.dependencies import DependencyGraph, Sizes
from workbench.editing.widths.heads import Attention
from workbench.editing.widths.solve import WidthConflict
from workbench.model.forward_source import forward_uses
from workbench.rows.row import ancestors, is_within

# In the order in which several are applied: the groups, the heads in them, and the heads' size.
HEAD_OPTIONS = (
    *conventions.KEY_HEAD_COUNTS,
    *conventions.QUERIES_PER_KEY,
    *conventions.HEAD_COUNTS,
    *conventions.HEAD_SIZES,
)


def head_value(graph: DependencyGraph, attention: Attention, name: str, sizes: Sizes) -> int:
    """What one of the `HEAD_OPTIONS` is for an attention, after an edit to these sizes."""
    heads, key_heads = attention.counts(graph, sizes)
    if name in conventions.HEAD_SIZES:
        return next(iter(graph.shape(attention.head_sizes, sizes)), 0)
    if name in conventions.QUERIES_PER_KEY:
        return heads // key_heads
    return key_heads if name in conventions.KEY_HEAD_COUNTS else heads


def only_regroups(graph: DependencyGraph, attention: Attention, options: Mapping[str, int]) -> bool:
    """Whether the options divide the same units into other heads, which resizes no tensor."""
    pairs = [(v, head_value(graph, attention, name, {})) for name, v in options.items()]
    has_size = not options.keys().isdisjoint(conventions.HEAD_SIZES)
    return (
        has_size and len(pairs) > 1 and pairs[-2][0] * pairs[-1][0] == pairs[-2][1] * pairs[-1][1]
    )


def require_same_groups(
    graph: DependencyGraph, attention: Attention, options: Mapping[str, int]
) -> None:
    """Refuse numbers of heads that would move queries to another group's keys and values."""
    heads, key_heads = attention.counts(graph, {})
    new_heads, new_key_heads = (
        next((options[name] for name in names if name in options), 0)
        for names in (conventions.HEAD_COUNTS, conventions.KEY_HEAD_COUNTS)
    )
    group_change = new_heads * key_heads - heads * new_key_heads
    is_merged = (new_key_heads - key_heads) * group_change < 0
    if new_heads and new_key_heads and group_change and (is_merged or heads == key_heads):
        cause = f"its {heads} query heads would have to share their keys and values in a new way"
        raise WidthConflict(Pin(attention.path, cause))


def requested_heads(
    graph: DependencyGraph, attention: Attention, name: str, value: int
) -> dict[Axis, int]:
    """The axis size that gives an attention this value of one of the `HEAD_OPTIONS`."""
    old = head_value(graph, attention, name, {})
    if name in conventions.HEAD_SIZES:
        axes = [axis for axis in attention.head_sizes if graph.sizes[axis] == old]
        return dict.fromkeys(axes, value)
    is_keys = name in conventions.KEY_HEAD_COUNTS
    for axis in reversed(attention.key_heads if is_keys else attention.heads):
        if graph.sizes[axis] * value % old == 0:
            required = {axis: graph.sizes[axis] * value // old}
            if name in conventions.QUERIES_PER_KEY and axis in attention.key_heads:
                break
            kept = attention.key_heads if name in conventions.QUERIES_PER_KEY else ()
            return {key: graph.sizes[key] for key in kept} | required
    raise WidthConflict(Pin(attention.path, f"its heads cannot be arranged as {name}={value}"))


def head_settings(graph: DependencyGraph, sizes: Sizes) -> Iterator[Setting]:
    """The new values of attributes such as `num_heads` and `split_size`.

    Trials would find most of those that the example's pass reads, but not the others, and not one
    from which a forward computes a further size.
    """
    changed = [
        a for a in graph.attentions if sizes.keys() & {*a.heads, *a.key_heads, *a.head_sizes}
    ]
    resized = graph.changed_rows(sizes) if changed else []
    # The row that multiplies queries and keys may be only a part of the attention's own row.
    rows: dict[str, bool] = {}
    for attention in changed:
        is_own = True
        for path in (attention.path, *ancestors(attention.path)):
            rows[path] = rows.get(path, False) or is_own
            is_own = is_own and not any(is_within(row, path) for row in resized)
    for path, is_own in rows.items():
        if not kind_of(type(graph.modules[path])):
            yield from _row_settings(graph, sizes, path, is_own=is_own)


def _row_settings(
    graph: DependencyGraph, sizes: Sizes, path: str, *, is_own: bool
) -> Iterator[Setting]:
    module, store = graph.modules[path], vars(graph.modules[path])
    inside = [attention for attention in graph.attentions if is_within(attention.path, path)]
    overrides: dict[str, dict[str, int]] = {}
    for name in (*HEAD_OPTIONS, *conventions.ALL_HEADS_SIZES, *conventions.KEY_HEADS_SIZES):
        is_read = forward_uses(type(module), name)
        if not (name in store or is_read) or not (is_own or (name in HEAD_OPTIONS and not is_read)):
            continue
        olds, news = ({_stored_value(graph, a, name, s) for a in inside} for s in ({}, sizes))
        if len(news) > 1 or olds == news:
            continue
        (new,) = news
        if name in store:
            if type(store[name]) is int and store[name] in olds - news:
                yield Setting(path, store, name, new)
            continue
        # A config that the forward reads is changed only if no other layer needs the old value.
        is_needed = any(_stored_value(graph, a, name, sizes) != new for a in graph.attentions)
        for key, config in configs_of(module).items():
            if type(old := getattr(config, name, None)) is int and old in olds - news:
                if is_needed or isinstance(config, LayerConfig) or name not in vars(config):
                    overrides.setdefault(key, {})[name] = new
                else:
                    yield Setting(path, vars(config), name, new)
    for key, values in overrides.items():
        known = vars(store[key]) if isinstance(store[key], LayerConfig) else {"shared": store[key]}
        yield Setting(path, store, key, LayerConfig(**known | values))


def _stored_value(graph: DependencyGraph, attention: Attention, name: str, sizes: Sizes) -> int:
    if name in HEAD_OPTIONS:
        return head_value(graph, attention, name, sizes)
    heads, key_heads = attention.counts(graph, sizes)
    size = head_value(graph, attention, conventions.HEAD_DIM_KEY, sizes)
    return size * (heads if name in conventions.ALL_HEADS_SIZES else key_heads)
