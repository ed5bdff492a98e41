"""The axes of a pass's tensors, and the ties between them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

from workbench.execution.ops import Value

Axis = int
Axes = tuple[Axis, ...]
# An axis of size 1 that is there only to broadcast. It is tied to nothing and never changes.
ONE: Axis = 0


class Role(Enum):
    """What a model's tensor does with the units on one of its axes."""

    READS = auto()
    WRITES = auto()
    # It writes units that meet other activations in a product, as keys meet queries.
    MEETS = auto()
    # Its units are looked up by their number, as an embedding's rows are.
    NUMBERED = auto()
    BIAS = auto()
    GAIN = auto()
    # A gain outside torch's norms, such as a layer scale.
    SCALE = auto()
    MEAN = auto()
    VARIANCE = auto()


@dataclass(frozen=True, eq=False)
class Relation:
    """`whole` is its parts end to end or, for a product, nested with the last one innermost."""

    is_product: bool
    whole: Axis
    parts: Axes
    # The parts that may take up a change of the whole, the likeliest first.
    takers: Axes
    path: str
    # Whether the parts are equal, and are likely to stay so.
    even: bool = False


class Pin(NamedTuple):
    """Why an axis cannot change, and the row to blame."""

    path: str
    cause: str


class Name(NamedTuple):
    """The keyword under which torch's layers keep the size of an axis, or of several."""

    option: str
    axes: Axes
    # The weight whose owner would have the option. Without one, the row that ran the operation.
    weight: Tensor | None
    path: str


class Graph:
    """Axes that are the same, unit for unit, form a class, which its `root` stands for."""

    def __init__(self) -> None:
        self.sizes: list[int] = [1]
        self.relations: list[Relation] = []
        self.pins: list[tuple[Axis, Pin]] = []
        self.names: list[Name] = []
        self.roles: list[tuple[Axis, Role]] = []
        # Pairs of activations' axes that a product sums over.
        self.meetings: list[tuple[Axis, Axis, str]] = []
        # Axes whose units all count towards each output, as in a norm, with the row.
        self.blends: list[tuple[Axis, str]] = []
        # The axes of sums of activations, as along a residual stream.
        self.streams: list[Axis] = []
        # The axes of activations that pass through a ReLU or its like.
        self.rectified: list[Axis] = []
        # Axes whose units are known by their positions.
        self.ordered: list[Axis] = []
        # What a parameter's axis has added to it before it is used, as in `x * (1 + weight)`.
        self.offsets: dict[Axis, float] = {}
        # By id: the tensors that predate the pass.
        self.tensors: dict[int, tuple[Tensor, Axes]] = {}
        self.first_users: dict[int, str] = {}
        # The values that depend on the model's input.
        self.activations: set[Value] = set()
        # By index: the axis whose positions it holds.
        self.picked: dict[Value, Axes] = {}
        # Whether the pass that is being added had values, and so would fail at an index too large.
        self.is_real = False
        # The row whose operation is being added.
        self.path = ""
        self._parents: list[Axis] = [ONE]
        self._sources: dict[Axis, list[Axis]] = defaultdict(list)
        self._axes: dict[Value, Axes] = {}

    def new(self, size: int, *sources: Axis) -> Axis:
        """An axis whose values come straight from those of `sources`."""
        axis = len(self.sizes)
        self.sizes.append(size)
        self._parents.append(axis)
        if sources:
            self._sources[axis] += sources
        return axis

    def free(self, size: int) -> Axis:
        return ONE if size == 1 else self.new(size)

    def root(self, axis: Axis) -> Axis:
        parents = self._parents
        while parents[axis] != axis:
            parents[axis] = parents[parents[axis]]
            axis = parents[axis]
        return axis

    def tie(self, one: Axis, other: Axis) -> None:
        if one != ONE and other != ONE and self.sizes[one] == self.sizes[other]:
            self._parents[self.root(other)] = self.root(one)

    def tie_last(self, one: Sequence[Axis], other: Sequence[Axis]) -> None:
        """Tie them pair by pair from the end, as far as both go."""
        for pair in zip(reversed(one), reversed(other), strict=False):
            self.tie(*pair)

    def mirror(self, axis: Axis, other: Axis) -> None:
        """Tie `other` to `axis`, and give it the same roles."""
        self.tie(axis, other)
        if axis != ONE:
            self._sources[axis].append(other)

    def joined(self, size: int, axes: Iterable[Axis]) -> Axis:
        """The axis that these broadcast to."""
        tied = list({axis: None for axis in axes if axis != ONE and self.sizes[axis] == size})
        if len(tied) < 2:
            return tied[0] if tied else self.free(size)
        result = self.new(size, *tied)
        for axis in tied:
            self.tie(result, axis)
        return result

    def sum(self, whole: Axis, parts: Sequence[Axis], takers: Iterable[Axis], even: bool) -> None:
        self._relate(False, whole, parts, takers, even)

    def product(self, whole: Axis, parts: Sequence[Axis], takers: Iterable[Axis]) -> None:
        self._relate(True, whole, parts, takers, False)

    def _relate(
        self,
        is_product: bool,
        whole: Axis,
        parts: Sequence[Axis],
        takers: Iterable[Axis],
        even: bool,
    ) -> None:
        if len(parts) == 1:
            self.tie(whole, parts[0])
        elif parts:
            takers = tuple(axis for axis in takers if axis != ONE)
            self.relations.append(
                Relation(is_product, whole, tuple(parts), takers, self.path, even)
            )

    def pin(self, axes: Iterable[Axis], cause: str) -> None:
        self.pins += [(axis, Pin(self.path, cause)) for axis in axes]

    def blend(self, axes: Iterable[Axis]) -> None:
        self.blends += [(axis, self.path) for axis in axes]

    def name(self, weight: Value | None, **options: Axis | Axes) -> None:
        source = weight.source if weight else None
        for option, axes in options.items():
            several = (axes,) if isinstance(axes, int) else axes
            self.names.append(Name(option, several, source, self.path))

    def __getitem__(self, value: Value) -> Axes:
        axes = self._axes.get(value)
        if axes is None:
            if value.source is None:
                axes = tuple(map(self.free, value.shape))
            else:
                axes = self.of_tensor(value.source, value.shape)
            self._axes[value] = axes
        return axes

    def __setitem__(self, value: Value, axes: Axes) -> None:
        if value.source is None and (known := self._axes.setdefault(value, axes)) is not axes:
            for pair in zip(known, axes, strict=True):  # Its reader was added before its writer.
                self.mirror(*pair)

    def of_tensor(self, tensor: Tensor, shape: Sequence[int]) -> Axes:
        # A lazy tensor has no axes until its row runs.
        if id(tensor) not in self.tensors or len(self.tensors[id(tensor)][1]) != len(shape):
            self.tensors[id(tensor)] = tensor, tuple(map(self.new, shape))
            self.first_users[id(tensor)] = self.path
        return self.tensors[id(tensor)][1]

    def upstream(self, axis: Axis) -> set[Axis]:
        """The axis, and all whose values reach it without being summed with other units."""
        found, pending = {axis}, [axis]
        while pending:
            fresh = set(self._sources.get(pending.pop(), ())) - found
            found |= fresh
            pending += fresh
        return found
