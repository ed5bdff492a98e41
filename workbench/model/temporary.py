"""Builds a table into a model for brief use, without copying the table's tensors."""

import torch
from torch import nn

from workbench.memory import size_of
from workbench.model.build import Builder, prepare
from workbench.model.devices import Placement
from workbench.model.spec import Spec, from_spec
from workbench.model.trust import Trust
from workbench.rows.row import walk
from workbench.seeds import keep_random_state

# A pass that depends on its data needs weights, so up to this many bytes of them are made.
_MAX_NEW_BYTES = 2**28


def build_sharing_tensors(spec: Spec, trust: Trust | None = None) -> nn.Module:
    rows, decoder = prepare(from_spec(spec), trust or Trust())
    return Builder(decoder, Placement(), strict=True, copy=False).build(rows)


def build_for_shapes(spec: Spec, trust: Trust | None = None) -> nn.Module:
    """A large definition stays on the meta device. The random generator does not move."""
    rows, decoder = prepare(from_spec(spec), trust or Trust())
    with keep_random_state():
        if not any(row.tensors for _, _, row in walk(rows)):
            blank = Builder(decoder, Placement(torch.device("meta")), strict=True).build(rows)
            if size_of(blank.parameters()) > _MAX_NEW_BYTES:
                return blank
        return build_sharing_tensors(spec, trust)
