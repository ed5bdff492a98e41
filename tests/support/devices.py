"""The GPU that tests use: the simulated one if it is installed, and otherwise CUDA."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.support import simulator

GPU = "sim" if simulator.settings else "cuda"
DEVICES = ["cpu", pytest.param(GPU, marks=pytest.mark.gpu)]


@contextmanager
def without_waiting():
    """Inside, whatever makes the host wait for the GPU is an error."""
    if simulator.settings:
        with simulator.configured(may_wait=False):
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def mistake(words):
    """Expect the block to break one of a GPU's rules."""
    with pytest.raises(RuntimeError, match=words):
        yield
    simulator.mistakes.clear()


def devices_of(model):
    return {tensor.device for tensor in model.state_dict().values()}


def outputs_on(device, model, inputs):
    """The outputs with all that is not float64 on a device. The second call takes the quick way."""

    def move(tensor):
        return tensor if tensor.dtype is torch.float64 else tensor.to(device)

    model, inputs = model._apply(move), tree_map_only(torch.Tensor, move, inputs)
    model(*inputs)
    return model(*inputs)


def rng_state(device):
    return torch.get_device_module(device).get_rng_state(device)
