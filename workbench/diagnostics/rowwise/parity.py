"""Compares each row on another device or in another dtype with the CPU in float64.

`compare` measures the differences and sets the tolerances. Each row is replayed on its own, since
its gradients are compared too.
"""

import math
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from workbench.catalog.registry import kind_of
from workbench.diagnostics.compare.difference import TOLERANCES, Precision, real
from workbench.diagnostics.rowwise.replay import NotSeparable, Replay, Result, Values
from workbench.diagnostics.rowwise.verdicts import Verdict, by_row, skip
from workbench.errors import TableError, first_line
from workbench.library_errors import Symptom, has_symptom
from workbench.memory import is_out_of_memory
from workbench.model.devices import Device, best_device, model_placement, usable_device
from workbench.seeds import keep_random_state


def parity(
    model: nn.Module, example: Any, device: Device | None, dtype: torch.dtype | None
) -> pd.DataFrame:
    if dtype is not None and dtype not in TOLERANCES:
        raise TableError(f"dtype is one of {', '.join(map(str, TOLERANCES))}, not {dtype!r}.")
    home = model_placement(model)
    if device is None:
        is_settled = dtype is not None or (home.device and home.device.type != "cpu")
        device = (home.device or "cpu") if is_settled else best_device()
    own = home.dtype if home.dtype in TOLERANCES else torch.float32
    comparison = _Comparison(device := usable_device(device), dtype or own)
    with keep_random_state([device]):  # The sandbox covers only the model's own devices.
        found = by_row(model, example, torch.device("cpu"), comparison.check)
    found.attrs["compared"] = comparison.name
    return found


class _Comparison:
    """Runs rows on one device and in one dtype, and judges how far they are from the reference."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._precision, self._range = Precision(device, dtype), torch.finfo(dtype)
        name = str(dtype).removeprefix("torch.")
        self.name, self._end = f"{name} on {device}", f"{name} ends at {self._range.max:.5g}"

    def check(self, replay: Replay) -> Verdict:
        """Run both sides on the same rounded values, so that any difference is the row's own."""
        values = {tensor: self._precision.moved(value) for tensor, value in replay.values.items()}
        rounded = {tensor: value.cpu().to(tensor.dtype) for tensor, value in values.items()}
        for tensor, value in rounded.items():
            if (replay.values[tensor].isfinite() & ~value.isfinite()).any():
                return self._out_of_range(replay, tensor)
        reference = replay.run(rounded, self._weights)
        if deterministic := reference.is_random:  # Each device and dtype draws numbers of its own.
            reference = replay.run(rounded, self._weights, deterministic=True)
        if reference.is_random:
            return skip("It draws random numbers, even in eval mode.")
        if not reference.outputs:
            return skip("It returns no floating-point values.")
        try:
            found = replay.run(values, self._weights, deterministic=deterministic, in_float64=False)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, NotSeparable):
                raise
            cause = first_line(error)
            if has_symptom(error, Symptom.NO_KERNEL):
                return skip(f"torch cannot run it in {self.name}: {cause}")
            return Verdict("fail", math.inf, f"It does not run in {self.name}: {cause}")
        verdict = self._compare(replay, reference, found, deterministic)
        kind = kind_of(type(replay.recorded.module))
        # An operator with a seed of its own leaves torch's generator alone.
        is_seeded = kind and not kind.deterministic and math.isfinite(verdict.error)
        is_excused = is_seeded and verdict.status == "fail"
        return skip("It draws random numbers.") if is_excused else verdict

    def _out_of_range(self, replay: Replay, tensor: Tensor) -> Verdict:
        name, size = replay.names[tensor], _largest(replay.values[tensor])
        cause = f"{self._end}, and {name} reaches {size:.3g}."
        if replay.is_from_callee(tensor) or (name == "its input" and replay.recorded.path):
            return skip(f"It gets what has overflowed already: {cause}")
        return Verdict("fail", math.inf, f"It overflows: {cause}")

    def _weights(self, outputs: list[Tensor]) -> list[Tensor]:
        """Output weights that are exact in any dtype, and keep float16 within its range."""
        generator, found = torch.Generator().manual_seed(0), []
        for output in outputs:
            noise = torch.randint(-16, 17, output.shape, generator=generator, device="cpu")
            scale = 2.0 ** -(4 + output.numel().bit_length() // 4)
            found.append(noise.to(output) * scale * (output.abs() < self._range.max))
        return found

    def _compare(
        self, replay: Replay, reference: Result, found: Result, deterministic: bool
    ) -> Verdict:
        if [t.shape for t in reference.outputs] != [t.shape for t in found.outputs]:
            return Verdict("fail", math.inf, f"Its output has another shape in {self.name}.")
        # A row that is asked for a narrower dtype is as precise as that.
        narrowest = max(TOLERANCES.get(output.dtype, 0) for output in found.outputs)
        weights = [tensor for tensor in replay.names if isinstance(tensor, nn.Parameter)]
        tolerance = max(self._precision.tolerance(replay.recorded.module, weights), narrowest)
        worst = self._precision.difference(reference.outputs, found.outputs, is_exact=True).error
        if worst > tolerance:
            return self._failure("Its output", worst, tolerance, reference.outputs)
        errors = self._gradient_errors(reference.gradients, found.gradients)
        if max(errors.values(), default=0) > tolerance:
            # Where rounding the inputs already moves a gradient that far, as it does across a
            # kink, the row is not to blame.
            exact = replay.run(replay.values, self._weights, deterministic=deterministic)
            sensitivity = self._gradient_errors(reference.gradients, exact.gradients)
            for tensor, error in errors.items():
                if error > (allowed := tolerance + 4 * min(sensitivity[tensor], 0.1)):
                    what = f"The gradient of {replay.names[tensor]}"
                    return self._failure(what, error, allowed, [reference.gradients[tensor]])
        return Verdict("pass", max([worst, *errors.values()]))

    def _gradient_errors(self, reference: Values, found: Values) -> dict[Tensor, float]:
        # One that cancels out, as that of a bias before a norm does, is all rounding.
        norms = (real(gradient).nan_to_num(0, 0, 0).norm() for gradient in reference.values())
        floor = 0.05 * float(max(norms, default=0))
        return {t: self._precision.error(reference[t], found[t], floor) for t in reference}

    def _failure(self, what: str, error: float, allowed: float, reference: list[Tensor]) -> Verdict:
        if math.isfinite(error):
            cause = (
                f"is {100 * error:.3g}% off in {self.name}, where {100 * allowed:.2g}% is allowed"
            )
        elif (size := max(map(_largest, reference))) > self._range.max:
            cause = f"overflows: it reaches {size:.3g}, and {self._end}"
        else:
            cause = (
                f"is NaN or infinite in {self.name}: something overflows or underflows on the way"
            )
        return Verdict("fail", error, f"{what} {cause}.")


def _largest(tensor: Tensor) -> float:
    return tensor.abs().nan_to_num(0, 0).amax().item() if tensor.numel() else 0.0
