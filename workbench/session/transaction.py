"""An undo step while it is being made."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from workbench.editing.optimizer import regroups, slots
from workbench.editing.reversible import Change, Trainee
from workbench.model.overlap import Overlap
from workbench.model.read import unwrap
from workbench.model.writes import Write, perform
from workbench.session.model_index import Submodel
from workbench.session.report import Report
from workbench.session.script import Line


@dataclass
class Transaction:
    """The changes that have been made so far, with their reports and their lines of script."""

    # The parameters as the optimisers last heard of them.
    trainee: Trainee
    # The latest first.
    changes: list[Change] = field(default_factory=list)
    reports: list[Report] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    report: Report = field(default_factory=lambda: Report("Nothing changed."))
    excerpt: Submodel | None = None

    def add(
        self,
        model: nn.Module,
        undo: list[Write],
        overlaps: Mapping[Tensor, Overlap | None],
        restarted: Collection[Tensor],
        joining: Collection[Tensor],
    ) -> None:
        """Take in writes that have been made, and let the optimisers follow."""
        if (before := self.trainee).optimizers and (undo or joining):
            self.trainee = replace(before, slots=slots(unwrap(model)))
            writes = regroups(
                before.optimizers,
                before.slots,
                self.trainee.slots,
                overlaps,
                given=before.given,
                restarted=restarted,
                joining=joining,
            )
            undo = [*perform(writes), *undo]
        if undo:
            self.changes.insert(0, Change(undo, overlaps, before.optimizers))

    def absorb(self, inner: "Transaction", lines: list[Line]) -> None:
        self.changes[:0], self.trainee = inner.changes, inner.trainee
        self.reports += inner.reports
        self.lines += lines


def outside_inference_mode() -> AbstractContextManager[None]:
    """Tensors that are made in inference mode could never be trained."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
