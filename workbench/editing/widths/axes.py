"""The axes of the tensors in a forward pass, and the constraints between their sizes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

from workbench.execution.ops import Value

Axis = int
Axes = tuple[Axis, ...]
# An axis of size 1 that is there only to broadcast. It is tied to nothing and never changes.
ONE: Axis = 0


class Role(Enum):
    """What a parameter or buffer does with the units along one of its axes.

    The role decides how new units are initialised, and how the importance of old ones is measured.
    """

    READS = auto()
    WRITES = auto()
    # It writes units that are multiplied with other activations, as keys are with queries.
    KEY = auto()
    # Its units are selected by index, as an embedding's rows are.
    INDEXED = auto()
    BIAS = auto()
    GAIN = auto()
    # A gain outside torch's norms, such as a layer scale.
    SCALE = auto()
    MEAN = auto()
    VARIANCE = auto()


@dataclass(frozen=True, eq=False)
class Relation:
    """The size of the axis `whole` is the sum or the product of the sizes of `parts`.

    A sum is a concatenation or a split. A product is a reshape, such as heads × head size, and its
    last part varies fastest.
    """

    is_product: bool
    whole: Axis
    parts: Sequence[Axis]
    # The parts that may absorb a change in the size of the whole, the likeliest first.
    adjustable: Sequence[Axis]
    path: str
    # Whether the parts are equal, and are likely to stay so.
    even: bool = False


class Pin(NamedTuple):
    """The reason why an axis cannot be resized, and the path of the row that causes it."""

    path: str
    cause: str


class BatchedProduct(NamedTuple):
    """A product of two computed tensors, such as queries and keys, in the row at `path`."""

    path: str
    # The batch axes of each of the two.
    batches: tuple[Axes, Axes]
    summed: Axis


class SizeOption(NamedTuple):
    """The option of a torch layer, such as `in_features`, that holds the sizes of `axes`."""

    option: str
    axes: Axes
    # The option belongs to the module that owns this weight or, if there is none, to `path`.
    weight: Tensor | None
    path: str


class AxisGraph:
    """All the axes of a pass, with what the rules have recorded about them.

    An axis is an index into `sizes`. Tied axes form a set in a union-find structure, and `root`
    gives the axis that represents the set. `graph[value]` gives the axes of a traced tensor.
    """

    def __init__(self) -> None:
        self.sizes: list[int] = [1]
        self.relations: list[Relation] = []
        self.pins: list[tuple[Axis, Pin]] = []
        self.size_options: list[SizeOption] = []
        self.roles: list[tuple[Axis, Role]] = []
        # The pairs of activation axes that a matrix product sums over, each with its row.
        self.dot_products: list[tuple[Axis, Axis, str]] = []
        self.batched_products: list[BatchedProduct] = []
        # The axes that count the copies of a tensor, as when a key head serves several queries.
        self.repeats: list[Axis] = []
        # The slices that were taken along a dimension of a value: their relations and parts, by
        # their offsets.
        self.cuts: dict[tuple[Value, int], dict[int, tuple[Relation, Axis]]] = defaultdict(dict)
        # The axes whose units all affect each output, as in a norm or a softmax, each with its row.
        self.mixed_axes: list[tuple[Axis, str]] = []
        # The axes along which two activations are added, as in a residual connection.
        self.residual_axes: list[Axis] = []
        # The axes of activations that pass through a ReLU or its like.
        self.rectified: list[Axis] = []
        # The axes on which a unit's position has a meaning, so only the last units may be dropped.
        self.ordered: list[Axis] = []
        # The constant that is added to a parameter before use, as in `x * (1 + weight)`, by axis.
        self.offsets: dict[Axis, float] = {}
        # The tensors that existed before the pass, and the row that first used each, by id.
        self.tensors: dict[int, tuple[Tensor, Axes]] = {}
        self.first_users: dict[int, str] = {}
        # The values that depend on the model's input.
        self.activations: set[Value] = set()
        # For each index tensor, the axes that it selects from.
        self.picked: dict[Value, Axes] = {}
        # Whether the current pass had real values, and so would fail at an index that is too large.
        self.is_real = False
        # The row whose operation is being added.
        self.path = ""
        self._parents: list[Axis] = [ONE]
        self._sources: dict[Axis, list[Axis]] = defaultdict(list)
        self._axes: dict[Value, Axes] = {}

    def new(self, size: int, *sources: Axis) -> Axis:
        """Add an axis. `sources` are the axes whose values it takes over, unit by unit."""
        axis = len(self.sizes)
        self.sizes.append(size)
        self._parents.append(axis)
        if sources:
            self._sources[axis] += sources
        return axis

    def untied(self, size: int) -> Axis:
        """Add an axis that is tied to nothing. One of size 1 is taken to only broadcast."""
        return ONE if size == 1 else self.new(size)

    def root(self, axis: Axis) -> Axis:
        """The axis that represents all those which are tied to this one."""
        parents = self._parents
        while parents[axis] != axis:
            parents[axis] = parents[parents[axis]]
            axis = parents[axis]
        return axis

    def tie(self, one: Axis, other: Axis) -> None:
        """Record that two axes hold the same units. Axes of different sizes are left alone."""
        if one != ONE and other != ONE and self.sizes[one] == self.sizes[other]:
            self._parents[self.root(other)] = self.root(one)

    def tie_last(self, one: Sequence[Axis], other: Sequence[Axis]) -> None:
        """Tie two tensors' axes in pairs, starting from the last, as broadcasting does."""
        for pair in zip(reversed(one), reversed(other), strict=False):
            self.tie(*pair)

    def tie_with_roles(self, axis: Axis, other: Axis) -> None:
        """Tie `other` to `axis`, and let it have the same roles."""
        self.tie(axis, other)
        if axis != ONE:
            self._sources[axis].append(other)

    def broadcast_axis(self, size: int, axes: Iterable[Axis]) -> Axis:
        """The output axis of this size that `axes` broadcast to. It is tied to those that match."""
        tied = list({axis: None for axis in axes if axis != ONE and self.sizes[axis] == size})
        if len(tied) < 2:
            return tied[0] if tied else self.untied(size)
        result = self.new(size, *tied)
        for axis in tied:
            self.tie(result, axis)
        return result

    def sum(
        self, whole: Axis, parts: Sequence[Axis], adjustable: Sequence[Axis], *, even: bool = False
    ) -> None:
        """Record that `whole` is the concatenation of `parts`. See `Relation` for the rest."""
        self._relate(Relation(False, whole, parts, adjustable, self.path, even))

    def product(self, whole: Axis, parts: Sequence[Axis], adjustable: Sequence[Axis]) -> None:
        """Record that `whole` is `parts` flattened. See `Relation` for `adjustable`."""
        self._relate(Relation(True, whole, parts, adjustable, self.path))

    def _relate(self, relation: Relation) -> None:
        if len(relation.parts) == 1:
            self.tie(relation.whole, relation.parts[0])
        elif relation.parts:
            adjustable = [axis for axis in relation.adjustable if axis != ONE]
            self.relations.append(replace(relation, adjustable=adjustable))

    def root_relations(self) -> list[Relation]:
        """The relations, with the root of each whole and of each part."""
        root = self.root
        return [
            replace(r, whole=root(r.whole), parts=tuple(map(root, r.parts))) for r in self.relations
        ]

    def pinned(self) -> set[Axis]:
        """The roots that are pinned, or are made of pinned ones, as an image's tokens are."""
        roots = {self.root(axis) for axis, _ in self.pins}
        return roots | {r.whole for r in self.root_relations() if roots.issuperset(r.parts)}

    def free_repeats(self) -> set[Axis]:
        """The counts of copies that are tied to nothing, so that any copy is as good as another."""
        members = Counter(map(self.root, range(len(self.sizes)))) if self.repeats else {}
        return {axis for axis in self.repeats if members.get(axis) == 1}

    def pin(self, axes: Iterable[Axis], cause: str) -> None:
        """Forbid resizing these axes. `cause` becomes a clause of the message for the user."""
        self.pins += [(axis, Pin(self.path, cause)) for axis in axes]

    def mark_mixed(self, axes: Iterable[Axis]) -> None:
        """Record that the current operation combines all the units of each of these axes."""
        self.mixed_axes += [(axis, self.path) for axis in axes]

    def add_options(self, weight: Value | None, **options: Axis | Axes) -> None:
        """Record which options of the layer that owns `weight` hold the sizes of which axes."""
        source = weight.source if weight else None
        for option, axes in options.items():
            several = (axes,) if isinstance(axes, int) else axes
            self.size_options.append(SizeOption(option, several, source, self.path))

    def __getitem__(self, value: Value) -> Axes:
        axes = self._axes.get(value)
        if axes is None:
            if value.source is None:
                axes = tuple(map(self.untied, value.shape))
            else:
                axes = self.of_tensor(value.source, value.shape)
            self._axes[value] = axes
        return axes

    def __setitem__(self, value: Value, axes: Axes) -> None:
        if value.source is None and (known := self._axes.setdefault(value, axes)) is not axes:
            # An operation that reads the value was added first.
            for pair in zip(known, axes, strict=True):
                self.tie_with_roles(*pair)

    def of_tensor(self, tensor: Tensor, shape: Sequence[int]) -> Axes:
        """The axes of a parameter, a buffer or another tensor that existed before the pass."""
        # A lazy tensor has no axes until its row runs.
        if id(tensor) not in self.tensors or len(self.tensors[id(tensor)][1]) != len(shape):
            self.tensors[id(tensor)] = tensor, tuple(map(self.new, shape))
            self.first_users[id(tensor)] = self.path
        return self.tensors[id(tensor)][1]

    def upstream(self, axis: Axis) -> set[Axis]:
        """The axis, and all axes whose values reach it without being summed with other units."""
        found, pending = {axis}, [axis]
        while pending:
            fresh = set(self._sources.get(pending.pop(), ())) - found
            found |= fresh
            pending += fresh
        return found


class Splits:
    """What each axis of a complete graph is split into. All axes here are roots."""

    def __init__(self, graph: AxisGraph) -> None:
        self.relations: dict[Axis, list[Relation]] = defaultdict(list)
        for relation in graph.root_relations():
            self.relations[relation.whole].append(relation)

    def products(self, axis: Axis) -> list[Sequence[Axis]]:
        """The factors of each reshape that splits or makes the axis."""
        return [r.parts for r in self.relations[axis] if r.is_product]

    def within(self, axes: Iterable[Axis]) -> set[Axis]:
        """The axes, their parts, the parts of those, and so on."""
        pending = list(found := set(axes))
        while pending:
            fresh = {part for r in self.relations[pending.pop()] for part in r.parts} - found
            found |= fresh
            pending += fresh
        return found - {ONE}
