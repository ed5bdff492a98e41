"""Reads a step's weights and their gradients, and then how far the optimiser moved them."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from workbench.engine.spread import local
from workbench.probe.live.digest import Tally
from workbench.probe.live.guard import Guard
from workbench.probe.live.readings import (
    WEIGHT_SAMPLE_SIZE,
    Reading,
    is_readable,
    read,
    read_change,
)


class Weights:
    def __init__(self, parameters: Mapping[str, Tensor], tally: Tally, guard: Guard) -> None:
        self.tally = tally
        self._trainable: list[tuple[str, Tensor, Reading]] = []
        for path, parameter in parameters.items():
            if is_lazy(parameter) or parameter.is_meta:
                tally.readings[path, 0, "weight"] = None
                guard.note(f"{path} is uninitialised, so it has no figures.", warn=False)
            elif is_readable(values := local(parameter)):
                tally.readings[path, 0, "weight"] = reading = read(values, WEIGHT_SAMPLE_SIZE)
                if parameter.grad is not None and is_readable(gradient := local(parameter.grad)):
                    tally.readings[path, 0, "weight_gradient"] = read(gradient)
                if parameter.requires_grad and parameter.layout is torch.strided:
                    self._trainable.append((path, values, reading))
            elif values.numel():
                guard.note(f"Weights that are a {type(values).__name__} are left out.")

    @np.errstate(all="ignore")
    def read_updates(self) -> None:
        for path, parameter, before in self._trainable:
            self.tally.readings[path, 0, "update"] = read_change(parameter, before)
