"""The runner's observers and patches, against forward hooks."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from workbench.execution.gradient_hooks import on_gradient
from workbench.execution.observers import Collector, Observer, Site
from workbench.execution.run import ForwardError, run


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head = nn.Linear(3, 3), nn.Linear(3, 2)

    def forward(self, x):
        return self.head(self.fc(self.fc(x)))


class Outputs(Observer):
    def __init__(self):
        self.by_site = {}

    def leave(self, call, output):
        self.by_site[call.site] = output.clone()


def test_an_observer_sees_each_call_as_a_forward_hook_does():
    model, x, outputs, hooked = Twice(), torch.randn(4, 3), Outputs(), []
    run(model, x, observers=[outputs])
    for module in model.modules():
        module.register_forward_hook(lambda _, __, output: hooked.append(output))
    model(x)

    assert list(outputs.by_site) == [("fc", 0), ("fc", 1), ("head", 0), ("", 0)]
    torch.testing.assert_close(list(outputs.by_site.values()), hooked)


def test_a_patch_replaces_one_call_or_all_calls_of_a_row():
    model, x = Twice(), torch.randn(4, 3)
    fc, head = model.fc, model.head
    first = run(model, x, patches={Site("fc", 0): torch.tanh})
    both = run(model, x, patches={"fc": torch.tanh})
    torch.testing.assert_close(first.output, head(fc(fc(x).tanh())))
    torch.testing.assert_close(both.output, head(fc(fc(x).tanh()).tanh()))


def test_backward_fills_the_copies_and_not_the_model():
    model, x = Twice(), torch.randn(4, 3)
    execution = run(model, x, backward=True, loss=lambda execution: execution.output.sum())
    assert model.fc.weight.grad is None
    model(x).sum().backward()
    torch.testing.assert_close(execution.parameters["fc.weight"].grad, model.fc.weight.grad)


@pytest.mark.parametrize("tensors", ["real", "shared", "recorded", "fake"])
def test_a_failure_names_the_call(tensors):
    model = Twice()
    model.fc = nn.Linear(3, 5)
    with pytest.raises(ForwardError) as caught:
        run(model, torch.randn(4, 3), tensors=tensors)
    assert caught.value.call.site == Site("fc", 1)


def test_an_observer_gets_the_gradients_that_exist():
    class Gradients(Observer):
        def leave(self, call, output):
            on_gradient(output, lambda gradient: seen.update({call.path: gradient}))

    model = nn.Sequential(nn.Tanh(), nn.Linear(3, 2), nn.ReLU(inplace=True))
    x, seen = torch.randn(4, 5, 3), {}
    run(model, x, observers=[Gradients()], loss=lambda done: done.output.sum(), backward=True)

    hidden = model[:2](x)
    assert seen.keys() == {"", "1", "2"}
    torch.testing.assert_close(seen["1"], *torch.autograd.grad(hidden.relu().sum(), hidden))


class Forgiving(Twice):
    def forward(self, x):
        try:
            return super().forward(x)
        except ZeroDivisionError:
            return x


@pytest.mark.parametrize("model", [Twice, Forgiving])
@pytest.mark.parametrize("method", ["around_pass", "around_forward", "enter", "leave", "patch"])
def test_an_observers_own_bug_is_not_blamed_on_the_model(method, model):
    def bug(*args):
        if getattr(args[0], "path", "head") == "head":
            raise ZeroDivisionError

    observer, patches = Observer(), {"head": bug} if method == "patch" else {}
    setattr(observer, method, bug)
    with pytest.raises(ZeroDivisionError):
        run(model(), torch.randn(4, 3), observers=[observer], patches=patches)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoints_recomputation_is_a_rerun_and_no_call(reentrant):
    class Checkpointed(Twice):
        def forward(self, x):
            return checkpoint(self.head, self.fc(x), use_reentrant=reentrant)

    model, calls, again = Checkpointed(), Collector(), []
    calls.rerun = again.append
    run(model, torch.randn(4, 3), observers=[calls], loss=lambda e: e.output.sum(), backward=True)

    assert [each.call.path for each in calls.calls] == ["fc", "head", ""]
    assert again == [model.head]


def test_backward_needs_a_loss():
    with pytest.raises(TypeError, match="needs a `loss`"):
        run(Twice(), torch.randn(4, 3), backward=True)
