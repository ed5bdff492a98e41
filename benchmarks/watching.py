"""A watched training step beside an unwatched one, simple hooks and TensorBoard's histograms.

Run `python benchmarks/watching.py`. Each way trains its own copy of the model, and they take turns
in short rounds so that all meet the same load. A figure is the median of the rounds' ratios.
"""

import argparse
import copy
import tempfile
from contextlib import ExitStack, nullcontext
from functools import partial
from statistics import median
from time import perf_counter

import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb
from workbench.model.nested import tensors_in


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


# What makes the model and its batch, the steps in a round, and the target for every step recorded.
WORK = {"resnet": (resnet, 3, 1.2), "gpt": (gpt, 3, 1.2), "mlp": (mlp, 60, 2.0)}
AUTO_TARGET = 1.03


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


class Way:
    def __init__(self, name, model, x, y, settings, stack):
        self.name, self.model, self.x, self.y = name, copy.deepcopy(model), x, y
        make = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[settings.optimizer]
        # Small enough that the batch is never learnt, which would bring denormal gradients.
        self.optimizer = make(self.model.parameters(), lr=1e-6)
        if name == "hooks":
            hook_all(self.model, self.optimizer, simple_look)
        if name == "tensorboard":
            from torch.utils.tensorboard import SummaryWriter

            folder = stack.enter_context(tempfile.TemporaryDirectory())
            writer = stack.enter_context(SummaryWriter(folder))
            hook_all(self.model, self.optimizer, writer.add_histogram)

    def seconds(self, steps):
        """With all of a watch's costs: starting it, its first record, and closing it."""
        every = {"every step": 1, "auto": "auto"}.get(self.name)
        start = perf_counter()
        with wb.watch(self.model, self.optimizer, every=every) if every else nullcontext():
            for _ in range(steps):
                self.optimizer.zero_grad()
                output = tensors_in(self.model(self.x))[0]
                F.cross_entropy(output.flatten(0, -2), self.y.flatten()).backward()
                self.optimizer.step()
        if self.x.is_cuda:
            torch.cuda.synchronize()
        return perf_counter() - start


def ratios(work, names, steps, settings):
    torch.manual_seed(0)
    model, x, y = (part.to(settings.device) for part in work())
    with ExitStack() as stack:
        plain, *ways = (Way(name, model, x, y, settings, stack) for name in ("plain", *names))
        for way in (plain, *ways):
            way.seconds(2)
        found, base = {name: [] for name in names}, [plain.seconds(steps)]
        for _ in range(settings.rounds):
            for way in ways:
                took = way.seconds(steps)
                base.append(plain.seconds(steps))
                found[way.name].append(2 * took / (base[-1] + base[-2]))
    return median(base) / steps, {name: median(values) for name, values in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    ways = ["every step", "auto", "hooks", "tensorboard"]
    parser.add_argument("--ways", nargs="+", choices=ways, default=ways)
    parser.add_argument("--optimizer", choices=["sgd", "adamw"], default="sgd")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--device", default="cpu")
    settings = parser.parse_args()
    torch.set_num_threads(2)
    for name in settings.work:
        work, steps, target = WORK[name]
        step, found = ratios(work, [w for w in settings.ways if w != "auto"], steps, settings)
        if "auto" in settings.ways:  # Long enough for several records.
            found |= ratios(work, ["auto"], steps * 15, settings)[1]
        figures = "  ".join(f"{way} {ratio:.3f}×" for way, ratio in found.items())
        print(f"{name:7}{1000 * step:7.1f} ms  {figures}  (targets {target}× and {AUTO_TARGET}×)")
    print(f"torch {torch.__version__}, {settings.optimizer}, 2 threads, {settings.device}.")


if __name__ == "__main__":
    main()
