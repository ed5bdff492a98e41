"""`capture(patch=...)`, against forward hooks and autograd."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.analysis.test_operations import Net, X
from tests.support.models import Block, cnn, fingerprint, images, mlp
from tests.support.pretrained import IDS, llama

close = torch.testing.assert_close


def output(model, patch, x=X):
    return wb.capture(model, x, patch=patch).activations[""]


def hooked(model, functions):
    model = copy.deepcopy(model)
    for path, function in functions.items():
        model.get_submodule(path).register_forward_hook(lambda _, __, out, f=function: f(out))
    return model


def gradients(model, x=X):
    model(x).square().sum().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def squares(output):
    return output.square().sum()


@pytest.mark.parametrize("seed", range(12))
def test_any_patches_give_the_outputs_and_gradients_of_hooks(seed):
    rng, value = random.Random(seed), torch.randn(4)
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), Block(), Block(), nn.Linear(4, 2))
    kinds = [
        ("zero", torch.zeros_like),
        ("mean", lambda x: x.mean(0).expand_as(x).clone()),
        (value, lambda x: value.expand_as(x).clone()),
        (torch.sin, torch.sin),
        (lambda x: x.mul_(3), lambda x: x * 3),
    ]
    paths = rng.sample(["0", "1", "2", "2.act", "2.inner", "3.inner"], 2)
    chosen, before = {path: rng.choice(kinds) for path in paths}, fingerprint(model)
    found = wb.capture(model, X, loss=squares, patch={p: kind[0] for p, kind in chosen.items()})
    assert fingerprint(model) == before
    reference = hooked(model, {path: kind[1] for path, kind in chosen.items()})
    close(found.activations[""], reference(X))
    for name, gradient in gradients(reference).items():
        close(
            *(
                0.0 if g is None or not g.any() else g
                for g in (found.weight_gradients[name], gradient)
            )
        )


def test_the_mean_of_one_sample_is_over_all_its_values():
    model = mlp()
    close(output(model, {"0": "mean"}, X[:1]), model[1:](model[0](X[:1]).mean().expand(1, 6)))


def test_another_captures_value_is_not_spoilt_and_the_patched_row_has_a_gradient():
    model = cnn().eval()
    clean = wb.capture(model, images())
    value = clean.activations["features.1"]
    before = value.clone()
    found = wb.capture(model, -images(), patch={"features.1": value})
    assert torch.equal(value, before)
    close(found.activations[""], clean.activations[""])
    close(found.gradients["features.1"], clean.gradients["features.1"])
    assert "Patched: features.1" in repr(found).replace('"', "")


def test_operations_are_patched_by_path_or_pattern_without_being_asked_for():
    model = Net(lambda m, x: m.a(x).relu() + m.b(x).relu().exp())
    found = wb.capture(model, X, patch={":relu_2": "zero"})
    close(found.activations[""], model.a(X).relu() + 1)
    assert list(found.activations) == ["a", "b", ":relu_2", ""]
    close(output(model, {":relu": 2, "*:relu": "zero"}), torch.full((3, 4), 3.0))


def test_one_call_of_a_row_can_be_patched():
    model = Net(lambda m, x: m.a(m.a(x)))
    close(output(model, {"a": wb.capture(model, -X).calls["a"]}), model(-X))
    close(output(model, {("a", 1): torch.tanh}), model.a(model.a(X)).tanh())
    close(output(model, {"a": torch.tanh, ("a", 0): "zero"}), model.a.bias.tanh().expand(3, 4))


def assign(m, y):
    y[0] = 1


@pytest.mark.parametrize(
    ("path", "write"),
    [
        (":relu", lambda m, y: y.relu_()),
        (":relu", lambda m, y: F.relu(y, True)),
        (":setitem", assign),
        ("act", lambda m, y: m.act(y)),
    ],
)
def test_a_patch_reaches_a_write_whose_result_is_ignored(path, write):
    def forward(m, x, after=lambda y: y):
        write(m, y := m.a(x))
        return m.b(after(y))

    model = Net(forward, a=nn.Linear(4, 4), act=nn.ReLU(inplace=True), b=nn.Linear(4, 2))
    found = wb.capture(model, X, loss=squares, patch={path: torch.cos})
    expected = forward(model, X, torch.cos)
    close(found.activations[""], expected)
    close(found.weight_gradients["a.bias"], *torch.autograd.grad(squares(expected), model.a.bias))


def test_a_patch_of_a_row_that_passes_its_input_on_leaves_that_input_alone():
    model = Net(lambda m, x: m.a(y := x.relu()) + y, a=nn.Dropout(inplace=True).eval())
    close(output(model, {"a": lambda y: y.zero_()}), X.relu())


def test_tuples_and_model_outputs():
    model = Net(lambda m, x: (found := m.a(x))[0] + found[1][0], a=nn.LSTM(4, 4))
    states, (last, _) = model.a(X)
    other = wb.capture(model, -X).activations
    close(output(model, {"a": other["a"]}), other[""])
    close(output(model, {"a": torch.zeros(4)}), last.expand(3, 4))
    close(output(model, {"a": lambda out: (None, (0 * out[1][0], None))}), states)
    model = llama()
    other = wb.capture(model, IDS.flip(1)).activations
    close(output(model, {"model": other["model"]}, IDS).logits, other[""].logits)
    assert not output(model, {"model": "zero"}, IDS).logits.any()


@pytest.mark.parametrize("how", ["leaf", "result", "function"])
def test_a_patchs_own_tensor_gets_its_gradient(how):
    model, vector = mlp(), torch.randn(6, requires_grad=True)
    value = vector if how == "leaf" else vector.exp()
    function = (lambda x: x * vector) if how == "function" else lambda x: value.expand_as(x)
    loss = squares(hooked(model, {"2": function})(X))
    (expected,) = torch.autograd.grad(loss, vector, retain_graph=True)
    for _ in range(2):
        wb.capture(model, X, loss=squares, patch={"2": function if how == "function" else value})
    close(vector.grad, 2 * expected)


def test_a_patch_made_of_the_models_own_weights_leaves_their_grad_alone():
    model = mlp()
    patch = {"0": model[0](-X), "2": lambda x: x * model[0].bias}
    assert wb.capture(model, X, patch=patch).weight_gradients["0.bias"].any()
    assert all(parameter.grad is None for parameter in model.parameters())


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, module, x):
        ctx.module, ctx.x = module, x.detach().requires_grad_()
        return module(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.module(ctx.x).backward(gradient)
        return None, ctx.x.grad


@pytest.mark.parametrize("how", [True, False, "by hand"])
def test_checkpointing_changes_no_gradient(how):
    def forward(m, x):
        return (
            Recompute.apply(m.a, x) if how == "by hand" else checkpoint(m.a, x, use_reentrant=how)
        )

    block = Block()
    for path in ("a.inner", "a:mul_2"):
        models = Net(forward, a=block), Net(lambda m, x: m.a(x), a=block)
        if how == "by hand" and ":" in path:
            with pytest.raises(wb.TableError, match="checkpointing"):
                wb.capture(models[0], X, patch={path: torch.sin})
        else:
            found, plain = (wb.capture(model, X, patch={path: torch.sin}) for model in models)
            close(found.weight_gradients, plain.weight_gradients)


def test_an_operation_keeps_its_path_under_transformers_checkpointing():
    model, patch = llama().train(), {"model.layers.1:add": torch.sin}
    plain = wb.capture(model, IDS, patch=patch)
    model.gradient_checkpointing_enable()
    close(wb.capture(model, IDS, patch=patch).weight_gradients, plain.weight_gradients)


@pytest.mark.parametrize(
    ("patch", "said"),
    [
        ("a", "is a dict"),
        ({0: "zero"}, "path as text"),
        ({"c": "zero"}, "no row 'c'"),
        ({":rleu": "zero"}, "did you mean ':relu'"),
        ({"*:gelu": "zero"}, "No operation matches"),
        ({"b": "zero"}, 'Row "b": The pass never calls it'),
        ({"b*": "zero"}, "calls no row that matches"),
        ({("a", 1): "zero"}, "no call 1"),
        ({"a": "zeros"}, "did you mean 'zero'"),
        ({"a": None}, "A patch is a tensor"),
        ({"a": torch.ones(2, 4)}, 'Row "a": A patch of 2×4 does not fit its output of 3×4'),
        ({"a": lambda x: x[:, :2]}, "3×2 does not fit"),
        ({"a": (X, X)}, "has 3×4 and 3×4"),
        ({":argmax": 0.5}, "float64 does not fit"),
    ],
)
def test_a_bad_patch_is_refused(patch, said):
    with pytest.raises(wb.TableError, match=said):
        output(Net(lambda m, x: m.a(x).relu() * x.argmax()), patch)


def test_without_backward_the_values_are_the_same_and_no_weight_is_copied_or_changed():
    model = nn.Sequential(nn.Embedding(50, 4, max_norm=0.5), nn.BatchNorm1d(6), nn.Dropout(), mlp())
    before, patch = fingerprint(model), {"3.1": "mean"}
    light, full = (wb.capture(model, IDS, patch=patch, backward=b) for b in (False, True))
    close(dict(light.activations), dict(full.activations))
    assert (light.loss, light.weight_gradients) == (pytest.approx(full.loss), {})
    assert fingerprint(model) == before


def test_grad_cam_repeats_the_patched_pass():
    model, scale = cnn().eval(), torch.randn(144)
    patch = {"flatten": lambda x: x * scale}
    found, plain = (
        wb.capture(model, images(), patch=patch),
        wb.capture(hooked(model, patch), images()),
    )
    close(*(each.grad_cam("features", target=3).data[0].z for each in (found, plain)))
    scale.neg_()
    with pytest.raises(wb.TableError, match="now gives other values"):
        found.grad_cam("features", target=4)


@pytest.mark.parametrize("path", [":matmul", ":softmax", "a"])
def test_attention_maps_show_the_patched_weights(path):
    model, x = Net(lambda m, x: (m.a(x) @ x.mT).softmax(-1) @ x), torch.randn(2, 3, 5, 4)
    other = wb.capture(model, x.flip(2), operations=True).activations
    found = wb.capture(model, x, operations=True, patch={path: other[path]})
    shown = torch.tensor(found.attention("", 1, head=2).data[0].z)
    close(shown, found.activations[":softmax"][1, 2])


def test_a_bench_patches_a_batch_and_not_its_model():
    bench = wb.Workbench(model := Net(lambda m, x: m.a(x).relu() + 1), X)
    close(bench.run_batch(patch={"*:relu": "zero"}).activations[""], torch.ones(3, 4))
    close(bench.run_batch().activations[""], model(X))
