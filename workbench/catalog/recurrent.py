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


for cls, signature in {nn.RNN: _rnn, nn.GRU: _gru, nn.LSTM: _lstm}.items():
    register(
        cls.__name__.lower(),
        cls,
        "recurrent",
        example={"input_size": 4, "hidden_size": 3},
        input_shape=(5, 2, 4),
        signature=signature,
        reads=("input_size", -1),
    )
