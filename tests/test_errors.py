"""Errors carry a code and facts, and no code branches on their wording."""

import ast
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import workbench as wb
from workbench.errors import ErrorCode
from workbench.library_errors import Symptom, has_symptom
from workbench.widgets.grid.refusals import Refusal


class FixedWidth(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 6)
        self.unpicklable = lambda x: x

    def forward(self, x):
        return self.fc(x).view(-1, 2, 3) + torch.ones(2, 3)


FAULTS = {
    ErrorCode.INVALID: lambda folder: wb.build([(0, "linaer", "", "4, 3")]),
    ErrorCode.NEEDS_TRUST: lambda folder: wb.build([(0, "mine.Net", "", "")]),
    ErrorCode.NOT_FOUND: lambda folder: wb.build([(0, "mine.Net", "", "")], trust=["mine"]),
    ErrorCode.NEEDS_EXAMPLE: lambda folder: wb.save(nn.ReLU(), folder / "m.onnx"),
    ErrorCode.CANNOT_FOLLOW: lambda folder: wb.Workbench(FixedWidth(), torch.ones(2, 4)).set(
        "fc", out_features=7
    ),
    ErrorCode.FORWARD_FAILED: lambda folder: wb.capture(FixedWidth(), torch.ones(2, 5)),
    ErrorCode.OUT_OF_MEMORY: lambda folder: wb.build([(0, "linear", "", "10000000, 10000000")]),
}


def raised(code, folder):
    with pytest.raises(wb.TableError) as caught:
        FAULTS[code](folder)
    return caught.value


@pytest.mark.parametrize("code", FAULTS)
def test_an_error_has_its_code_and_pickles(code, tmp_path):
    error = raised(code, tmp_path)

    copy = pickle.loads(pickle.dumps(error))

    assert error.code is code
    assert type(copy) is type(error)
    assert str(copy) == str(error)
    for name in ("code", "facts", "cause", "row", "column", "file"):
        assert getattr(copy, name) == getattr(error, name)


@pytest.mark.parametrize(
    ("code", "argument"),
    [(ErrorCode.NEEDS_EXAMPLE, "example="), (ErrorCode.CANNOT_FOLLOW, "follow=False")],
)
def test_only_python_is_told_of_an_argument(code, argument, tmp_path):
    error = raised(code, tmp_path)

    assert argument in str(error)
    assert argument not in error.cause
    assert argument not in str(Refusal.of(error).error)


def test_a_hint_for_python_reaches_neither_the_screen_nor_the_shell():
    with pytest.raises(wb.TableError, match=r"needs a target\. Pass target=") as caught:
        wb.capture(nn.Linear(2, 2), torch.ones(1, 2), loss="mse")

    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert "=" not in caught.value.message() + str(Refusal.of(caught.value).error)


def test_a_symptom_is_never_read_from_our_own_words():
    ours = wb.TableError("It is not implemented.")
    assert not has_symptom(ours, Symptom.NO_KERNEL)
    ours.__cause__ = NotImplementedError()
    assert has_symptom(ours, Symptom.NO_KERNEL)


def _in_place_write_to_a_leaf():
    torch.ones(1, requires_grad=True).add_(1)


TORCH_FAULTS = {
    Symptom.NO_KERNEL: lambda: torch.ones(1, dtype=torch.int64).softmax(0),
    Symptom.WRONG_DTYPE: lambda: torch.ones(1, 1) @ torch.ones(1, 1).double(),
    Symptom.NEEDS_VALUES: lambda: torch.ones(1, device="meta").item(),
    Symptom.NEEDS_GRAD: lambda: torch.ones(()).backward(),
    Symptom.REFUSES_GRAD: lambda: torch.ones(1, requires_grad=True).numpy(),
    Symptom.IN_PLACE_WRITE: _in_place_write_to_a_leaf,
    Symptom.WRONG_FORWARD_ARGUMENTS: lambda: nn.ReLU()(),
    Symptom.INDEX_OUT_OF_RANGE: lambda: nn.ModuleList()[0],
}


@pytest.mark.parametrize("symptom", TORCH_FAULTS, ids=lambda symptom: symptom.name)
def test_torch_still_uses_the_words_that_we_look_for(symptom):
    with pytest.raises((RuntimeError, TypeError, IndexError)) as caught:
        TORCH_FAULTS[symptom]()

    assert has_symptom(caught.value, symptom)


_SEARCHES = {"startswith", "endswith", "find", "search", "match", "fullmatch", "sub"}
_EDITS = {"replace", "removeprefix", "removesuffix", "partition", "split"}


def _is_message(node):
    """Whether an expression reads the text of an error."""
    for part in ast.walk(node):
        if isinstance(part, ast.Attribute) and part.attr in ("cause", "describe"):
            return True
        if isinstance(part, ast.Call) and ast.unparse(part.func) in ("str", "first_line"):
            return any(ast.unparse(arg).endswith(("error", "__cause__")) for arg in part.args)
    return False


def reads_of_messages(source):
    """The expressions in `source` that search or edit the text of an error."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn | ast.Eq):
            operands = [node.left, *node.comparators]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _SEARCHES:
            operands = [node.func.value, *node.args]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _EDITS:
            operands = [node.func.value]
        else:
            continue
        if any(map(_is_message, operands)):
            yield ast.unparse(node)


def test_no_code_branches_on_the_text_of_an_error():
    sample = 'if "x" in str(error): error.cause.replace("a", "b")'
    assert len(list(reads_of_messages(sample))) == 2
    package = Path(wb.__file__).parent
    found = [
        f"{file.relative_to(package)}: {read}"
        for file in package.rglob("*.py")
        if file.name not in ("errors.py", "library_errors.py")
        for read in reads_of_messages(file.read_text(encoding="utf-8"))
    ]

    assert not found, "Use the error's code, or add a Symptom for another library's words."
