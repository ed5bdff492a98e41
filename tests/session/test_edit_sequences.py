"""Random edits with an example: the model matches its table, and undo restores every bit."""

import copy

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import workbench as wb
from tests.support.handwritten import CASES, Net, conv, norm, pictures
from tests.support.models import assert_same_state, fingerprint


def mixed():
    block = Net(lambda m, x: x + m.gain * m.body(x), gain=nn.Parameter(torch.rand(6, 1, 1)))
    block.body = nn.Sequential(conv(6, 4), norm(4), nn.ReLU(), conv(4, 6, 3, groups=2))
    dense = Net(lambda m, x: torch.cat([m.a(x), x], 1), a=conv(6, 2))
    head = [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32, 5), nn.LayerNorm(5), nn.Linear(5, 3)]
    return nn.Sequential(conv(3, 6), block, dense, *head)


MODELS = [(mixed, pictures)] * len(CASES) + [case[:2] for case in CASES.values()]
SIZES = (
    "in_features",
    "out_features",
    "in_channels",
    "out_channels",
    "num_features",
    "hidden_size",
)


def draw_edit(data, bench):
    table = bench.table
    path = data.draw(st.sampled_from(list(table.index)))
    sizes = [(p, name) for p, options in table.options.items() for name in SIZES if name in options]
    if sizes and data.draw(st.booleans()):
        path, name = data.draw(st.sampled_from(sizes))
        follow = data.draw(st.sampled_from([True, True, True, False]))
        return bench.set, [path], {name: data.draw(st.integers(1, 16)), "follow": follow}
    others = [
        (bench.set, [path], {"kernel_size": 3, "padding": 1}),
        (bench.set, [path], {"bias": False}),
        (bench.insert, ["conv2d", "out_channels=6, kernel_size=1"], {"after": path}),
        (bench.insert, ["linear", "out_features=4"], {}),
        (bench.replace, [path, "gelu"], {}),
        (bench.duplicate, [path], {}),
        (bench.remove, [path], {}),
        (bench.freeze, [path], {}),
        (bench.init, [path, "xavier_normal"], {}),
        (bench.undo, [], {}),
        (bench.redo, [], {}),
    ]
    return data.draw(st.sampled_from(others))


@settings(max_examples=25)
@given(st.data())
def test_random_edit_sequences(data):
    torch.manual_seed(0)
    make, inputs = data.draw(st.sampled_from(MODELS))
    model, x = make().eval(), inputs()
    optimizer = torch.optim.Adam(model.parameters())
    model(x).sum().backward()
    optimizer.step()
    bench = wb.Workbench(model, x, optimizer=optimizer)
    start, state = fingerprint(model), copy.deepcopy(optimizer.state_dict())

    for _ in range(6):
        verb, args, named = draw_edit(data, bench)
        before, ran = fingerprint(bench.model), bench.problems.empty
        try:
            verb(*args, **named)
        except wb.TableError:
            assert fingerprint(bench.model) == before
        shapes, built = bench.shapes, wb.build(bench.table)
        assert_same_state(built, bench.model)
        assert shapes.equals(wb.shapes(built, x))
        assert {*optimizer.param_groups[0]["params"]} == {*bench.model.parameters()}
        if shapes.problem.isna().all():
            assert wb.capture(built, x).activations[""].shape == shapes.at["", "output"]
        else:
            assert not (ran and named.get("follow"))

    for _ in range(6):
        bench.undo()
    assert fingerprint(bench.model) == start
    torch.testing.assert_close(optimizer.state_dict()["state"], state["state"], rtol=0, atol=0)
