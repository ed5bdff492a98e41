"""Models for test_to_python.py, and the program that runs generated source without workbench."""

import runpy
import sys
import traceback
import weakref
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from tests.support.models import Block


def mix(module, x):
    return module.fc(x) * module.gain + module.shift


def scaled(factor, module, args, output):
    return factor * output


def shifted(module, args, named):
    return (args[0] + 1,), named


class Holder(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        vars(self).update(attributes)


class Valve(nn.Module):
    """Draws values that its state_dict lacks, and lists a child a second time."""

    def __init__(self, width, scale=1.0):
        super().__init__()
        self.scale = scale
        self.inner = Block(width)
        self.gate = nn.Sigmoid()
        self.steps = [self.gate]
        self.noise = torch.rand(width)
        self.register_buffer("offset", torch.rand(width), persistent=False)

    def forward(self, x):
        return self.scale * self.inner(x) * self.gate(self.steps[0](x)) + self.noise + self.offset


class Stubborn(nn.Module):
    """Changes when its mode is set, as a LoRA layer that merges its weights does."""

    switches = 0

    def train(self, mode=True):
        self.switches += 1
        return super().train(mode)

    def forward(self, x):
        return x * self.switches


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.low = nn.Linear(4, 4).bfloat16()
        self.norm = nn.LayerNorm(4)
        self.norm.register_buffer("fine", torch.rand(4, dtype=torch.float64), persistent=False)
        self.unused = nn.Linear(4, 4)
        self.unused.bias.data = self.unused.bias.data.half()
        self.complex = nn.Linear(4, 4, dtype=torch.complex64)
        self.count = nn.Parameter(torch.arange(4), requires_grad=False)

    def forward(self, x):
        x = self.norm(self.low(x.bfloat16()).float())
        return x * self.norm.fine + self.count + self.complex(x + 1j)


class Loose(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(50, 4).T, persistent=False)
        self.register_buffer("low", torch.randn(50).bfloat16(), persistent=False)
        self.register_buffer("order", torch.arange(50).view(1, 50), persistent=False)
        self.masks = {
            "causal": torch.full((3, 3), -torch.inf).triu(1),
            "keep": torch.rand(50) > 0.5,
        }
        self.array = np.linspace(0, 1, 50)
        self.third = torch.tensor(1 / 3)

    def forward(self, x):
        x = (x[..., None] * self.table).amax(-2) + self.low + self.order
        x = x * self.masks["keep"] * self.third
        return x + torch.from_numpy(self.array), self.masks["causal"]


class Config(SimpleNamespace):
    pass


class Wired(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.config = Config(scale=2)
        self.config.me = self.config
        self.steps = [self.layer, self.layer.forward, nn.Dropout().eval(), partial(torch.mul, 2)]
        self.child = Holder(parent=weakref.ref(self), config=self.config, weights=[self.layer.bias])

    def forward(self, x):
        return sum(step(x) for step in self.steps) * self.child.parent().config.scale


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.layer.register_forward_pre_hook(shifted, with_kwargs=True)
        self.handle = self.layer.register_forward_hook(partial(scaled, 2))

    def forward(self, x):
        return self.layer(x)


def leaves(value):
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return [leaf for item in items for leaf in leaves(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def observe(model, *args, **named):
    """What a copy must agree on: its tree, modes, tensors, what is shared, and its outputs."""
    torch.default_generator.manual_seed(1)
    with torch.no_grad():
        outputs = leaves(model(*args, **named)) if args or named else []
    first = {}
    modules = [
        (path, type(module).__qualname__, module.training, first.setdefault(id(module), path))
        for path, module in model.named_modules(remove_duplicate=False)
    ]
    tensors = {
        name: (str(t.dtype), t.requires_grad, first.setdefault(id(t), name))
        for listing in (model.named_parameters, model.named_buffers)
        for name, t in listing(remove_duplicate=False)
    }
    order = [name for name, _ in model.named_parameters()]  # An optimizer's state goes by it.
    return {"facts": (sorted(modules), tensors, order), "outputs": outputs}


if __name__ == "__main__":
    sys.modules["workbench"] = None  # Importing it now fails.
    for file in Path(sys.argv[1]).glob("*.py"):
        state, args = torch.load(file.with_suffix(".in"), mmap=True)
        try:
            model = runpy.run_path(str(file))["build"]()
            if "lazy" in file.name:  # Torch's lazy instance norms cannot load before a call.
                model(*args)
            model.load_state_dict(state)
            found = observe(model, *args)
        except Exception:
            found = traceback.format_exc()
        torch.save(found, file.with_suffix(".found"))
        file.with_suffix(".in").unlink()
