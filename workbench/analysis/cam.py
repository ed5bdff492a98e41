"""Grad-CAM (Selvaraju et al., 2017): where a row found the evidence for a class."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.analysis.activation_store import Record
from workbench.analysis.attention.weights import require_index
from workbench.analysis.capture import CapturedPass
from workbench.analysis.model_state import weights_changed
from workbench.analysis.spatial_axes import SpatialAxes, main_tensor
from workbench.errors import TableError
from workbench.execution.autograd_graph import named, producer_of
from workbench.execution.losses import NAMELESS
from workbench.model.nested import tensors_in
from workbench.out_of_memory import recovering_memory
from workbench.rows.options import format_shape


class Cam(NamedTuple):
    """A class activation map for one sample."""

    # Height × width, or a length.
    values: Tensor
    # What it is the evidence for.
    subject: str
    # Channels × height × width, if the input is a picture.
    picture: Tensor | None


class _Score(NamedTuple):
    """The scalar whose gradient weights the channels, and whether higher is better."""

    subject: str
    sign: int
    # The index of the class in the model's output. If None, the score is the capture's own loss.
    column: int | None = None


@recovering_memory()
def grad_cam(result: CapturedPass, path: str, sample: int, call: int, target: int | None) -> Cam:
    """The map of a row's output for one sample, and for the class `target` if it is given."""
    axes = SpatialAxes(result)
    if path not in result.calls:
        raise TableError("The pass never calls this row.", row=path)
    require_index("call", call, len(result.calls[path]), path)
    result.require_kept(path)
    result.require_kept("")
    call %= len(result.calls[path])
    output = main_tensor(result.calls[path][call].value)
    folded = _fold(axes, path, output, 0)
    if folded is None or folded[0].numel() < 2:
        shape = "none" if output is None or output.is_nested else format_shape(output.shape)
        raise TableError(
            "Grad-CAM needs the input's batch axis first, and then channels at several places, as "
            f"in a convolution's output or a picture's patches. This row's output is {shape}.",
            row=path,
        )
    require_index("sample", sample, axes.samples, path)
    sample %= axes.samples
    score = _score(result, axes.samples, sample, target)
    if score.column is None:
        signed = _weighted(axes, path, result.calls[path][call], sample)
    else:
        signed = _class_maps(result, axes, sample, score.column).get((path, call))
    if signed is None:
        raise TableError(f"No gradient of {score.subject} reaches this row.", row=path)
    if signed.isnan().all():
        raise TableError("Its output or its gradient has NaN or inf in it.", row=path)
    picture = None if axes.pictures is None or signed.ndim == 1 else axes.pictures[sample]
    return Cam((signed * score.sign).relu(), score.subject, picture)


def _fold(axes: SpatialAxes, path: str, tensor: Tensor | None, sample: int) -> Tensor | None:
    """One sample of a row's output with its channels first, or None if it has no spatial axes."""
    if tensor is None or tensor.is_nested or not tensor.numel() or len(tensor) != axes.samples:
        return None
    return axes.fold(path, tensor.to_dense()[sample])


def _weighted(axes: SpatialAxes, path: str, record: Record, sample: int) -> Tensor | None:
    """The channels, each weighted by its mean gradient, and summed."""
    value = main_tensor(record.value)
    pairs = zip(tensors_in(record.value), record.flat_gradients, strict=True)
    gradient = next((gradient for tensor, gradient in pairs if tensor is value), None)
    channels, gradients = (_fold(axes, path, tensor, sample) for tensor in (value, gradient))
    if channels is None or gradients is None:
        return None
    dtype = torch.promote_types(channels.dtype, torch.float32)
    return torch.einsum("c,c...->...", gradients.to(dtype).flatten(1).mean(1), channels.to(dtype))


def _class_maps(
    result: CapturedPass, axes: SpatialAxes, sample: int, column: int
) -> dict[tuple[str, int], Tensor | None]:
    """The maps by row and call. The gradient of a class takes a pass of its own."""
    if (sample, column) not in result.class_maps:
        excerpt = partial(_one_sample, axes.samples, sample)
        again = result.rerun(partial(_class_score, sample, column), excerpt)
        if result.patched and not _has_same_output(sample, result, again):
            raise TableError(
                "Grad-CAM repeats the pass, and a patch function now gives other values.",
                hint="Capture again. A lambda in a loop sees its variable's last value.",
            )
        if result.shares_weights and not _has_same_output(sample, result, again):
            raise weights_changed()
        result.class_maps[sample, column] = {
            (path, call): _weighted(axes, path, record, sample)
            for path, calls in again.calls.items()
            for call, record in enumerate(calls)
        }
    return result.class_maps[sample, column]


def _one_sample(samples: int, sample: int, tensor: Tensor) -> Tensor:
    """A copy of the tensor in which all samples are this one, and take the memory of one."""
    if tensor.is_nested or tensor.layout is not torch.strided or tensor.shape[:1] != (samples,):
        return tensor.clone()
    return tensor[sample].clone().expand_as(tensor)


def _has_same_output(sample: int, *passes: CapturedPass) -> bool:
    first, second = (main_tensor(each.calls[""][-1].value) for each in passes)
    assert first is not None
    assert second is not None
    return torch.allclose(first[sample], second[sample], rtol=1e-3, atol=1e-5, equal_nan=True)


def _class_score(sample: int, column: int, output: Any) -> Tensor:
    scores = main_tensor(output)
    assert scores is not None
    node = producer_of(scores.grad_fn, named("View", "Squeeze"))
    if named("Softmax", "LogSoftmax", "Sigmoid")(node):
        # The score is the logit. A probability has no gradient left once the model is sure.
        node.register_hook(lambda _, incoming: incoming)
    # Only this sample's, since a batch norm in training mode lets the others' gradients in.
    return (scores[sample, column] if scores.ndim > 1 else scores[sample]).sum()


def _score(result: CapturedPass, samples: int, sample: int, target: int | None) -> _Score:
    """Choose what the map is evidence for, from `target` or else from the loss of the capture."""
    root = result.calls[""][-1]
    output = main_tensor(root.value)
    scores = None if output is None or len(output) != samples else torch.atleast_1d(output[sample])
    if target is not None:
        if scores is None:
            raise TableError("The model returns no scores by sample, so target= picks nothing.")
        if len(scores) == 1 and target in (0, 1):
            return _Score(f"class {int(target)}", 1 if target else -1, 0)
        require_index("class", target, len(scores), "")
        column = int(target) % len(scores)
        return _Score(f"class {column}", 1, column)
    if result.meaning == "score":
        gradients = main_tensor(root.gradient)
        if gradients is not None and gradients.ndim == 2 and len(gradients) == samples:
            moved = gradients[sample].nonzero().flatten().tolist()
            if len(moved) == 1 < gradients.shape[1] and gradients[sample, moved[0]] > 0:
                return _Score(f"class {moved[0]}", 1)
        name = "value of your function" if result.objective == NAMELESS else result.objective
        return _Score(f"a higher {name.removesuffix(' loss')}", 1)
    if scores is not None and scores.numel() == len(scores):
        found = _class_of(scores.flatten(), result.target, samples, sample)
        if found and result.meaning != "loss of the output":
            return found
    if result.meaning != "random":
        return _Score("a lower loss", -1)
    raise TableError(
        "The model's output is not one score for each class, so Grad-CAM has no class to explain.",
        hint="Give grad_cam a class as target=, or capture a function of the output as loss=.",
    )


def _class_of(scores: Tensor, targets: Any, samples: int, sample: int) -> _Score | None:
    """The sample's target class or, without targets, the predicted one."""
    is_tensor = isinstance(targets, Tensor) and targets.shape[:1] == (samples,)
    target = targets[sample].flatten() if is_tensor else None
    if len(scores) == 1:
        if target is not None and len(target) == 1 and ((targets == 0) | (targets == 1)).all():
            return _Score(f"class {int(target)} (target)", 1 if target else -1, 0)
        return _Score("a higher output", 1, 0)
    if targets is None:
        best = int(scores.argmax())
        return _Score(f"class {best} (predicted)", 1, best)
    if target is None:
        return None
    # A label may also be spelt as a probability for each class.
    if len(target) == len(scores) and target.min() >= 0 and abs(target.sum() - 1) < 0.01:
        target = target.float().argmax()
    if target.numel() == 1 and not target.is_floating_point() and 0 <= target < len(scores):
        return _Score(f"class {int(target)} (target)", 1, int(target))
    return None
