"""What the extension asks of a kernel. It calls `serve` in an expression, which leaves no trace."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from IPython.display import JSON, display

from workbench.widgets.grid.refusals import Refusal
from workbench.widgets.lab.document import Document
from workbench.widgets.lab.variable import Variable

# A model file has a kernel of its own.
_documents: list[Document] = []
_variables: dict[str, Variable] = {}


def serve(request: str) -> JSON:
    """The request is JSON: its name, and its arguments."""
    name, arguments = json.loads(request)
    if "file" in arguments:
        arguments["file"] = Path(arguments["file"]).expanduser().absolute()
    handlers: dict[str, Callable[..., Any]] = {"open": _open, "show": _show, "hide": _hide}
    for document in _documents:
        handlers |= {
            "check_save": document.check_save,
            "save": document.save,
            "save_weights": document.save_weights,
            "revert": document.load,
            "move": document.move,
        }
    try:
        return JSON({"result": handlers[name](**arguments)})
    except Exception as error:
        return JSON({"error": str(Refusal.of(error).error)})


def _open(file: Path, **settings: Any) -> None:
    """After a page reload, the document is here already."""
    if not _documents:
        _documents.append(Document(file, **settings))
    _documents[0].attach(file)
    display(_documents[0].widget)


def _show(name: str) -> None:
    if name not in _variables:
        _variables[name] = Variable(name, vars(sys.modules["__main__"]))
    display(_variables[name].widget)


def _hide(name: str) -> None:
    if variable := _variables.pop(name, None):
        variable.close()
