"""Every analysis, on generated modules with awkward state, against plain PyTorch."""

import array
import itertools
import logging
import random
import weakref
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import workbench as wb

Pair = namedtuple("Pair", "first second")
GLOBALS = {}
calls = 0


@dataclass(slots=True)
class Slotted:
    value: object = None


@dataclass(frozen=True)
class Frozen:
    items: list = field(default_factory=list)


class Callable:
    def __init__(self, value):
        self.value = value

    def __call__(self):
        return self.value


class Settings(dict):
    __getattr__ = dict.get


def closure(value):
    return lambda: value


def in_array(value):
    made = np.empty(1, object)
    made[0] = value
    return made


def on_parameter(value):
    parameter = nn.Parameter(torch.ones(1))
    parameter.extra = value
    return parameter


def in_global(value):
    GLOBALS[key := len(GLOBALS)] = value
    return key


def in_class(value):
    return type("Holder", (), {"value": value})()


def in_unregistered_module(value):
    module = nn.Identity()
    module.value = value
    return [module]


# How to wrap a value, and how `forward` gets it back.
WRAPPERS = {
    "list": (lambda v: [0, v], lambda w: w[1]),
    "tuple": (lambda v: (0, v), lambda w: w[1]),
    "namedtuple": (lambda v: Pair(0, v), lambda w: w.second),
    "dict": (lambda v: {"a": v}, lambda w: w["a"]),
    "ordered": (lambda v: OrderedDict(a=v), lambda w: w["a"]),
    "dict subclass": (lambda v: Settings(a=v), lambda w: w.a),
    "deque": (lambda v: deque([v]), lambda w: w[0]),
    "namespace": (lambda v: SimpleNamespace(a=v, log=logging.getLogger()), lambda w: w.a),
    "slots": (Slotted, lambda w: w.value),
    "frozen": (lambda v: Frozen([v]), lambda w: w.items[0]),
    "callable": (Callable, lambda w: w()),
    "method": (lambda v: Callable(v).__call__, lambda w: w()),
    "closure": (closure, lambda w: w()),
    "default": (lambda v: lambda value=v: value, lambda w: w()),
    "partial": (lambda v: partial(lambda value: value, value=v), lambda w: w()),
    "object array": (in_array, lambda w: w[0]),
    "parameter's attribute": (on_parameter, lambda w: w.extra),
    "global": (in_global, lambda w: GLOBALS[w]),
    "class attribute": (in_class, lambda w: type(w).value),
    "unregistered module": (in_unregistered_module, lambda w: w[0].value),
}


def remember(store, x):
    """Adds the last input, so that one left over from an analysis would show."""
    previous, store.value = store.value, x.detach()
    return 0 if previous is None else previous.mean()


def count_in_global(_, x):
    global calls
    calls += 1
    return calls


def count_in_class(cls, x):
    cls.calls = getattr(cls, "calls", 0) + 1
    return cls.calls


def count_by_key(counts, x):
    counts["calls"] += 1
    return counts["calls"]


def count_in_place(numbers, x):
    numbers[0] += 1
    return float(numbers[0])


def log_in_frame(frame, x):
    frame.loc[0, "calls"] += 1
    frame.loc[len(frame)] = 0, None
    return float(frame.loc[0, "calls"] + len(frame))


# How to make some state, and a use of it that changes it and gives a number to add to the output.
STATES = {
    "namespace": (lambda: SimpleNamespace(value=None), remember),
    "slots": (Slotted, remember),
    "deque": (lambda: deque(maxlen=2), lambda s, x: s.append(x.detach()) or sum(s).mean()),
    "list": (list, lambda s, x: s.append(x.detach()) or len(s) + s[0].mean()),
    "set": (set, lambda s, x: s.add(len(s)) or len(s)),
    "defaultdict": (lambda: defaultdict(int), count_by_key),
    "counter": (Counter, count_by_key),
    "array": (lambda: np.zeros(4)[::2], count_in_place),
    "array.array": (lambda: array.array("d", [0]), count_in_place),
    "bytearray": (lambda: bytearray(1), count_in_place),
    "series": (lambda: pd.Series([0.0]), count_in_place),
    "frame": (lambda: pd.DataFrame([{"calls": 0, "last": torch.ones(2)}]), log_in_frame),
    "tensor": (lambda: torch.zeros(1), lambda s, x: s.add_(1 + x.detach().mean()).clone()),
    "tensor as numpy": (lambda: torch.zeros(1), lambda s, x: count_in_place(s.numpy(), x)),
    "iterator": (itertools.count, lambda s, x: next(s)),
    "own random": (lambda: random.Random(0), lambda s, x: s.random()),
    "own numpy": (lambda: np.random.default_rng(0), lambda s, x: s.random()),
    "own legacy numpy": (lambda: np.random.RandomState(0), lambda s, x: s.normal()),
    "own torch": (
        lambda: torch.Generator().manual_seed(0),
        lambda s, x: torch.rand(1, generator=s),
    ),
    "global random": (int, lambda s, x: random.random() + np.random.rand() + torch.rand(1)),
    "global name": (int, count_in_global),
    "class": (lambda: type("Counts", (), {}), count_in_class),
}


class Awkward(nn.Module):
    def __init__(self, parts, weight_wrappers):
        super().__init__()
        self.fc, self.gain = nn.Linear(3, 3), nn.Parameter(torch.full((3,), 2.0))
        self.parts = [
            (*wrapped(STATES[state][0](), wrappers), STATES[state][1]) for state, wrappers in parts
        ]
        self.hidden_gain = wrapped(self.gain, weight_wrappers)

    def forward(self, x):
        y = self.fc(x) * unwrapped(*self.hidden_gain)
        for value, getters, use in self.parts:
            y = y + use(unwrapped(value, getters), y)
        return y


def wrapped(value, names):
    for name in names:
        value = WRAPPERS[name][0](value)
    return value, [WRAPPERS[name][1] for name in reversed(names)]


def unwrapped(value, getters):
    for get in getters:
        value = get(value)
    return value


def fresh(*recipe):
    global calls
    calls = 0
    GLOBALS.clear()
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    return Awkward(*recipe)


def edit_and_undo(model, x):
    bench, state = wb.Workbench(model, x), torch.get_rng_state()
    bench.replace("fc", "linear", "out_features=3").drift()
    bench.undo()
    torch.set_rng_state(state)  # The edit drew weights.


X, LABELS = torch.linspace(-1, 1, 12).view(4, 3), torch.tensor([0, 1, 2, 0])
ANALYSES = {
    "shapes": wb.shapes,
    "capture": lambda model, x: wb.capture(model, x).frame(),
    "display": lambda model, x: wb.Workbench(model, x)._repr_mimebundle_(),
    "diagnose": lambda model, x: wb.diagnose(model, (x, LABELS), steps=2),
    "gradcheck": wb.gradcheck,
    "parity": lambda model, x: wb.parity(model, x, dtype=torch.float32),
    "drift": edit_and_undo,
}
nesting = st.lists(st.sampled_from(list(WRAPPERS)), max_size=3)
recipes = st.tuples(
    st.lists(st.tuples(st.sampled_from(list(STATES)), nesting), min_size=1, max_size=4), nesting
)


def assert_as_if_unseen(recipe, analysis):
    model = fresh(*recipe)
    expected = [model(X) for _ in range(3)]
    model = fresh(*recipe)
    found = []
    for _ in range(3):
        analysis(model, X)
        found.append(model(X))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("analysis", ["shapes", "capture"])
def test_each_kind_of_state_behind_each_wrapper(analysis):
    for state in STATES:
        assert_as_if_unseen(([(state, [wrapper]) for wrapper in WRAPPERS], []), ANALYSES[analysis])


@pytest.mark.parametrize("analysis", ANALYSES)
@settings(max_examples=12)
@given(recipes)
def test_a_model_goes_on_as_if_it_had_not_been_analysed(analysis, recipe):
    assert_as_if_unseen(recipe, ANALYSES[analysis])


@given(recipes)
def test_a_capture_has_the_figures_of_plain_pytorch(recipe):
    model = fresh(*recipe)
    capture = wb.capture(model, X, target=LABELS)
    nn.functional.cross_entropy(output := model(X), LABELS).backward()

    torch.testing.assert_close(capture.activations[""], output)
    torch.testing.assert_close(
        capture.weight_gradients, {name: p.grad for name, p in model.named_parameters()}
    )


class Tagged(nn.Parameter):
    def doubled(self):
        return 2 * self


def clip(parameter):
    parameter.grad.clamp_(-0.1, 0.1)


class Unusual(nn.Module):
    """Reaches each parameter by another road."""

    def __init__(self):
        super().__init__()
        for name in ("hooked", "clipped", "keyed", "viewed", "weak", "scaled"):
            self.register_parameter(name, nn.Parameter(torch.randn(3, 3)))
        self.tagged = Tagged(torch.randn(3, 3))
        self.hooked.register_hook(lambda gradient: gradient * 0)
        self.clipped.register_post_accumulate_grad_hook(clip)
        self.masks = {self.keyed: torch.eye(3)}
        self.turned, self.reference = self.viewed.t(), weakref.ref(self.weak)
        self.scaled.scale = 3

    def forward(self, x):
        weights = self.hooked + self.clipped + self.keyed * self.masks[self.keyed] + self.turned
        return x @ (
            weights + self.reference() + self.scaled * self.scaled.scale + self.tagged.doubled()
        )


def test_gradients_of_parameters_with_hooks_attributes_and_aliases():
    model = Unusual()
    held = list(model.parameters())

    def loss(output):
        return output.square().sum() + held[2].square().sum()

    assert wb.shapes(model, X).at["", "output"] == (4, 3)
    capture = wb.capture(model, X, loss=loss)
    assert all(parameter.grad is None for parameter in held)
    loss(model(X)).backward()

    torch.testing.assert_close(
        capture.weight_gradients, {name: p.grad for name, p in model.named_parameters()}
    )


def test_an_optimiser_in_the_backward_pass_does_not_step():
    model = nn.Linear(3, 3)
    optimizers = {p: torch.optim.Adam([p]) for p in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    before = model.weight.clone()

    capture = wb.capture(model, X, loss=torch.sum)

    torch.testing.assert_close(capture.weight_gradients["weight"], X.sum(0).expand(3, 3))
    assert torch.equal(model.weight, before)
    assert not any(optimizer.state for optimizer in optimizers.values())


class Adapting(nn.Module):
    """Trains itself on each batch, and freezes a part."""

    def __init__(self):
        super().__init__()
        self.fc, self.head = nn.Linear(3, 3), nn.Linear(3, 3)
        self.optimizer = torch.optim.Adam(self.fc.parameters())

    @torch.enable_grad()
    def forward(self, x):
        self.head.requires_grad_(False)
        self.fc(x).square().sum().backward()
        self.optimizer.step()
        return self.head(self.fc(x))


@pytest.mark.parametrize("analysis", ["shapes", "capture", "diagnose"])
def test_a_model_that_trains_itself_does_not(analysis):
    model = Adapting()
    model.fc.weight.grad = torch.ones(3, 3)
    before = model.fc.weight.clone()

    ANALYSES[analysis](model, X)

    assert torch.equal(model.fc.weight, before)
    assert torch.equal(model.fc.weight.grad, torch.ones(3, 3))
    assert model.head.weight.requires_grad
    assert not model.optimizer.state


@pytest.mark.parametrize("analysis", ["shapes", "diagnose"])
def test_a_scripted_part_keeps_its_statistics(analysis):
    model = nn.Sequential(nn.Linear(3, 3), torch.jit.script(nn.BatchNorm1d(3)))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    ANALYSES[analysis](model, X)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("analysis", ["shapes", "capture"])
def test_an_input_object_that_forward_writes_to_stays_as_it_was(analysis):
    class Writer(nn.Linear):
        def forward(self, data):
            data.value = super().forward(data.value)
            return data.value

    data = Callable(X)
    ANALYSES[analysis](Writer(3, 5), data)
    assert data.value is X
