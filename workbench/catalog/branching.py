"""Containers with a fixed set of slots. Each slot takes a chain or a single layer."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from workbench.catalog.chain import inputs_of_class, run
from workbench.catalog.registry import register
from workbench.catalog.slots import Slotted, is_chain
from workbench.errors import TableError


class Residual(Slotted):
    """`fn(q1(x) + q2(x))`. Two extra inputs, such as masks, go to both chains."""

    SLOTS = ("q1", "q2", "fn")
    REQUIRED = ("q1",)

    @classmethod
    def usual_slots(cls, classes: Sequence[type]) -> Sequence[str]:
        ends_in_layer = len(classes) == 2 and not is_chain(classes[1])
        return ("q1", "fn") if ends_in_layer else cls.SLOTS

    def forward(self, x: Tensor, y: Any = None, z: Any = None) -> Any:
        q1, q2, fn = self.filled()
        extras = [y, z] if z is not None else [y] * (y is not None)
        return run(fn, run(q1, x, *extras) + run(q2, x, *extras))


class Fork(Slotted):
    """`(a(x), b(x))`."""

    SLOTS = ("a", "b")
    ALIASES: ClassVar = {"qa": "a", "qb": "b"}

    @classmethod
    def default_name(cls, slot: str, child: type) -> str:
        return f"q{slot}" if is_chain(child) else slot

    def forward(self, x: Any) -> tuple[Any, Any]:
        a, b = self.filled()
        return run(a, x), run(b, x)


class SeqJoin(Slotted):
    """`join(qx(x), qy(y))`, where `y` defaults to `x`."""

    SLOTS = ("qx", "qy", "join")
    REQUIRED = ("join",)

    @classmethod
    def usual_slots(cls, classes: Sequence[type]) -> Sequence[str]:
        joins = any(not is_chain(c) and inputs_of_class(c) > 1 for c in classes[-1:])
        return (*cls.SLOTS[: len(classes) - 1], "join") if joins else cls.SLOTS

    def forward(self, x: Any, y: Any = None) -> Any:
        qx, qy, join = self.filled()
        assert join is not None
        return join(run(qx, x), run(qy, x if y is None else y))


class Transform(Slotted):
    """Runs `train` in training mode, and `eval` otherwise."""

    SLOTS = ("train", "eval")

    def forward(self, x: Any) -> Any:
        return run(self.filled()[0 if self.training else 1], x)


class Recur(Slotted):
    """`[out(y), *state]`, where `y, state = cell(in(x), state)`."""

    SLOTS = ("in", "cell", "out")
    REQUIRED = ("cell",)
    ALIASES: ClassVar = dict.fromkeys(("lstm", "gru", "rnn"), "cell")

    def __init__(self, detach: bool = True) -> None:
        super().__init__()
        self.detach = detach

    @classmethod
    def usual_slots(cls, classes: Sequence[type]) -> Sequence[str]:
        cells = [issubclass(child, nn.RNNBase) for child in classes]
        if sum(cells) > 1 or (len(cells) == 3 and (cells[0] or cells[2])):
            cause = "It holds one lstm, gru or rnn, with at most one row on each side."
            raise TableError(cause, column="depth")
        if any(cells):
            return cls.SLOTS[cells[0] :]
        return cls.SLOTS if len(cells) == 3 else ("in", "out")

    @classmethod
    def default_name(cls, slot: str, child: type) -> str:
        return child.__name__.lower() if issubclass(child, nn.RNNBase) else slot

    def forward(self, x: Any, h: Any = None, c: Tensor | None = None) -> list[Any]:
        before, cell, after = self.filled()
        assert cell is not None
        if lstm := next((m for m in cell.modules() if isinstance(m, nn.LSTM)), None):
            h = _lstm_state(lstm, h, c)
        elif c is not None:
            raise RuntimeError("Only an lstm takes a cell state c.")
        y, state = cell(run(before, x), h)
        states = state if isinstance(state, tuple) else (state,)
        return [run(after, y), *(s.detach() if self.detach else s for s in states)]

    def extra_repr(self) -> str:
        return f"detach={self.detach}"


def _lstm_state(lstm: nn.LSTM, h: Any, c: Tensor | None) -> Any:
    """An LSTM's (h, c). If only one is given, the other starts at zero."""
    if isinstance(h, tuple | list):
        return tuple(h)
    if h is not None and c is None:
        c = h.new_zeros((*h.shape[:-1], lstm.hidden_size))
    if h is None and c is not None:
        h = c.new_zeros((*c.shape[:-1], lstm.proj_size or lstm.hidden_size))
    return None if h is None else (h, c)


def _slotted(cls: type[Slotted], children: list[Any], **fields: Any) -> None:
    name = cls.__name__.lower()
    register(name, cls, "container", container=True, example_children=children, **fields)


_LINEAR = (1, "linear", "", "4, 4")
_slotted(Residual, [(1, "sequential"), (2, "linear", "", "4, 4"), (1, "tanh")])
_slotted(Fork, [_LINEAR, (1, "tanh")])
_slotted(SeqJoin, [_LINEAR, (1, "tanh"), (1, "cat", "", "dim=1")], inputs=[(2, 4), (2, 5)])
_slotted(Transform, [(1, "drop"), (1, "tanh")])
_slotted(Recur, [(1, "lstm", "", "4, 4"), _LINEAR], example={"detach": False}, inputs=[(5, 2, 4)])
