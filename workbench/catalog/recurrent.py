"""Torch's recurrent constructors take `*args`, so their signatures are spelled out here."""

from typing import Literal

from torch import nn

from workbench.catalog.registry import register


def _rnn(
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    nonlinearity: Literal["tanh", "relu"] = "tanh",
    bias: bool = True,
    batch_first: bool = False,
    dropout: float = 0.0,
    bidirectional: bool = False,
) -> None: ...


def _gru(
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    bias: bool = True,
    batch_first: bool = False,
    dropout: float = 0.0,
    bidirectional: bool = False,
) -> None: ...


def _lstm(
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    bias: bool = True,
    batch_first: bool = False,
    dropout: float = 0.0,
    bidirectional: bool = False,
    proj_size: int = 0,
) -> None: ...


def _gates(cls: type) -> dict[str, int]:
    count = {"LSTM": 4, "GRU": 3}.get(cls.__name__.removesuffix("Cell"), 1)
    return dict.fromkeys(("weight_ih", "weight_hh", "bias"), count)


for cls, signature in {nn.RNN: _rnn, nn.GRU: _gru, nn.LSTM: _lstm}.items():
    register(
        cls.__name__.lower(),
        cls,
        "recurrent",
        example={"input_size": 4, "hidden_size": 3},
        inputs=[(5, 2, 4)],
        signature=signature,
        stacked=_gates(cls),
        reads=("input_size", -1),
    )

for cell in (nn.RNNCell, nn.GRUCell, nn.LSTMCell):
    register(
        cell.__name__.lower(),
        cell,
        "recurrent",
        example={"input_size": 4, "hidden_size": 3},
        stacked=_gates(cell),
        choices={"nonlinearity": ("tanh", "relu")},
        reads=("input_size", -1),
    )
