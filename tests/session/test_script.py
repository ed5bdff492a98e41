"""`bench.script()` makes the same edits again on a fresh model."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import workbench as wb
from tests.support.models import Block, assert_same_state, cnn, images, mlp


def with_pandas(bench):
    table = bench.table.drop("features.1")
    table.loc["features.2", "module"] = "silu"
    table.loc["head", "name"] = "fc"
    table.at["features.0", "options"]["stride"] = 1
    extra = pd.DataFrame({"depth": [1], "module": ["linear"], "options": ["out_features=3"]})
    bench.table = pd.concat([table, extra])


def one_cell(bench):
    table = bench.table
    table.at["features.2", "options"] = {}
    table.at["head", "parms"] = {}
    bench.table = table


def cut_and_paste(bench):
    norm = bench.model.features[1]
    bench.remove("features.1")
    bench.insert(norm, into="features")


EDITS = {
    "widths": lambda b: (
        b.set("features.0", out_channels=np.int64(7)),
        b.set("head", in_features=72),
    ),
    "one row": lambda b: b.set("head", out_features=3, follow=False, **{"@frozen": ["bias"]}),
    "rows": lambda b: (
        b.insert("linear", "out_features=4", name="last"),
        b.insert(nn.Dropout, {"p": 0.0}, before="last"),
        b.duplicate("features.1"),
        b.wrap("head"),
        b.move("features.2", into="features"),
        b.replace(["features.2", "3"], "gelu"),
        b.remove("features.1"),
    ),
    "weights": lambda b: (
        b.freeze(""),
        b.unfreeze("head"),
        b.init("head", nn.init.normal_, std=0.1),
    ),
    "odd text": lambda b: b.rename("head", '")\nimport os  # \\'),
    "a class": lambda b: b.insert(Block, "10, scale=2.0"),
    "a spec": lambda b: b.insert([(0, "residual"), (1, "sequential"), (2, "linear", "", "10, 10")]),
    "a function": lambda b: b.insert(
        "encoderlayer", {"nhead": 2, "dropout": 0.0, "activation": torch.Tensor.tanh}
    ),
    "pandas": with_pandas,
    "one cell": one_cell,
    "typed table": lambda b: setattr(b, "table", [(0, "sequential"), (1, "flatten"), (1, "tanh")]),
    "definition": lambda b: setattr(b, "table", wb.table(b.model, state=False).drop("features.1")),
    "cut and paste": cut_and_paste,
}


def fresh_bench():
    torch.manual_seed(0)
    model = cnn().eval()
    nn.init.normal_(model.features[1].weight)
    return wb.Workbench(model, images())


def replayed(script):
    bench = fresh_bench()
    exec(script, {"bench": bench})
    return bench


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_script_gives_the_same_model_to_the_bit(edit):
    bench = fresh_bench()
    edit(bench)

    again = replayed(bench.script())

    assert repr(again) == repr(bench)
    assert_same_state(again.model, bench.model)
    assert [p.requires_grad for p in again.model.parameters()] == [
        p.requires_grad for p in bench.model.parameters()
    ]
    assert torch.equal(again.model(images()), bench.model(images()))
    assert again.script() == bench.script()


def test_it_has_the_edits_that_stand_as_a_person_would_write_them():
    bench = fresh_bench()
    assert bench.script() == "# No edits yet.\n"
    bench.set("features.0", out_channels=6)
    bench.remove("head")
    bench.undo()
    with pytest.raises(wb.TableError):
        bench.set("head", size=3)
    bench.set("head", bias=True)
    bench.replace("features.2", "gelu")
    assert bench.script() == (
        'bench.set("features.0", out_channels=6)\nbench.replace("features.2", "gelu")\n'
    )


def test_a_module_from_outside_is_written_out_and_its_weights_are_said_to_be_missing():
    bench = fresh_bench()
    bench.insert(nn.Sequential(Block(10), nn.Linear(10, 4), mlp()), name="tail")
    script = bench.script()

    again = replayed(script)
    again.model.load_state_dict(bench.model.state_dict())

    assert "weights of their own" in script
    assert torch.equal(again.model(images()), bench.model(images()))
    check = [sys.executable, "-m", "ruff", "format", "--isolated", "--check", "-"]
    subprocess.run(check, input=script, text=True, check=True)


def test_what_has_no_source_is_named():
    bench = fresh_bench()
    bench.insert("encoderlayer", {"nhead": 2, "activation": lambda x: x})
    assert "# Define given_1 first" in bench.script()
