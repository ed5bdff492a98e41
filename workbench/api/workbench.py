"""The Workbench: a live model with its history, its training and its display."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd
from torch import nn

from workbench.analysis.activation_store import BUDGET, Budget
from workbench.analysis.patches import PatchArgument
from workbench.api.arguments import Paths, path_list
from workbench.api.capture import Capture
from workbench.api.display import bench_html, text_table, widgets_can_run
from workbench.api.measures import Measures
from workbench.api.profiling import Profile
from workbench.api.questions import Questions
from workbench.api.reporting import reporting
from workbench.api.run import Run, run_of
from workbench.api.saving import Saving
from workbench.api.tables import Tables
from workbench.api.verbs import Verbs
from workbench.api.watching import train_to_end
from workbench.catalog.registry import kind_named
from workbench.diagnostics.finding import Fix, as_frame, require_fix
from workbench.editing.edits.tables import SetTable
from workbench.editing.report import Report
from workbench.editing.standalone import build_for_example
from workbench.execution.losses import Loss
from workbench.execution.text import Tokenizer, encode_text, texts_in
from workbench.files.folders import tokenizer_of
from workbench.files.model_files import PathLike, in_model_folder, load_folder, load_model_or_table
from workbench.model import interrupts, progress
from workbench.model.devices import Device, Placement, best_device
from workbench.model.spec import Spec, from_spec
from workbench.model.trust import Trust
from workbench.rows.frame import to_frame
from workbench.session.history import MAX_BYTES
from workbench.session.inputs import Inputs
from workbench.session.session import Session
from workbench.training.data import TargetColumn
from workbench.training.datafiles import is_source
from workbench.training.optimizers import OptimizerLike
from workbench.training.preparation import choice_of, prepare


class _Input:
    """An attribute that reads and assigns the constructor's argument of the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, bench: Any, owner: type | None = None) -> Any:
        return self if bench is None else getattr(bench._session.view.inputs, self._name)

    @interrupts.deferred()
    @progress.call("Workbench")
    def __set__(self, bench: Any, value: Any) -> None:
        bench._session.set_input(self._name, value)


@reporting
class Workbench(Verbs, Measures, Tables, Questions, Saving):
    """Edit a model as a table, and see what flows through it.

    Each edit is one undo step and returns a report. One that is refused raises `TableError` and
    changes nothing. Every argument but `model` is also an attribute that can be assigned, as in
    `bench.loss = "mse"`. In a notebook, a Workbench displays as an editable grid.

    Args:
        model: A module, which is edited in place and stays on its device. A table, a file or a
            folder is built first: on a GPU if there is one, and else on the CPU.
        example: One batch of input. It gives the shapes, and shows which widths are tied.
        target: The example's target, for the loss whose gradients are shown.
        data: What `fit` and the Train button train on. Its first batch supplies the example and
            the target where they are left out. The first and last layers are fitted to a DataFrame,
            or to the path of a table or a folder of images, as one edit.
        target_column: The column of a table to predict, or the entries of a dict.
        roles: By column of a table, how to read it, where `columns` shows a wrong guess.
        loss: The name of a loss, or a function of the output and the target.
        optimizer: The name of an optimiser, or your own, which edits keep in step with the model.
        trust: The packages that may be imported for classes that are named in text.
        history_bytes: The most tensor memory that the history may hold for undo.
        tokenizer: With one, the example and a language model's target may be a string or a list
            of strings, and tokens label the charts. By default, that of the model's folder.

    Examples:
        >>> bench = wb.Workbench([(0, "sequential"), (1, "linear", "fc", "4, 3"), (1, "relu", "f")])
        >>> bench.replace("f", "gelu")
        Replaced row "f" with gelu.
        >>> bench.model.f
        GELU(approximate='none')
    """

    # Without a `__dict__`, a misspelt assignment fails instead of doing nothing.
    __slots__ = ()

    example, target, data, target_column = _Input(), _Input(), _Input(), _Input()
    loss, optimizer, trust, history_bytes = _Input(), _Input(), _Input(), _Input()
    tokenizer = _Input()

    @progress.call("wb.Workbench")
    def __init__(
        self,
        model: nn.Module | Spec | PathLike,
        example: Any = None,
        *,
        target: Any = None,
        data: Any = None,
        target_column: TargetColumn = None,
        roles: Mapping[str, str] | None = None,
        loss: Loss | None = None,
        optimizer: OptimizerLike | None = None,
        trust: Collection[str] = (),
        history_bytes: int = MAX_BYTES,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        inputs = Inputs(
            example, target, data, target_column, loss, optimizer, trust, history_bytes, tokenizer
        )
        choice = choice_of(data, target_column, roles, loss) if roles or is_source(data) else None
        inputs = replace(inputs, data=None) if choice else inputs  # It needs the model first.
        first, placement = inputs.first_batch(), Placement()
        if isinstance(model, os.PathLike) or (isinstance(model, str) and not kind_named(model)):
            if inside := in_model_folder(model):
                opened = load_folder(
                    inside, Trust.of(trust), device=best_device(), with_tokenizer=tokenizer is None
                )
                model = opened.model
                inputs = replace(
                    inputs, tokenizer=opened.tokenizer if tokenizer is None else tokenizer
                )
            else:
                model = load_model_or_table(model, trust, device=best_device())
        if not isinstance(model, nn.Module):
            placement, sample = Placement(best_device()), first[0] if example is None else example
            if choice and sample is None:
                sample = prepare(nn.Identity(), choice).example
            sample, _ = encode_text(nn.Identity(), sample, None, tokenizer)
            model = build_for_example(from_spec(model), sample, Trust.of(trust), placement)
        if inputs.tokenizer is None and (texts_in(example) or texts_in(first[0])):
            inputs = replace(inputs, tokenizer=tokenizer_of(model))
        super().__init__(Session(model, inputs, first, placement))
        if choice:
            self._session.data.assign(replace(inputs, data=data), choice)

    @property
    def model(self) -> nn.Module:
        """The module that is being edited. It is your own object, unless its root was replaced."""
        return self._session.view.model

    @property
    def table(self) -> pd.DataFrame:
        """The model as a DataFrame. Assign an edited one to apply it as one edit."""
        return to_frame(self._session.rows())

    @table.setter
    def table(self, spec: Spec) -> None:
        self._session.apply(SetTable(from_spec(spec)))

    @property
    def shapes(self) -> pd.DataFrame:
        """`wb.shapes` of the model as it is now, on the example."""
        return self._session.shapes()

    @property
    def problems(self) -> pd.DataFrame:
        """The rows of `shapes` that have a problem. It is empty if the example runs through."""
        return self.shapes.dropna(subset="problem")[["input", "problem"]]

    @property
    def versions(self) -> pd.DataFrame:
        """A row for each state in the history, indexed by the number that `restore` takes.

        `edit` is what led to it, `parameters` and `flops` are its size, `saved` says whether it has
        a copy of its weights, and `current` marks the one that the model is at. The figures of
        `evaluate` are there too, for the data that it last ran on, which `attrs["data"]` names. So
        is the `time` of the forward pass, from `profile`. A figure is NaN if the weights, the data
        or the loss have changed since it was measured.
        """
        return self._session.versions()

    @property
    def run(self) -> Run | None:
        """The model's latest run: of the Train button, of `fit`, or of your own `wb.watch`."""
        recording = self._session.view.run
        return run_of(recording) if recording else None

    def script(self) -> str:
        """Write the edits so far as Python, without those that were undone.

        Returns:
            Source that makes the same edits on another Workbench called `bench`.

        Examples:
            >>> bench = wb.Workbench(nn.Sequential(nn.ReLU()))
            >>> report = bench.replace("0", "gelu")
            >>> print(bench.script(), end="")
            bench.replace("0", "gelu")
        """
        return self._session.script()

    def undo(self) -> Report:
        """Reverse the last edit, and keep the present weights as far as they fit.

        If the model has been trained since, it is first saved as one of the `versions`.

        Returns:
            A report that names the edit, and the version that was saved, if any.

        Examples:
            >>> bench = wb.Workbench(nn.Sequential(nn.ReLU()))
            >>> report = bench.replace("0", "gelu")
            >>> bench.undo()
            Undone: Replaced row "0" with gelu.
        """
        return self._session.undo()

    def redo(self) -> Report:
        """Make the last undone edit again, and keep the present weights as far as they fit.

        Returns:
            A report that names the edit, and the version that was saved, if any.

        Examples:
            >>> bench = wb.Workbench(nn.Sequential(nn.ReLU()))
            >>> reports = bench.replace("0", "gelu"), bench.undo()
            >>> bench.redo()
            Redone: Replaced row "0" with gelu.
        """
        return self._session.redo()

    def restore(self, version: "int | pd.Series[Any]") -> Report:
        """Go to a row of `versions`. The state that this leaves stays among them.

        A saved version comes back with all its weights and optimiser state. Any other is reached
        as by undo and redo, on the present weights.

        Args:
            version: A number from the index of `versions`, or one of its rows.

        Returns:
            A report that names the version.

        Examples:
            >>> bench = wb.Workbench(nn.Linear(4, 3))
            >>> report = bench.set("", out_features=5)
            >>> bench.restore(0)
            Restored version 0: Opened the model.
        """
        return self._session.restore(version)

    def to(self, device: Device) -> Report:
        """Move the model and its optimisers' state to a device. Inputs follow it.

        Args:
            device: A device, such as `"cuda"` or `"cpu"`.

        Returns:
            A report of the move, which is not an undo step.

        Examples:
            >>> wb.Workbench(nn.Linear(4, 3)).to("cpu")
            Moved the model to cpu.
        """
        return self._session.move_to(device)

    def run_batch(
        self,
        *,
        budget: float = BUDGET,
        keep: Paths = (),
        operations: bool = False,
        patch: PatchArgument | None = None,
        backward: bool = True,
    ) -> Capture:
        """Run the example forwards and backwards, as Run batch does, and show it on the screen.

        Args:
            budget: The most bytes of tensors to keep. Beyond it, the largest rows keep only their
                statistics.
            keep: The paths of rows whose tensors are kept whatever the budget.
            operations: Whether to keep what each `forward` computes itself too.
            patch: What replaces the outputs of some rows or operations, as in `wb.capture`.
            backward: Whether to compute gradients.

        Returns:
            Every row's output and gradient, as from `wb.capture`.

        Examples:
            >>> wb.Workbench(nn.Linear(4, 3), torch.ones(2, 4)).run_batch().activations[""].shape
            torch.Size([2, 3])
        """
        limits = Budget.of(budget, path_list(keep))
        return Capture(
            self._session.run_batch(limits, operations=operations, patch=patch, backward=backward)
        )

    def profile(self, *, backward: bool = True) -> Profile:
        """Run `wb.profile` with the bench's batch, loss and optimiser, and show it on the screen.

        Args:
            backward: If False, only a forward pass without gradients is measured.

        Returns:
            By path: forward, backward, saved and peak.

        Examples:
            >>> wb.Workbench(nn.Linear(4, 3), torch.ones(2, 4)).profile()["saved"].tolist()
            [32]
        """
        return Profile._of(self._session.profile(backward=backward))

    def fit(self, *, epochs: int | None = None, lr: float | None = None, **settings: Any) -> Run:
        """Train with the bench's data, loss and optimiser, and show the run on the screen.

        This blocks. The Train button runs the same loop in a thread, and takes edits meanwhile.

        Args:
            epochs: How many times to go through the data. The default is that of `wb.fit`.
            lr: The learning rate. By default, that of `set_lr` or of the optimiser.
            **settings: Any other argument of `wb.fit`, `data` included.

        Returns:
            The run, with its metrics and charts.

        Examples:
            >>> bench = wb.Workbench(nn.Linear(4, 2), data=(torch.randn(8, 4), torch.arange(8) % 2))
            >>> bench.fit(epochs=3, progress=False).steps
            3
        """
        settings |= {"epochs": epochs, "lr": lr}
        return train_to_end(lambda: self._session.trainer.begin(settings))

    def diagnose(self, **settings: Any) -> pd.DataFrame:
        """Run `wb.diagnose` with the bench's data, loss and optimiser, and show its findings.

        Args:
            **settings: Any argument of `wb.diagnose` but the model.

        Returns:
            A row for each finding: path, rule, severity, message and fix.

        Examples:
            >>> model = nn.Sequential(nn.Linear(4, 3), nn.Softmax(dim=1))
            >>> data = torch.randn(90, 4), torch.arange(90) % 3
            >>> wb.Workbench(model, data=data, loss="ce").diagnose(steps=2).at[0, "rule"]
            'softmax_twice'
        """
        return as_frame(self._session.checks.diagnose(**settings))

    def try_fix(self, fix: Fix, **settings: Any) -> pd.DataFrame:
        """Train two copies, with and without a fix, on the same seed and batches.

        Args:
            fix: One cell of the column `fix` of a table of findings.
            **settings: `steps`, which is 100 by default, and any other argument of `wb.diagnose`.

        Returns:
            The loss by step, in the columns `before` and `after`. The model does not change.

        Examples:
            >>> model = nn.Sequential(nn.Linear(4, 3), nn.Softmax(dim=1))
            >>> data = torch.randn(90, 4), torch.arange(90) % 3
            >>> bench = wb.Workbench(model, data=data, loss="ce")
            >>> bench.try_fix(bench.diagnose(steps=2).at[0, "fix"], steps=5).shape
            (5, 2)
        """
        require_fix(fix)
        return self._session.checks.try_fix(fix, **settings)

    def close(self) -> None:
        """Stop the model's training, leave a still picture of the widget, and free the last batch.

        The model and its history stay, and displaying the bench again makes a new widget.

        Examples:
            >>> wb.Workbench(nn.Linear(4, 3)).close()
        """
        self._session.trainer.stop_and_wait()
        self._close_screen()
        self._session.close()

    def __repr__(self) -> str:
        return text_table(self._session.rows())

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, Any]:
        if not widgets_can_run():
            return {"text/plain": repr(self), "text/html": bench_html(self._session, self.shapes)}
        from workbench.widgets.busy import on_page

        with on_page("Drawing the model"):
            return self._open_screen(self.shapes).mimebundle() | {"text/plain": repr(self)}
