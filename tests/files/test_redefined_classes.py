"""A model whose class has been defined again, as when a notebook's cell is run twice."""

import sys

import pytest
import torch

import workbench as wb

CELL = """
import torch
def act(x): return x.tanh()
class Base(torch.nn.Module):
    scale = 2
class Cell(Base):
    def __init__(self):
        super().__init__()
        self.fc, self.act = torch.nn.Linear(2, 2), act
    @torch.no_grad()
    def forward(self, x, shift=1):
        return self.act(self.fc(x)).relu() * self.scale + shift
"""


@pytest.fixture
def run_cell(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", main := type(sys)("__main__"))
    return lambda source: exec(source, vars(main)) or main.Cell


def test_it_is_saved_if_the_code_is_the_same(run_cell, tmp_path):
    model, x = run_cell(CELL)(), torch.randn(3, 2)
    run_cell("\n\n" + CELL)
    wb.save(model, file := tmp_path / "model.safetensors")
    assert torch.equal(wb.build(wb.load(file, trust=["__main__"]))(x), model(x))
    assert "from __main__ import Cell" in wb.to_python(model)


@pytest.mark.parametrize("change", [("relu", "abs"), ("= 2", "= 3"), ("shift=1", "shift=1.5")])
def test_other_code_is_refused_with_the_cause(run_cell, tmp_path, change):
    model = run_cell(CELL)()
    run_cell(CELL.replace(*change))
    with pytest.raises(wb.TableError, match="defined again, with other code"):
        wb.save(model, tmp_path / "model.safetensors")
