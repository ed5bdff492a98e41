"""What plain PyTorch says of a training step's memory, to check profiles against."""

import copy

import torch


def plain_loss(model, example):
    output = model(**example) if isinstance(example, dict) else model(example)
    return output.sum() if isinstance(output, torch.Tensor) else output.loss


def saved_bytes(model, example, autocast=False):
    """What `saved_tensors_hooks` sees, with each storage once and without the parameters."""
    model, storages = copy.deepcopy(model), {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
    with hooks, torch.autocast("cpu", enabled=autocast):
        plain_loss(model, copy.deepcopy(example))
    own = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in own)


def allocator_peak(model, example, make_optimizer=None, autocast=False):
    """The peak of the second step of a plain loop on the CPU, according to torch's profiler."""
    model = copy.deepcopy(model)
    optimizer = make_optimizer and make_optimizer(model.parameters())

    def step():
        with torch.autocast("cpu", enabled=autocast):
            output = model(**example) if isinstance(example, dict) else model(example)
        (output.sum() if isinstance(output, torch.Tensor) else output.loss).backward()
        if optimizer:
            optimizer.step()

    step()
    model.zero_grad()
    states = optimizer.state.values() if optimizer else ()
    held = [*model.parameters(), *model.buffers(), *(t for each in states for t in each.values())]
    held += example.values() if isinstance(example, dict) else [example]
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        step()
    level = peak = sum(tensor.nbytes for tensor in held)
    for event in sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        peak = max(peak, level := level + event.nbytes())
    return peak
