"""What was loaded from a file no longer depends on that file."""

import os
import shutil
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support.models import Tied, assert_same_state, cnn
from workbench.files import state
from workbench.files.model_files import load_table


def awkward():
    model = nn.Sequential(cnn().to(memory_format=torch.channels_last), Tied(), nn.Linear(3, 3))
    model.loose = torch.randn(3)
    model.register_buffer("rare", torch.randint(9, (2,), dtype=torch.int16))
    return model


def into(model):
    return lambda file: wb.load(file, trust=["tests"], into=model())


ROADS = {
    "table": lambda file: wb.load(file, trust=["tests"]),
    "bench": lambda file: wb.Workbench(file, trust=["tests"]).table,
    "into": into(awkward),
    "into with rows to build": into(lambda: nn.Sequential(nn.Tanh())),
}


@pytest.mark.parametrize("road", ROADS)
def test_the_file_may_be_overwritten_or_cut_afterwards(road, tmp_path):
    wb.save(model := awkward(), file := tmp_path / "a.safetensors")
    wb.save(awkward(), other := tmp_path / "b.safetensors")
    table = ROADS[road](file)
    if sys.platform == "linux":  # A mapping would stop Windows from replacing the file.
        assert str(file) not in Path("/proc/self/maps").read_text()

    shutil.copyfile(other, file)
    assert_same_state(built := wb.build(table), model)
    assert torch.equal(built.loose, model.loose)
    assert built[1].head.weight is built[1].embed.weight
    file.write_bytes(b"")
    wb.save(table, file)
    assert_same_state(wb.build(wb.load(file, trust=["tests"])), model)


def test_a_write_during_the_load_is_refused(tmp_path, monkeypatch):
    wb.save(cnn(), file := tmp_path / "a.safetensors")
    wb.save(cnn(), other := tmp_path / "b.safetensors")
    os.utime(file, (0, 0))
    values = state.Reader.values

    def overwritten(reader, placeholder):
        shutil.copyfile(other, file)
        return values(reader, placeholder)

    monkeypatch.setattr(state.Reader, "values", overwritten)
    with pytest.raises(wb.TableError, match="written to while"):
        wb.load(file)


def test_into_holds_one_tensor_of_the_file_at_a_time(tmp_path, monkeypatch):
    wb.save(saved := cnn(), file := tmp_path / "a.safetensors")
    values, earlier = state.Reader.values, []

    def counted(reader, placeholder):
        assert all(reference() is None for reference in earlier)
        earlier.append(weakref.ref(tensor := values(reader, placeholder)))
        return tensor

    monkeypatch.setattr(state.Reader, "values", counted)
    wb.load(file, into=(model := cnn()))
    assert len(earlier) == len(model.state_dict())
    assert_same_state(model, saved)


def test_a_table_without_values_has_the_same_rows(tmp_path):
    wb.save(model := awkward(), file := tmp_path / "a.safetensors")
    table = load_table(file, ["tests"], "meta")
    assert all(tensor.is_meta for cell in table["parms"] for tensor in cell.values())
    assert table.map(str).equals(wb.table(model).map(str))
