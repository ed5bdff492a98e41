"""What a watched step should record, worked out with plain PyTorch."""

import copy
from collections import defaultdict

import pandas as pd
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map

import workbench as wb

KEY = ["path", "call", "what"]
EXACT = ["mean", "std", "norm", "nonfinite"]


def figures(*tensors):
    values = torch.cat([t.detach().to_dense().double().flatten().cpu() for t in tensors])
    finite = values[values.isfinite()]
    found = {"nonfinite": len(values) - len(finite), "zeros": (values == 0).double().mean().item()}
    if len(finite):
        std = finite.std().item() if len(finite) > 1 else 0.0
        found |= {"mean": finite.mean().item(), "std": std, "norm": finite.norm().item()}
        found |= {"min": finite.min().item(), "max": finite.max().item()}
    return found


def expected(model, loss, optimizer=None):
    """`loss` takes the model. Each row hands a clone on, so that nothing overwrites its output."""
    model, outputs = copy.deepcopy(model), defaultdict(list)

    def keep(path, output):
        kept = []

        def clone(value):
            if isinstance(value, PackedSequence):
                return value._replace(data=clone(value.data))
            if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
                return value
            kept.append(value)
            if value.requires_grad:
                value.retain_grad()
            return value.clone()

        output = tree_map(clone, output, is_leaf=lambda v: isinstance(v, PackedSequence))
        outputs[path].append(kept)
        return output

    for path, module in model.named_modules():
        module.register_forward_hook(lambda _, __, output, path=path: keep(path, output))
    model.zero_grad()
    loss(model).backward()
    rows = {}
    for path, calls in outputs.items():
        for call, kept in enumerate(calls):
            if kept:
                rows[path, call, "activation"] = figures(*kept)
            if gradients := [t.grad for t in kept if t.requires_grad and t.grad is not None]:
                rows[path, call, "gradient"] = figures(*gradients)
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    for name, parameter in model.named_parameters():
        rows[name, 0, "weight"] = figures(parameter)
        if parameter.grad is not None:
            rows[name, 0, "weight_gradient"] = figures(parameter.grad)
    if optimizer:
        optimizer(model.parameters()).step()
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                rows[name, 0, "update"] = figures(parameter - before[name])
    return pd.DataFrame(rows).T.rename_axis(KEY).sort_index()


def recorded(run, step=0):
    frame = run.frame()
    return frame[frame["step"] == step].set_index(KEY).sort_index()


def watch_one_step(model, loss):
    with wb.watch(model) as run:
        loss(model).backward()
    assert run.notes == []
    return recorded(run)


def assert_agree(found, wanted, columns=EXACT, rtol=1e-4):
    assert list(found.index) == list(wanted.index)
    # A mean near zero is only as accurate as the values that cancel in it.
    noise = rtol * wanted[["min", "max"]].abs().max(axis=1).fillna(0)
    for column in columns:
        slack = 0 if column == "nonfinite" else noise + rtol * wanted[column].abs()
        is_near = (found[column] - wanted[column]).abs() <= slack
        wrong = ~(is_near | (found[column].isna() & wanted[column].isna()))
        assert not wrong.any(), pd.concat([found[column], wanted[column]], axis=1)[wrong]


def assert_step_is_right(model, loss, **settings):
    state = torch.get_rng_state()
    wanted = expected(model, loss)
    torch.set_rng_state(state)
    found = watch_one_step(model, loss)
    assert_agree(found, wanted, **settings)
    return found
