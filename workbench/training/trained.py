"""Signs that a model without an encoding has been trained, so that its weights are not lost."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from workbench.analysis.trace import is_lazy_row
from workbench.editing.checksums import has_plain_values
from workbench.errors import TableError
from workbench.execution.classes import plain
from workbench.memory import OutOfMemory
from workbench.training import inputs
from workbench.training.datafiles.base import DataFile
from workbench.training.encoded import EncodedData
from workbench.training.encoding.model_facts import facts_of
from workbench.training.encoding.record import Encoding
from workbench.training.outputs import outputs_of, probabilities

# So many rows, or images, show whether a model has been trained on them.
_TEST_ROWS, _TEST_IMAGES = 512, 64


def predicts(model: nn.Module, source: DataFile, encoding: Encoding) -> bool:
    """Whether the model is clearly better than a constant on data that is so encoded."""
    if any(map(is_lazy_row, model.modules())) or any(p.is_meta for p in model.parameters()):
        return False
    facts = facts_of(model, encoding.shape, inputs.DTYPES[encoding.dtype], None)
    if facts.outputs not in encoding.target.outputs(""):
        return False
    try:
        data = EncodedData.of(source, encoding)
        count = _TEST_IMAGES if encoding.pixels else _TEST_ROWS
        indices = np.unique(np.linspace(0, len(data.rows) - 1, count).astype(int))
        outputs = outputs_of(model, data.inputs_at(indices).split(64))
    except OutOfMemory:
        raise  # It says nothing of the model, whose trained layers would else be initialised.
    except TableError:
        return False
    targets = plain(data.targets)[torch.from_numpy(indices)]
    if not encoding.target.labels:
        errors = encoding.target.to_units(outputs[:, 0]) - targets.numpy()
        return bool(np.mean(errors**2) < 0.9 * targets.numpy().var())
    chances, targets = probabilities(outputs, facts.activation), targets.long()
    shares = targets.bincount() / len(targets)
    is_likelier = F.nll_loss(chances.log(), targets) < 0.8 * torch.special.entr(shares).sum()
    errors = (chances.argmax(1) != targets).float().mean()
    return bool(is_likelier or errors < 0.3 * (1 - shares.max()))


def has_left_its_start(weight: torch.Tensor | None) -> bool:
    """torch draws a layer's weights within ±1/√inputs, and training soon takes some beyond."""
    if weight is None or not has_plain_values(weight) or weight.ndim < 2 or not weight.numel():
        return False
    return bool(weight.detach().abs().max() > 1.01 * weight[0].numel() ** -0.5)
