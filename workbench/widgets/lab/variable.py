"""Shows a model that a notebook variable holds, in a tab beside the notebook."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ipywidgets as widgets
from torch import nn

from workbench.session.inputs import Inputs
from workbench.session.session import Session
from workbench.widgets.after_cells import AfterCells
from workbench.widgets.grid.refusals import Refusal
from workbench.widgets.host import ScreenHost, screen_of
from workbench.widgets.lab.notice import Notice
from workbench.widgets.lab.workspace import Workspace
from workbench.widgets.views import close_all

# By a variable's name: its input and data, for as long as the kernel lives.
_choices: dict[str, dict[str, str]] = {}


class Variable:
    """The view of one variable. It follows the name when a cell assigns another model to it."""

    def __init__(self, name: str, variables: Mapping[str, Any]) -> None:
        self._name, self._variables = name, variables
        self._value: object = self
        self._workspace: Workspace | None = None
        self._notice, self._body = Notice(), widgets.Box().add_class("wb-body")
        self.widget = widgets.VBox([self._notice.widget, self._body])
        self.widget.add_class("wb-screen").add_class("wb-full")
        self._follow()
        self._after_cells = AfterCells(self._follow)

    def close(self) -> None:
        self._after_cells.close()
        self._release()
        close_all(self.widget)

    def _release(self) -> None:
        """A bench of the user's own keeps its screen, which a cell may be showing."""
        self._body.children, self._value = [], None
        if self._workspace:
            self._workspace.close()
        self._workspace = None

    def _follow(self) -> None:
        name, value = self._name, self._variables.get(self._name)
        if value is self._value:
            return
        self._release()
        self._value = value if isinstance(value, nn.Module | ScreenHost) else None
        self._notice.say("")
        try:
            if isinstance(value, ScreenHost):
                self._body.children = [screen_of(value).widget]
            elif isinstance(value, nn.Module):
                self._workspace = Workspace(
                    Session(value, Inputs()),
                    Path.cwd(),
                    _choices.get(name, {}),
                    chosen=lambda choice: _choices.update({name: choice}),
                    script=self._script,
                    variables=self._variables,
                )
                self._body.children = [self._workspace.widget]
            else:
                self._notice.say(
                    f"The kernel has no model called {name}. Run the cell that makes it."
                )
        except Exception as error:
            self._notice.say(str(Refusal.of(error).error), alarm=True)

    def _script(self, example: str) -> str:
        assert self._workspace
        return (
            f"# {self._name} has these edits already. This makes them again once it is made anew.\n"
            "import torch\nimport workbench as wb\n\n"
            f"bench = wb.Workbench({', '.join(filter(None, [self._name, example]))})\n"
            f"{self._workspace.session.script()}"
        )
