"""Operations of a module that runs all of its children in turn."""

import copy

import pytest
import torch
from torch import nn

import workbench as wb
from tests.editing.operations.test_in_and_out import pickled, printed
from tests.support.forwards import X


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Dense(nn.ModuleDict):
    def forward(self, x):
        found = [x]
        for _, layer in self.items():
            found.append(layer(found[-1]))
        return torch.stack(found).sum(0)


def residual():
    model = nn.Sequential(Residual(nn.Linear(4, 4), nn.ReLU()))
    bench = wb.Workbench(model, X)
    bench.insert("tanh", after="0:add")
    return bench, model[0]


def test_a_new_row_runs_only_in_its_place(tmp_path):
    bench, block = residual()
    wb.save(bench.model, file := tmp_path / "model.safetensors")
    twins = [
        bench.model,
        *(copied(bench.model) for copied in (copy.deepcopy, pickled, printed)),
        wb.build(wb.load(file, trust=["tests"])),
        torch.compile(bench.model, backend="eager", fullgraph=True),
    ]
    inner = block[0](X).relu()
    torch.testing.assert_close([each(X) for each in twins], [(X + inner).tanh()] * len(twins))
    assert (len(block), type(block[-1])) == (2, nn.ReLU)
    assert torch.equal(block[:-1](X), X + block[0](X))
    with pytest.raises(RuntimeError, match="cannot be scripted"):
        torch.jit.script(block)
    bench.undo()
    assert type(block) is Residual
    assert torch.equal(block(X), X + inner)


def test_later_edits_tell_the_sequence_from_the_added_rows():
    bench, block = residual()
    bench.insert("sigmoid", into="0")
    bench.insert("softplus", before="0.tanh")
    bench.duplicate("0.tanh")
    bench.remove("0.1")
    assert list(block._modules)[:2] == ["0", "1"]
    expected = nn.functional.softplus(X + block[0](X).sigmoid()).tanh().tanh()
    assert torch.equal(block(X), expected)
    with pytest.raises(wb.TableError, match="moving it changes nothing"):
        bench.move("0.tanh", before="0.0")


def test_a_dict_of_layers():
    model = Dense({"a": nn.Linear(4, 4), "b": nn.ReLU()})
    expected = model(X).tanh()
    wb.Workbench(model, X).insert("tanh", after=":sum")
    assert list(model) == ["a", "b"]
    assert torch.equal(model(X), expected)
    assert torch.equal(printed(model)(X), expected)
