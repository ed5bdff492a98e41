"""A snapshot notices any change to a model, whichever shortcut its check takes."""

from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from workbench.execution.snapshot import ModuleSnapshot


def model_with_state():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.ReLU())
    model.config, model.steps = SimpleNamespace(width=1), OrderedDict(a=0, b=0)
    model.sizes, model.cache = [1, 2], {}
    return model


def rename_last_child(model):
    model._modules["last"] = model._modules.pop("2")


def widen_often(model):
    """Python specialises code that runs often, which must not hide its writes."""
    for width in range(2, 200):
        model.config.width = width


CHANGES = {
    "an attribute": lambda m: setattr(m[2], "inplace", True),
    "an equal value of another type": lambda m: setattr(m.config, "width", True),
    "a deleted attribute": lambda m: delattr(m.config, "width"),
    "a hot loop": widen_often,
    "a parameter": lambda m: setattr(m[0], "bias", None),
    "a first buffer": lambda m: m[2].register_buffer("scale", torch.ones(1)),
    "a name": rename_last_child,
    "an order": lambda m: m.steps.move_to_end("a"),
    "a list": lambda m: m.sizes.reverse(),
    "an empty dict": lambda m: m.cache.update({"key": 1}),
    "a class": lambda m: setattr(m[2], "__class__", nn.SiLU),
    "freezing": lambda m: m[0].requires_grad_(False),
    "a forward hook": lambda m: m[0].register_forward_hook(print, with_kwargs=True),
    "a forward hook without a handle": lambda m: m[0]._forward_pre_hooks.update(own=print),
    "a backward hook": lambda m: m[0].register_full_backward_pre_hook(print),
    "a state-dict hook": lambda m: m[0].register_load_state_dict_post_hook(print),
}


def outline(model):
    config = [(name, repr(value)) for name, value in vars(model.config).items()]
    return [(type(module), repr(vars(module))) for module in model.modules()], config


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_noticed_and_taken_back(change):
    model = model_with_state()
    snapshot, before = ModuleSnapshot(model.modules()), outline(model)
    assert snapshot.is_current()

    change(model)

    assert not snapshot.is_current()
    assert not snapshot.is_current(), "Asking must not make it forget."
    snapshot.restore()
    assert snapshot.is_current()
    assert outline(model) == before


def test_writes_that_leave_all_as_it_was_are_no_change():
    model = model_with_state()
    snapshot = ModuleSnapshot(model.modules())

    model.eval().train()
    model[0].register_full_backward_pre_hook(print).remove()

    assert snapshot.is_current()
    model.eval()
    assert not snapshot.is_current()


def test_a_hook_without_a_handle_is_taken_back():
    snapshot = ModuleSnapshot([layer := nn.ReLU()])
    layer._backward_pre_hooks["own"] = print

    snapshot.restore()

    assert not layer._backward_pre_hooks
