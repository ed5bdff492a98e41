"""What belongs to a model file but lies outside it: its saved weights, its input and its data."""

import os
import shutil

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support.models import assert_same_state, cnn
from tests.support.paths import DATA
from tests.support.view import View, until
from tests.widgets.lab.page import TABLE
from workbench.widgets import reloads
from workbench.widgets.lab import choices

MODELS = {
    "buffers": cnn,
    "shared": lambda: nn.Sequential(*[nn.Linear(2, 2)] * 2),
}


def test_trained_weights_are_offered_a_file_and_overwrite_no_other(open_file, file):
    file.with_name("net.safetensors").write_text("mine")
    page = open_file(file, choice={"data": "digits"})
    assert "beside" not in page.weights_notice
    page.train()
    assert (page.kept["trained"], page.kept["dirty"]) == (True, False)

    page.press_weights_notice()

    assert "net-2.safetensors" in page.weights_notice
    assert not page.kept["trained"]
    other = open_file(saved := file.with_name("net-2.safetensors"))
    assert_same_state(other.bench.model, page.bench.model)
    other.train()
    assert other.kept["dirty"]
    notice = open_file(saved, kept=other.kept).notice
    assert "training went with" in notice
    assert "edits are back" not in notice

    again = open_file(file.rename(file.with_name("renamed.model.csv")))
    assert not torch.equal(again.bench.model.fc.weight, page.bench.model.fc.weight)
    again.press_weights_notice()
    assert_same_state(again.bench.model, page.bench.model)
    assert (again.kept["trained"], again.kept["dirty"]) == (False, False)


@pytest.mark.parametrize(
    ("name", "suffix"), [("buffers", ".model.csv"), ("buffers", ".xlsx"), ("shared", ".tsv")]
)
def test_the_latest_saved_weights_are_offered(open_file, tmp_path, name, suffix):
    wb.save(MODELS[name](), older := tmp_path / "m[1]-2.safetensors")
    os.utime(older, (1, 1))
    wb.save(model := MODELS[name](), tmp_path / "m[1].safetensors")
    wb.save(MODELS[name](), tmp_path / "m[1]-other.safetensors")
    wb.save(model, file := tmp_path / f"m[1]{suffix}")
    page = open_file(file)
    assert "beside this file, in m[1].safetensors." in page.weights_notice
    assert "changed since" not in page.weights_notice
    page.press_weights_notice()
    assert_same_state(page.bench.model, model)


def test_the_offer_says_what_no_longer_fits(open_file, file):
    wb.save(wb.load(file), file.with_name("net.safetensors"))
    file.write_text(TABLE.replace("64, 10", "64, 3"))
    page = open_file(file)
    assert "no longer fit the table: fc.weight is 10×64 instead of 3×64" in page.weights_notice
    page.bench.set("fc", out_features=10)
    page.bench.replace("act", "gelu")
    assert "has changed since, at act" in page.weights_notice
    page.bench.remove("fc")
    assert "fc.weight has no row" in page.weights_notice


def test_the_bar_feeds_shapes_and_training_and_is_remembered(open_file, file):
    file.write_text(TABLE.replace("64, 10", "2, 3"))
    file.with_name("data.csv").write_text("kind;a;b\nx;1;2\ny;3;4\nz;5;6\n")
    page = open_file(file)
    bar, view = page.document._view.bar, View(page.bench)
    view.control("Train").click()
    assert "Choose data" in view.status
    bar.data.value = "data.csv"
    assert page.bench.columns.at["kind", "treatment"] == "one-hot"
    bar.input.value = "5×7"
    bar.target.value = "kind"
    assert bar.input.value == "5×2"
    bar.input.value = ""

    (folder := file.with_name("inner")).mkdir()
    page.document.move(moved := file.rename(folder / "moved.model.csv"))
    assert bar.data.value == os.path.join("..", "data.csv")
    bench = (again := open_file(moved)).bench
    assert bench.shapes.at["", "output"] == (3, 3)
    View(bench).control("Train").click()
    until(lambda: bench.run.steps >= 10)
    bench.close()
    reloads.drop_closed_children()
    assert len(again.document._view.widget.get_state()["children"]) == 1


def rewrite_and_move_folder(file):
    (new := file.with_name("new")).write_text(TABLE + "1,tanh,,\n")
    new.replace(file)
    return file.parent.rename(file.parent.with_name("other")) / file.name


MOVES = {
    "renamed": lambda file: file.rename(file.with_name("other.model.csv")),
    "over another": lambda file: file.replace(file.with_name("old.model.csv")),
    "without its data": lambda file: file.rename(file.parents[1] / file.name),
    "with its folder": lambda file: file.parent.rename(file.parent.with_name("b")) / file.name,
    "to another disk": lambda f: shutil.copytree(f.parent, f.parent.with_name("b")) / f.name,
    "after it was rewritten": rewrite_and_move_folder,
}


@pytest.mark.parametrize("move", MOVES)
def test_a_closed_file_keeps_its_choice_wherever_it_goes(open_file, tmp_path, move):
    (folder := tmp_path / "a").mkdir()
    (folder / "data.csv").write_text("mine")
    for name, choice in (("old", {"input": "1"}), ("net", {"input": "4×64", "data": "data.csv"})):
        (file := folder / f"{name}.model.csv").write_text(TABLE)
        choices.remember(file, choice)

    choice = choices.recall(file := MOVES[move](file))

    assert choice["input"] == "4×64"
    assert (file.parent / choice["data"]).read_text() == "mine"
    file.unlink()  # The next file may get its inode.
    (unrelated := file.with_name("unrelated.model.csv")).write_text(TABLE + "\n")
    assert choices.recall(unrelated) == {}


@pytest.mark.parametrize("version", [1, 2])
def test_a_remembered_choice_of_each_format_is_read(open_file, file, version):
    choices.remember(file, {})
    choices._place(file).write_bytes((DATA / f"choice_format_{version}.json").read_bytes())
    assert open_file(file).bench.shapes.at["", "input"] == (4, 64)
    assert choices.recall(file.rename(file.with_name("other.csv")))["data"] == "digits"
