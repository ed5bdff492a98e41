"""A stand-in for Apple's GPU, which has no float64."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.support.onnx_cases import listed

MPS = torch.device("mps")


class SimulatedMps(TorchFunctionMode):
    """Computes on the CPU, but tracks which tensors would be on MPS and enforces its rules."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        on_device = any(map(is_simulated, tensors))
        answers = {"device": MPS, "is_cpu": False, "is_mps": True}
        if on_device and func.__name__ == "__get__" and func.__self__.__name__ in answers:
            return answers[func.__self__.__name__]
        if func is Tensor.cpu:
            result, on_device = args[0].clone(), False
        elif func is Tensor.to:
            kwargs.pop("copy", None)
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
            on_device = device == MPS if device else is_simulated(args[0])
            on_device |= len(tensors) > 1 and is_simulated(tensors[1])
            assert not (is_simulated(args[0]) and dtype is torch.float64), "It is converted on MPS."
            result = func(args[0], dtype or args[0].dtype, copy=True)
        else:
            if on_device and func is not Tensor.__getitem__:
                assert all(is_simulated(t) or not t.ndim for t in tensors), f"{func} mixes devices."
            if kwargs.get("device"):
                on_device, kwargs["device"] = torch.device(kwargs["device"]) == MPS, "cpu"
            result = func(*args, **kwargs)
        for tensor in tree_leaves(result) if on_device else ():
            if isinstance(tensor, Tensor):
                assert tensor.dtype is not torch.float64, f"{func} makes float64 on MPS."
                tensor.simulated = True
        return result


def is_simulated(tensor):
    return hasattr(tensor, "simulated")


def on_mps(model, inputs):
    for tensor in tree_leaves([inputs, *model.parameters(), *model.buffers()]):
        if tensor.dtype is not torch.float64:
            tensor.simulated = True
    with SimulatedMps():
        model(*inputs)  # The second call takes the quick way.
        return listed(model(*inputs))
