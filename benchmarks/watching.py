"""A watched training step beside an unwatched one, simple hooks and TensorBoard's histograms.

Run `python benchmarks/watching.py`. Each way trains the same model in a process of its own. They
take turns step by step, so that all meet the same load. A figure is a ratio of total times.
"""

import argparse
import copy
import gc
import logging
import multiprocessing
import resource
import tempfile
import time
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb
from workbench.model.nested import tensors_in
from workbench.monitoring import schedule
from workbench.session import run_findings


def resnet():
    from torchvision.models import resnet18

    return resnet18(), torch.randn(16, 3, 64, 64), torch.randint(1000, (16,))


def gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 4, "n_embd": 256, "n_head": 4, "n_positions": 128, "vocab_size": 1000}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    tokens = torch.randint(1000, (8, 129))
    return GPT2LMHeadModel(config), tokens[:, :-1], tokens[:, 1:]


def mlp():
    layers = [layer for _ in range(8) for layer in (nn.Linear(256, 256), nn.ReLU())]
    return nn.Sequential(*layers), torch.randn(128, 256), torch.randint(256, (128,))


# What makes the model and its batch, and the steps of a run.
WORK = {"resnet": (resnet, 100), "gpt": (gpt, 100), "mlp": (mlp, 3000)}
# A second unwatched run shows the noise.
WAYS = {"every step": 1, "auto": "auto", "unwatched": None, "hooks": None, "tensorboard": None}


def hook_all(model, optimizer, look):
    """The usual recipe: leaf rows' outputs and their gradients, weights and theirs."""

    def after_forward(name, module, args, output):
        for tensor in tensors_in(output)[:1]:
            look(name, tensor.detach())
            if tensor.requires_grad:
                tensor.register_hook(partial(look, f"{name}/gradient"))

    def before_step(*_):
        for name, parameter in model.named_parameters():
            look(name, parameter.detach())
            look(f"{name}/gradient", parameter.grad)

    for name, module in model.named_modules():
        if not list(module.children()):
            module.register_forward_hook(partial(after_forward, name))
    optimizer.register_step_pre_hook(before_step)


def simple_look(name, tensor):
    tensor.mean().item(), tensor.std().item(), tensor.histc(40).cpu()


def page_faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def train(work, way, settings, pipe):
    """Takes steps as the pipe asks. It answers with its time, its findings' and its faults."""
    clock = time.process_time if settings.device == "cpu" else time.perf_counter
    # The budgets of a watch must not count the turns of the other processes.
    schedule.perf_counter = run_findings.perf_counter = clock
    model, x, y = (copy.deepcopy(part).to(settings.device) for part in work)
    make = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[settings.optimizer]
    # Small enough that the batch is never learnt, which would bring denormal gradients.
    optimizer = make(model.parameters(), lr=1e-6)

    def seconds(action):
        start = clock()
        action()
        if x.is_cuda:
            torch.cuda.synchronize()
        return clock() - start

    def step():
        optimizer.zero_grad()
        output = tensors_in(model(x))[0]
        F.cross_entropy(output.flatten(0, -2), y.flatten()).backward()
        optimizer.step()

    seconds(step)
    with ExitStack() as stack:
        if way == "hooks":
            hook_all(model, optimizer, simple_look)
        if way == "tensorboard":
            from torch.utils.tensorboard import SummaryWriter

            writer = SummaryWriter(stack.enter_context(tempfile.TemporaryDirectory()))
            hook_all(model, optimizer, stack.enter_context(writer).add_histogram)
        every, total, closing = WAYS.get(way), 0.0, 0.0
        if every:
            total = seconds(partial(wb.watch, model, optimizer, every=every))
        pipe.send(None)
        faults = page_faults()
        while pipe.recv():
            total += seconds(step)
            pipe.send(None)
        faults = page_faults() - faults
        if every:
            closing = seconds(wb.Run.latest(model).findings)
        pipe.send((total, closing, faults))


def measure(work, steps, settings):
    """By way, the seconds of all the steps and of the findings at the end, and the page faults."""
    context, pipes = multiprocessing.get_context("fork"), {}
    wb.watch  # noqa: B018 (Its modules are imported on first use.)
    gc.freeze()  # Otherwise a forked process's first collection would copy the whole heap.
    for way in ("plain", *settings.ways):
        pipes[way], theirs = context.Pipe()
        context.Process(target=train, args=(work, way, settings, theirs), daemon=True).start()
        theirs.close()
        pipes[way].recv()
    for goes_on in [True] * steps + [False]:
        answers = {}
        for way, pipe in pipes.items():
            pipe.send(goes_on)
            answers[way] = pipe.recv()
    return answers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--optimizer", choices=["sgd", "adamw"], default="sgd")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--device", default="cpu")
    settings = parser.parse_args()
    logging.getLogger("workbench.findings").setLevel("CRITICAL")
    torch.set_num_threads(1)
    for name in settings.work:
        torch.manual_seed(0)
        work, steps = WORK[name][0](), settings.steps or WORK[name][1]
        found = measure(work, steps, settings)
        faults = "  ".join(f"{way} {count / steps:,.0f}" for way, (*_, count) in found.items())
        step = found.pop("plain")[0] / steps
        figures = (
            f"{way} {total / steps / step:.3f}×" + f" + {end / step:.1f} steps" * bool(end)
            for way, (total, end, _) in found.items()
        )
        print(f"{name:7}{1000 * step:7.1f} ms  {'  '.join(figures)}", flush=True)
        print(f"{'':19}page faults in a step: {faults}", flush=True)
    print(f"torch {torch.__version__}, {settings.optimizer}, one thread, {settings.device}.")


if __name__ == "__main__":
    main()
