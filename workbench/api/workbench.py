"""The Workbench: a live model, the verbs that edit it, and its display."""

import os
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from torch import nn

from workbench.analysis.activation_store import BUDGET, Budget
from workbench.api import doctor
from workbench.api.capture import Capture
from workbench.api.display import html_table, text_table, widgets_can_run
from workbench.api.files import PathLike, load_model_or_table
from workbench.api.run import Run
from workbench.catalog.registry import kind_named
from workbench.diagnostics.finding import Fix, as_frame
from workbench.editing.initialise import DEFAULT, scheme_name
from workbench.errors import TableError
from workbench.execution.losses import Loss
from workbench.model.devices import Device, Placement, best_device
from workbench.model.lock import model_lock
from workbench.model.spec import Spec, from_spec
from workbench.model.trust import Trust
from workbench.rows.frame import to_frame
from workbench.rows.row import Row, find
from workbench.session import verbs
from workbench.session.arguments import Paths, listed, one_path, place_of, require_type, row_name
from workbench.session.history import MAX_BYTES, History
from workbench.session.inputs import Batch, Input, Inputs
from workbench.session.report import Report
from workbench.session.script import Script, source_of
from workbench.session.session import Session
from workbench.session.surgery import set_options
from workbench.session.trainer import Trainer
from workbench.session.verbs import Source
from workbench.training.data import TargetColumn
from workbench.training.optimizers import OptimizerLike

if TYPE_CHECKING:
    from workbench.widgets.screen import Screen


class Workbench:
    """Edit a model as a table, and see what flows through it.

    A module is edited in place and stays on its device. A table or a file is built first, on CUDA
    if there is one, else MPS, else the CPU. `example` is one batch of input; `target` and `loss`
    say whose gradients to show. `data` supplies the example and the target where they are left out,
    and is what `fit` and the Train button train on. An `optimizer` is kept in step with the edits.
    Undo holds at most `history_bytes` of tensors. Each of these arguments is also an attribute
    that can be assigned, as in `bench.loss = "mse"`.

    Each verb is one undo step and returns a report. One that is refused raises `TableError` and
    changes nothing.

    >>> bench = Workbench([(0, "sequential"), (1, "linear", "fc", "4, 3"), (1, "relu", "act")])
    >>> bench.replace("act", "gelu")
    Replaced row "act" with gelu.
    >>> bench.model.act
    GELU(approximate='none')
    """

    # So that a misspelt assignment fails instead of doing nothing.
    __slots__ = ("__weakref__", "_doctor", "_inputs", "_screen", "_script", "_session", "_trainer")

    example, target, data, target_column = Input(), Input(), Input(), Input()
    loss, optimizer, trust, history_bytes = Input(), Input(), Input(), Input()

    def __init__(
        self,
        model: nn.Module | Spec | PathLike,
        example: Any = None,
        *,
        target: Any = None,
        data: Any = None,
        target_column: TargetColumn = None,
        loss: Loss | None = None,
        optimizer: OptimizerLike | None = None,
        trust: Collection[str] = (),
        history_bytes: int = MAX_BYTES,
    ) -> None:
        given = example, target, data, target_column, loss, optimizer, trust, history_bytes
        inputs = self._inputs = Inputs(*given)
        first, home = inputs.first_batch(), Placement()
        if isinstance(model, os.PathLike) or (isinstance(model, str) and not kind_named(model)):
            model = load_model_or_table(model, trust, device=best_device())
        if not isinstance(model, nn.Module):
            home = Placement(best_device())
            sample = first[0] if example is None else example
            model = verbs.build_for(model, sample, Trust.of(trust), home)
        example, batch = inputs.lined_up(model, first)
        session = Session(model, example, batch, Trust.of(trust), home, History(history_bytes))
        self._session, self._trainer = session, Trainer(session, inputs)
        self._doctor = doctor.Doctor(session, self._trainer)
        self._script = Script(lambda: session.model)
        self._screen: Screen | None = None

    @property
    def model(self) -> nn.Module:
        """The user's own object, edited in place, unless the root row was replaced."""
        return self._session.model

    @property
    def table(self) -> pd.DataFrame:
        """The model as a DataFrame. Assign an edited one to apply it as one edit."""
        return to_frame(self._session.rows())

    @table.setter
    def table(self, spec: Spec) -> None:
        self._assign(from_spec(spec), "Applied an edited table.")

    def _assign(self, rows: Row, summary: str) -> None:
        with self._session.one_step(self._script.assignment(rows)):
            self._session.apply(rows, summary, refill=True)

    @property
    def shapes(self) -> pd.DataFrame:
        """`wb.shapes` of the model as it is now, on the example."""
        return self._session.shapes()

    @property
    def problems(self) -> pd.DataFrame:
        """The rows of `shapes` that have a problem. It is empty if the example runs through."""
        return self.shapes.dropna(subset="problem")[["input", "problem"]]

    def set(self, path: Paths, /, *, follow: bool = True, **options: Any) -> Report:
        """Change some of a row's options, or those of several rows. Weights are kept.

        A width takes along every size that the example's pass ties to it. With `follow=False` the
        one row changes, and a size that no longer matches shows up in `problems`.
        """
        require_type("follow", follow, bool | np.bool_, "True or False")
        paths = listed(path)
        line = self._script.call("set", paths, **{} if follow else {"follow": False}, **options)
        work = partial(set_options, self._session, paths, options, follow=follow)
        return self._session.edit_near(paths, line, work)

    def replace(self, path: Paths, module: Source, options: Any = None) -> Report:
        """Put another module in a row's place. A container takes over the old row's children.

        An input size that `options` leaves out is taken from what reaches the row.
        """
        paths = listed(path)
        line = self._script.call("replace", paths, module, options)
        work = partial(verbs.replace_rows, self._session, paths, module, options)
        # A module that is handed over may refer to any part of the model.
        return self._session.edit_near(paths if isinstance(module, str) else (), line, work)

    def insert(
        self,
        module: Source,
        options: Any = None,
        *,
        name: str | None = None,
        before: str | None = None,
        after: str | None = None,
        into: str | None = None,
    ) -> Report:
        """Add a row before or after another, or at the end of a container: by default, the root.

        `module` is a kind, a class, or a module or table, which is copied with its weights. An
        input size that `options` leaves out is taken from what reaches the row.
        """
        place = place_of(before, after, into)
        if isinstance(module, Row) and name is None:
            name = verbs.name_for(self._session, module, place) or None
        named = {} if name is None else {"name": row_name(name)}
        line = self._script.call("insert", module, options, **named, **place)
        with self._session.one_step(line) as edit:
            verbs.insert_row(self._session, module, options, name, place)
        return edit.report

    def duplicate(self, path: str) -> Report:
        """Insert a copy of a row, with its children and weights, right after it."""
        with self._session.one_step(self._script.call("duplicate", one_path(path))) as edit:
            self.insert(find(self._session.rows(), path), after=path)
        return edit.report

    def wrap(self, path: str, module: str | None = None) -> Report:
        """Put a row inside a new container, which takes its place and name.

        This is how to add rows where a foreign `forward` calls only the children that it knows.
        The default is a sequential, or a seqnest if the row's module takes more than one input.
        """
        require_type("module", module, str | None, 'the name of a container, such as "residual"')
        with self._session.one_step(self._script.call("wrap", one_path(path), module)) as edit:
            verbs.wrap_row(self._session, path, module)
        return edit.report

    def remove(self, path: Paths) -> Report:
        """Take a row out, or several, with all below."""
        paths = listed(path)
        with self._session.one_step(self._script.call("remove", paths)) as edit:
            verbs.remove_rows(self._session, paths)
        return edit.report

    def move(
        self,
        path: str,
        *,
        before: str | None = None,
        after: str | None = None,
        into: str | None = None,
    ) -> Report:
        """Move a row, with all below it, before or after another, or to the end of a container."""
        place = place_of(before, after, into)
        with self._session.one_step(self._script.call("move", one_path(path), **place)) as edit:
            verbs.move_row(self._session, path, place)
        return edit.report

    def rename(self, path: str, name: str) -> Report:
        """Give a row another name in its parent. An empty name means its position."""
        path, name = one_path(path), row_name(name)
        work = partial(verbs.rename_row, self._session, path, name.strip())
        return self._session.edit_near([path], self._script.call("rename", path, name), work)

    def freeze(self, path: Paths) -> Report:
        """Stop the parameters in a row, and below it, from training."""
        return self._set_trainable("freeze", listed(path))

    def unfreeze(self, path: Paths) -> Report:
        """Let them train again. Those that the bench's optimiser lacks join it."""
        return self._set_trainable("unfreeze", listed(path))

    def _set_trainable(self, verb: str, paths: list[str]) -> Report:
        with self._session.one_step(self._script.call(verb, paths)) as edit:
            verbs.set_trainable(self._session, paths, verb == "unfreeze")
        return edit.report

    def init(
        self, path: Paths, scheme: str | Callable[..., Any] = DEFAULT, **settings: Any
    ) -> Report:
        """Give a row, and all below it, new weights by one of `torch.nn.init`'s schemes.

        `settings` go to the scheme, as in `init("fc", "normal", std=0.02)`. Biases become zero.
        The scheme "default" does what each layer's constructor does.
        """
        paths, scheme = listed(path), scheme_name(scheme)
        with self._session.one_step(self._script.call("init", paths, scheme, **settings)) as edit:
            verbs.initialise(self._session, paths, scheme, settings)
        return edit.report

    def set_lr(self, lr: float) -> Report:
        """Set the learning rate of the bench's optimiser, of `fit` and of the Train button."""
        with self._session.one_step(self._script.call("set_lr", lr)) as edit:
            self._trainer.set_rate(lr)
        return edit.report

    def apply(self, fix: Fix) -> Report:
        """Make a finding's fix, as one edit."""
        return doctor.apply(self, self._session, fix)

    def script(self) -> str:
        """The edits so far, less those that were undone, as Python calls on `bench`."""
        return source_of(self._session.history.lines)

    def undo(self) -> Report:
        """Reverse the last edit on today's weights.

        If the model has been trained since, it is first saved as one of the `versions`.
        """
        return self._session.travel(back=True)

    def redo(self) -> Report:
        """Make the last undone edit again, on today's weights."""
        return self._session.travel(back=False)

    @property
    def versions(self) -> pd.DataFrame:
        """A row for each state in the history, by the number that `restore` takes.

        `edit` is what led to it, `saved` says whether it has a copy of its weights, and `current`
        marks the one that the model is at.
        """
        with model_lock():
            return self._session.versions.frame()

    def restore(self, version: int) -> Report:
        """Go to a row of `versions`. The state that this leaves stays among them.

        A saved version comes back with all its weights and optimiser state. Another one is reached
        as by undo and redo, on today's weights.

        >>> bench = Workbench(nn.Linear(4, 3))
        >>> _ = bench.set("", out_features=5)
        >>> bench.restore(0)
        Restored version 0: Opened the model.
        """
        return self._session.restore(version)

    def to(self, device: Device) -> Report:
        """Move the model to a device, as the toolbar does. Inputs follow it."""
        return verbs.move_to(self._session, device)

    def run_batch(self, *, budget: float = BUDGET, keep: Paths = ()) -> Capture:
        """One forward and backward pass, as the Run batch button makes. The screen shows it."""
        return Capture(self._session.run_batch(Budget.of(budget, listed(keep))))

    def fit(self, *, epochs: int = 1, lr: float | None = None, **settings: Any) -> Run:
        """`wb.fit`, with the bench's data, loss and optimiser. The screen shows it as it goes.

        It blocks. The Train button runs the same loop in a thread, and takes edits meanwhile.
        """
        return self._trainer.fit(epochs=epochs, lr=lr, **settings)

    def diagnose(self, **settings: Any) -> pd.DataFrame:
        """`wb.diagnose`, with the bench's data, loss and optimiser. The screen shows it."""
        return as_frame(self._doctor.diagnose(**settings))

    def try_fix(self, fix: Fix, **settings: Any) -> pd.DataFrame:
        """The loss by step, before and after a fix, of copies on the same seed and batches."""
        return self._doctor.try_fix(fix, **settings)

    @property
    def run(self) -> Run | None:
        """The model's latest run: of the Train button, `fit`, or a `wb.watch` of your own."""
        return self._session.runs.latest

    def close(self) -> None:
        """Stop training, remove the widget and free the last batch. A new display makes another."""
        if self._trainer.background:
            self._trainer.background.stop()
        if self._screen:
            self._screen.close()
        self._screen = self._session.snapshot = self._session.survey = None

    def __repr__(self) -> str:
        return text_table(self._session.rows())

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, Any]:
        shapes = self.shapes
        bundle = {"text/plain": repr(self), "text/html": html_table(self._session.rows(), shapes)}
        if not widgets_can_run():
            return bundle
        return dict(self._open_screen(shapes).widget._repr_mimebundle_()) | bundle

    def _open_screen(self, shapes: pd.DataFrame | None = None) -> "Screen":
        from workbench.widgets.screen import Screen

        self._screen = self._screen or Screen(self, self._session, self._trainer, self._doctor)
        self._screen.show(self.shapes if shapes is None else shapes)
        return self._screen

    @model_lock()
    def _change_input(self, name: str, value: Any) -> None:
        session, inputs = self._session, replace(self._inputs, **{name: value})
        if name == "trust":
            session.trust = replace(session.trust, packages=Trust.of(value).packages)
        elif name == "history_bytes":
            session.history.limit = value
            session.history.trim(session.history.current, session.model)
        elif self._trainer.is_training and name != "example":
            raise TableError(f"The model is training. Press Stop before you change its {name}.")
        elif name != "optimizer":
            session.feed(*inputs.lined_up(session.model, inputs.first_batch()))
        self._take(inputs)

    def _feed(self, example: Any, batch: Batch, data: Any) -> None:
        self._session.feed(example, batch)
        self._take(replace(self._inputs, example=example, data=data))

    def _take(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._trainer.take(inputs)
        if self._screen:
            self._open_screen()
