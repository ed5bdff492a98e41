"""Torch's recurrent constructors take `*args`, so their signatures are spelled out here."""

import inspect
from typing import Any, Literal

from torch import nn

from workbench.catalog.registry import register


def _all_options(
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    nonlinearity: Literal["tanh", "relu"] = "tanh",
    bias: bool = True,
    batch_first: bool = False,
    dropout: float = 0.0,
    bidirectional: bool = False,
    proj_size: int = 0,
) -> None: ...


def _signature(name: str) -> inspect.Signature:
    only_for = {"nonlinearity": "RNN", "proj_size": "LSTM"}
    options = inspect.signature(_all_options).parameters.values()
    return inspect.Signature([p for p in options if only_for.get(p.name, name) == name])


def _recurrent(name: str, gates: int, **fields: Any) -> None:
    register(
        name.lower(),
        getattr(nn, name),
        "recurrent",
        example={"input_size": 4, "hidden_size": 3},
        stacked=dict.fromkeys(("weight_ih", "weight_hh", "bias"), gates),
        reads=("input_size", -1),
        **fields,
    )


for name, gates in {"RNN": 1, "GRU": 3, "LSTM": 4}.items():
    _recurrent(name, gates, inputs=[(5, 2, 4)], signature=_signature(name))
    _recurrent(f"{name}Cell", gates, choices={"nonlinearity": ("tanh", "relu")})
