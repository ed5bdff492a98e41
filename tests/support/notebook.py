"""A notebook's variables and cells, without a kernel."""

import sys
from types import ModuleType, SimpleNamespace

from IPython.core.compilerop import CachingCompiler
from IPython.core.events import EventManager, available_events


class Notebook:
    """It stands in for `__main__` and for the shell that tells of each cell's end."""

    def __init__(self, monkeypatch):
        self.variables = vars(main := ModuleType("__main__"))
        self._events = EventManager(None, available_events, print_on_error=False)
        monkeypatch.setitem(sys.modules, "__main__", main)
        shell = SimpleNamespace(events=self._events, compile=CachingCompiler())
        monkeypatch.setattr("IPython.get_ipython", lambda: shell)
        self.run("import torch, workbench as wb\nfrom torch import nn")

    def run(self, cell):
        exec(cell, self.variables)
        self._events.trigger("post_run_cell", None)

    def value(self, expression):
        return eval(expression, self.variables)
