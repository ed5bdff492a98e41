"""The graph container: its wiring, its checks and its edits."""

import gc
import pickle
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import workbench as wb
from tests.support.setups.parts import Net

UNET = [
    (0, "graph", "", "inputs=x, outputs=y"),
    (1, "conv2d", "down", "1, 4, 3, padding=1, inputs=x, outputs=skip"),
    (1, "maxpool2d", "pool", "2"),
    (1, "relu", "act"),
    (1, "upsample", "up", "scale_factor=2"),
    (1, "cat", "join", "dim=1, inputs=(skip, up)"),
    (1, "conv2d", "out", "8, 2, 1, outputs=y"),
]


def unet(model, x, act=F.relu):
    skip = model.down(x)
    return model.out(
        torch.cat([skip, F.interpolate(act(F.max_pool2d(skip, 2)), scale_factor=2)], 1)
    )


def picture():
    return torch.randn(2, 1, 8, 8)


@pytest.mark.parametrize("through", ["table", "pickle", ".csv", ".xlsx", ".safetensors"])
def test_a_unet_typed_by_hand(through, tmp_path):
    model, x = wb.build(UNET), picture()
    table = wb.table(pickle.loads(pickle.dumps(model)) if through == "pickle" else model)
    if through.startswith("."):
        wb.save(table, tmp_path / f"net{through}")
        table = wb.load(tmp_path / f"net{through}")
    model = wb.build(table)
    torch.testing.assert_close(model(x), unet(model, x))
    assert table.at["join", "options"] == {"dim": 1, "inputs": ("skip", "up"), "outputs": ("join",)}


def test_inputs_come_in_order_or_by_name_and_outputs_as_a_tuple():
    model = wb.build(
        [
            (0, "graph", "", "inputs=(a, b), outputs=(y, state, a)"),
            (1, "onnx.Sub", "less", "inputs=(a, b)"),
            (1, "gru", "rnn", "4, 3, outputs=(y, state)"),
        ]
    )
    a, b = torch.randn(2, 5, 4)
    for found in (model(a, b), model(a, b=b), model(b=b, a=a)):
        assert isinstance(found, tuple)
        torch.testing.assert_close(found, (*model.rnn(a - b), a))
    for args, named, said in [
        ((a,), {}, r"input 1 \(b\) is missing"),
        ((a, b, a), {}, "not 3"),
        ((a, b), {"c": a}, "'c'"),
    ]:
        with pytest.raises(wb.TableError, match=said):
            model(*args, **named)


@given(st.permutations(UNET[1:]))
def test_rows_may_stand_in_any_order(rows):
    table = wb.table(model := wb.build(UNET))
    x = picture()
    torch.testing.assert_close(wb.build(table.loc[["", *(row[2] for row in rows)]])(x), model(x))


def test_a_value_is_freed_after_its_last_use():
    model, refs, alive = wb.build(UNET), {}, {}
    for name, row in model.named_children():

        def note(module, args, output, name=name):
            gc.collect(0)
            alive[name] = [other for other, ref in refs.items() if ref() is not None]
            refs[name] = weakref.ref(output)

        row.register_forward_hook(note)
    with torch.no_grad():
        model(picture())
    assert alive["up"] == ["down", "act"]
    assert alive["out"] == ["join"]


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (
            (1, "cat", "join", "inputs=(skp, up)"),
            "Input 0 is 'skp', an unknown value.*did you mean 'skip'",
        ),
        ((1, "cat", "join", "inputs=(y, up)"), "cycle: it needs 'out', which needs 'join'"),
        (
            (1, "relu", "join", "inputs=(skip, up)"),
            "Wrong number of inputs: relu takes at most 1, not 2",
        ),
        ((1, "bilinear", "join", "2, 2, 2"), "takes at least 2, not 1"),
        ((1, "relu", "join", "outputs=skip"), "writes 'skip', which row \"down\" writes too"),
        ((1, "relu", "join", "inputs=[1.5]"), "names of values"),
    ],
)
def test_bad_wiring_is_refused(row, said):
    with pytest.raises(wb.TableError, match=f'Row "join": .*{said}'):
        wb.build([*UNET[:5], row, UNET[6]])


def test_any_row_can_be_a_child():
    bench = wb.Workbench(
        [
            (0, "graph"),
            (1, "linear", "fc", "4, 4"),
            (1, "shared", "again", "fc"),
            (1, "graph", "block"),
            (2, "tanh", "act"),
            (2, "add", "sum", "inputs=(act, fc)"),
            (1, "sequential", "tail"),
            (2, "neg"),
        ],
        x := torch.randn(2, 4),
    )
    bench.insert(Net(lambda m, x: 3 * x), name="mine", before="tail")
    model = wb.build(bench.table)
    torch.testing.assert_close(model(x), -3 * (model.fc(model.fc(x)).tanh() + model.fc(x)))
    assert model.again is model.fc


@pytest.mark.parametrize(
    ("edit", "act"),
    [
        (lambda b: b.replace("act", "tanh"), torch.tanh),
        (lambda b: b.remove("act"), lambda x: x),
        (lambda b: b.insert("neg", after="act"), lambda x: -x.relu()),
        (lambda b: b.insert("neg", before="act"), lambda x: (-x).relu()),
        (lambda b: (b.replace("act", "sin"), b.duplicate("act")), lambda x: x.sin().sin()),
        (lambda b: (b.wrap("act"), b.insert("neg", into="act")), lambda x: -x.relu()),
        (lambda b: (b.wrap("pool"), b.move("act", into="pool")), F.relu),
        (
            lambda b: (
                b.wrap("act"),
                b.insert("neg", name="n", into="act"),
                b.move("act.n", before="act"),
            ),
            lambda x: (-x).relu(),
        ),
        (lambda b: b.rename("act", "other"), F.relu),
        (lambda b: b.set("act", outputs="renamed"), F.relu),
        (lambda b: b.set("", inputs="image"), F.relu),
        (lambda b: b.set("up", inputs="pool"), lambda x: x),
    ],
)
def test_edits_keep_it_wired_and_are_undone_and_scripted(edit, act):
    bench, again, x = wb.Workbench(UNET, picture()), wb.Workbench(UNET, picture()), picture()
    edit(bench)
    torch.testing.assert_close(bench.model(x), unet(bench.model, x, act))
    exec(bench.script(), {"bench": again})
    assert wb.table(again.model, state=False).equals(wb.table(bench.model, state=False))
    while "nothing" not in bench.undo().summary:
        pass
    assert wb.table(bench.model, state=False).equals(wb.table(wb.build(UNET), state=False))


def test_the_output_keeps_its_name_when_the_last_row_comes_or_goes():
    bench = wb.Workbench(UNET, x := picture())
    bench.insert("sigmoid", name="last")
    torch.testing.assert_close(bench.model(x), unet(bench.model, x).sigmoid())
    bench.remove(["last", "out"])
    assert bench.model(x).shape == (2, 8, 8, 8)
    assert bench.table.at["join", "options"]["outputs"] == bench.model.outputs == ("y",)


def test_a_graph_can_be_built_up_from_nothing():
    bench = wb.Workbench([(0, "graph")], x := torch.randn(2, 4))
    bench.insert("linear", "out_features=3", name="fc")
    bench.insert("tanh")
    torch.testing.assert_close(bench.model(x), bench.model.fc(x).tanh())


def test_a_width_follows_through_it():
    bench = wb.Workbench(UNET, picture())
    assert bench.set("down", out_channels=6).drift().relative < 1e-5
    assert bench.model.out.in_channels == 12


def test_a_branch_and_a_loop_typed_by_hand_read_outer_values():
    model = wb.build(
        [
            (0, "graph", "", "inputs=(x, flag)"),
            (1, "onnx.If", "choice", "inputs=flag"),
            (2, "graph", "then_branch", "inputs=()"),
            (3, "linear", "fc", "4, 4, inputs=x"),
            (2, "graph", "else_branch", "inputs=()"),
            (3, "neg", "minus", "inputs=x"),
            (1, "onnx.Loop", "thrice", "M=3, inputs=('', choice)"),
            (2, "graph", "body", "inputs=(trip, going, total), outputs=(going, more)"),
            (3, "add", "more", "inputs=(total, x)"),
        ]
    )
    x = torch.randn(2, 4)
    torch.testing.assert_close(model(x, torch.tensor(False)), 2 * x)
    torch.testing.assert_close(model(x, torch.tensor(True)), model.choice.then_branch.fc(x) + 3 * x)


def test_the_grid_edits_wiring_and_marks_a_rows_neighbours(show):
    view = show(UNET, picture())
    view.select("join")
    assert {p: row["link"] for p, row in view.rows.items() if row.get("link")} == {
        "down": "feeds",
        "up": "feeds",
        "out": "fed",
    }

    assert view.type("join", options="dim=1, inputs=(up, up)") is None
    assert [p for p, row in view.rows.items() if row.get("link") == "feeds"] == ["up"]
    assert "unknown value" in view.type("act", options="inputs=nowhere")["message"]
    assert view.type("act", module="gelu") is None
    assert isinstance(view.bench.model.act, nn.GELU)
    assert view.type("down", options=view.rows["down"]["options"]) is None
    assert view.bench.problems.empty
