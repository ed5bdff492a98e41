"""What accelerators and other systems need, tested on the CPU."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.overrides import TorchFunctionMode

import workbench as wb
from workbench.catalog.dtypes import convert
from workbench.execution.recurrent import PortableRNNs
from workbench.memory import is_out_of_memory

X = torch.randn(5, 3, 2, generator=torch.Generator().manual_seed(0))
LENGTHS = torch.tensor([2, 5, 3])


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB, max allowed: 18.1 GB)."),
        RuntimeError("Invalid buffer size: 64.00 GiB"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
        RuntimeError("bad allocation"),
        RuntimeError("std::bad_alloc"),
    ],
)
def test_running_out_of_memory_in_the_loss_is_not_blamed_on_the_loss(error):
    def loss(output, target):
        raise error

    with pytest.raises(type(error)) as caught:
        wb.fit(nn.Linear(2, 2), (X, X), loss=loss, progress=False)
    assert "ran out of memory" in caught.value.run.notes[-1]


def test_this_systems_allocator_is_recognised_and_other_errors_are_not():
    with pytest.raises(RuntimeError) as too_large:
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError) as mismatch:
        X @ X
    assert is_out_of_memory(too_large.value)
    assert not is_out_of_memory(mismatch.value)


class Calls(TorchFunctionMode):
    """Keeps the arguments and results of the calls of torch functions with these names."""

    def __init__(self, *names):
        super().__init__()
        self.names, self.found = names, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.__name__ in self.names:
            self.found.append((args, result))
        return result


@pytest.mark.parametrize("wide", [torch.float64, torch.complex128])
def test_a_dtype_that_mps_lacks_is_never_converted_and_moved_in_one_call(wide):
    narrow = torch.complex64 if wide.is_complex else torch.float32
    for source, dtype in ((X.to(narrow), wide), (X.to(wide), narrow)):
        with Calls("to") as calls:
            found = convert(source, "meta", dtype)
        assert (found.device.type, found.dtype) == ("meta", dtype)
        # The move is made in the narrow dtype, whichever side of it MPS is on.
        (move,) = ((args[0], made) for args, made in calls.found if args[0].device != made.device)
        assert [tensor.dtype for tensor in move] == [narrow, narrow]


@pytest.mark.parametrize("source", [torch.float32, torch.float64])
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("copy", [False, True])
def test_convert_gives_what_to_gives(source, dtype, copy):
    tensor = X.to(source)
    found, wanted = convert(tensor, "cpu", dtype, copy=copy), tensor.to("cpu", dtype, copy=copy)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert (found is tensor) == (wanted is tensor)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [(nn.LSTM, {}), (nn.GRU, {}), (nn.RNN, {}), (nn.RNN, {"nonlinearity": "relu"})],
)
def test_an_rnns_kernel_runs_in_train_mode_with_the_same_results(
    kind, options, is_training, is_packed
):
    rnn = kind(2, 4, 2, dropout=0.5, **options).train(is_training)
    x = pack_padded_sequence(X, LENGTHS, enforce_sorted=False) if is_packed else X

    def results():
        torch.manual_seed(0)
        output = rnn(x)[0].data if is_packed else rnn(x)[0]
        return output, torch.autograd.grad(output.sum(), [*rnn.parameters()])

    with Calls("lstm", "gru", "rnn_tanh", "rnn_relu") as calls, PortableRNNs():
        found = results()

    torch.testing.assert_close(found, results())
    ((args, _),) = calls.found
    assert args[5 + is_packed : 7 + is_packed] == (0.5 * is_training, True)


class Elsewhere(torch.Tensor):
    """Stands for a tensor on a GPU: it cannot be a sequence's lengths until it is moved."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func.__name__ == "_pack_padded_sequence" and isinstance(args[1], cls):
            raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
        result = super().__torch_function__(func, types, args, kwargs)
        return result.as_subclass(torch.Tensor) if func is torch.Tensor.cpu else result


def packed(x, lengths):
    return pack_padded_sequence(x, lengths.as_subclass(Elsewhere), enforce_sorted=False).data


def test_lengths_go_back_to_the_cpu_for_packing():
    wanted = pack_padded_sequence(X, LENGTHS, enforce_sorted=False).data
    with pytest.raises(RuntimeError, match="1D CPU"):
        packed(X, LENGTHS)
    with PortableRNNs():
        assert packed(X, LENGTHS).tolist() == wanted.tolist()
    capture = wb.capture(nn.Identity(), X, target=LENGTHS, loss=lambda x, y: packed(x, y).sum())
    assert capture.loss == pytest.approx(wanted.sum().item())
