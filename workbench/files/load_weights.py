"""Gives a model the weights of a file or a folder, at once or as an edit that can be undone."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn
from torch.nn.parameter import is_lazy

from workbench.editing.edits.draft import Draft, Edit
from workbench.editing.edits.plan import Call
from workbench.editing.report import Report
from workbench.errors import TableError, blame_file
from workbench.files import folders, state, weights
from workbench.memory import require_memory, size_of
from workbench.model.encoding import SetEncoding, encoding_in
from workbench.model.read import unwrap
from workbench.model.trust import Trust
from workbench.model.writes import CopyValues, perform


def load_weights(model: nn.Module, path: Path, trust: Trust, part: str | None) -> None:
    with blame_file(path):
        weights.load(model, fitting(model, path, trust, part))


def fitting(model: nn.Module, path: Path, trust: Trust, part: str | None) -> weights.Match:
    if folders.model_folder(path):
        return folders.fitting(model, path, trust, part)
    path.open("rb").close()  # A missing or unreadable file gets Python's own error.
    return weights.fitting(weights.read_parts(path, trust), model, part)


@dataclass(frozen=True)
class LoadWeights(Edit):
    """Gives the model the values of a file or a folder, and leaves its rows as they are."""

    works_on_weights = True
    file: Path
    part: str | None = None

    def call(self) -> Call:
        return Call("load_weights", (str(self.file),), {"part": self.part} if self.part else {})

    def stage(self, draft: Draft) -> None:
        model = unwrap(draft.model)
        with blame_file(self.file):
            found = fitting(model, self.file, draft.state.trust, self.part)
        live = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        targets = {id(found.model[key]): key for key in found.values}.values()
        for key in targets:
            own = found.model[key]
            if id(own) not in live or is_lazy(own) or own.is_meta:
                cause = f"{key} is no tensor with values, so loading it could not be undone."
                raise TableError(cause, hint="Use wb.load(path, into=model).")
        size = size_of(found.model[key] for key in targets)
        require_memory(size, None, "A copy of the weights for undo needs", "Use wb.load(into=).")
        writes = [CopyValues(found.model[key], found.values[key]) for key in targets]
        report = Report(f"Loaded the weights of {self.file.name}.")
        draft.record(draft.postpone([*writes]), report, restarted={w.tensor for w in writes})
        if not self.part and (encoding := encoding_of(self.file)):
            draft.record(perform([SetEncoding(model, encoding)]), Report(""))


def encoding_of(path: Path) -> str | None:
    """The encoding of data that a file's or a folder's weights were trained with, if any."""
    if path.is_dir():
        return folders.encoding_of(path)
    if not (state.is_safetensors(path) and state.has_table(path)):
        return None
    with state.reading(path) as reader:
        return encoding_in(reader.root)
