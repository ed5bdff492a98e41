"""What the Graph tab draws. The browser folds it, finds its repeats and lays it out."""

from typing import Literal, NotRequired, TypedDict

Family = Literal[
    "convolution", "linear", "norm", "activation", "attention", "pooling", "embedding", "dropout"
]
"""The sort of layer that a node is, which gives it its colour."""


class GraphNode(TypedDict):
    """A call of a row or of an operation, or one of the ends of the graph."""

    type: Literal["row", "operation", "list", "result", "parameter", "input", "output"]
    """A list only holds rows. A result is what a container computes from its children's outputs."""
    parent: int
    """The position of the node around it, or -1. Nodes come in the order in which they began."""
    key: str
    """That of the row or the operation which a click selects."""
    path: str
    call: int
    title: str
    """What it computes, such as `Conv2d 3×3, 64`."""
    name: str
    """The end of its path."""
    inputs: list[tuple[int, str]]
    """For a node without children: the position of each source, and the shape that arrives."""
    shape: str
    signature: str
    """It is the same for nodes that compute the same with other weights."""
    family: NotRequired[Family]
    symbol: NotRequired[str]
    """The sign of an arithmetic operation between tensors."""
    minor: NotRequired[Literal["reshape", "side"]]
    """Why it is left out by default: it passes values on, or is part of a side computation."""
    problem: NotRequired[str]
    unreached: NotRequired[bool]
    """Whether no pass has come to it, so that its inputs are those that the table suggests."""


class GraphColouring(TypedDict):
    """A colouring's values. `Colouring` describes the fields."""

    name: str
    values: list[float | Literal["nan"] | None]
    """One for each node."""
    unit: str | None
    isTotal: bool
    note: str
    """Why there are no values, or that they are old."""


class GraphTraits(TypedDict):
    """The graph widget's synchronised state. It is current only while its tab is open."""

    nodes: str
    """A list of `GraphNode` as JSON, which ipywidgets need not search for binary buffers."""
    note: str
    """Why the graph is not that of a whole pass, or why there is none."""
    colourings: list[GraphColouring]
