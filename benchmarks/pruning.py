"""`bench.prune` beside Torch-Pruning at the same FLOPs, with no retraining.

Run `python benchmarks/pruning.py TASK PATH`. The paths are folders of these GitHub repositories:

    sst2       data/SST2 of clairett/pytorch-sentiment-classification
    wikitext   word_language_model/data/wikitext-2 of pytorch/examples
    imagenet   the root of EliSchwartz/imagenet-sample-images

Both get the same calibration data, and are scored on other data. Torch-Pruning gets the labels too,
and the best of several settings: see `peer_settings`.
"""

import argparse
import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median
from time import process_time

import timm
import torch
import torch_pruning as tp
import transformers as hf
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import workbench as wb
from workbench.editing.edits.prune import Prune, PruningCache
from workbench.model.writes import tentatively


@dataclass
class Task:
    """A model with batches of `(inputs by name, target)`, and the layers that the peer may cut."""

    model: nn.Module
    calibration: list
    test: list
    metric: str
    keep: list[float]
    # By name, a function from the model to the layers whose outputs Torch-Pruning narrows.
    scopes: dict[str, Callable]

    @property
    def example(self):
        """One sample of a typical length. FLOPs are counted on it."""
        return {name: tensor[:1] for name, tensor in self.test[len(self.test) // 2][0].items()}


def named(*endings):
    return lambda model: [m for path, m in model.named_modules() if path.endswith(endings)]


def shuffled(items):
    return [
        items[i] for i in torch.randperm(len(items), generator=torch.Generator().manual_seed(0))
    ]


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def sst2(folder):
    """512 training sentences calibrate, and the 872 of the development set are scored."""
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)

    def batches(file, count=None):
        lines = shuffled((folder / file).read_text(encoding="utf-8").splitlines())[:count]
        rows = sorted((line.split("\t") for line in lines), key=lambda r: len(tokenizer(r[0])[0]))
        found = []
        for texts, labels in (zip(*part, strict=True) for part in chunks(rows, 32)):
            tokens = tokenizer(texts, padding=True, return_tensors="pt")
            inputs = {key: tokens[key] for key in ("input_ids", "attention_mask")}
            found.append((inputs, torch.tensor([*map(int, labels)])))
        return found

    model = hf.AutoModelForSequenceClassification.from_pretrained(name)
    scopes = {"MLPs": named("lin1"), "MLPs and heads": named("lin1", "q_lin", "k_lin", "v_lin")}
    calibration = shuffled(batches("train.tsv", 512))
    return Task(model, calibration, batches("dev.tsv"), "accuracy", [0.5, 0.4], scopes)


def wikitext(folder):
    """32 passages of 128 tokens of the validation set calibrate, and 32 of the test set score."""
    tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")

    def batches(file):
        text = (folder / file).read_text(encoding="utf-8")
        passages = shuffled(chunks(tokenizer(text, verbose=False)["input_ids"], 129)[:-1])[:32]
        return [({"input_ids": t[:, :-1]}, t[:, 1:]) for t in torch.tensor(passages).split(4)]

    model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    scopes = {"MLPs": named("c_fc")}  # The peer fails on the split of the fused attention.
    return Task(model, batches("valid.txt"), batches("test.txt"), "perplexity", [0.8], scopes)


def imagenet(folder):
    """Of one image for each class, 128 calibrate, and those of 512 other classes are scored."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files = shuffled([*enumerate(sorted(folder.glob("n*.JPEG")))])[:640]
    batches = [
        (
            {"x": torch.stack([transform(Image.open(file).convert("RGB")) for _, file in part])},
            torch.tensor([label for label, _ in part]),
        )
        for part in chunks(files, 16)
    ]
    inner = [f".{block}.conv1" for block in range(2)]
    scopes = {"inner channels": named(*inner), "all": named("conv1", "conv2", "downsample.0")}
    return Task(model, batches[:8], batches[8:], "accuracy", [0.7], scopes)


def logits(model, inputs):
    output = model(**inputs)
    return getattr(output, "logits", output).flatten(0, -2)


@torch.no_grad()
def score(model, batches):
    loss = correct = count = 0
    for inputs, target in batches:
        scores, target = logits(model, inputs), target.flatten()
        loss += float(F.cross_entropy(scores, target, reduction="sum"))
        correct, count = correct + int((scores.argmax(1) == target).sum()), count + len(target)
    return {"accuracy": 100 * correct / count, "perplexity": math.exp(loss / count)}


def flops(model, example):
    return wb.shapes(model, example).at["", "flops"]


@torch.no_grad()
def speed_up(model, original, inputs, rounds=3):
    """The ratio of the CPU times of a forward pass, taken in turns."""

    def seconds(each):
        start = process_time()
        each(**inputs)
        return process_time() - start

    return median(seconds(original) / seconds(model) for _ in range(rounds))


def pruned(task, shares):
    """The model at each share of its FLOPs. As in the dialog, they share one calibration."""
    loader, cache = DataLoader(task.calibration, batch_size=None), PruningCache()
    bench = wb.Workbench(copy.deepcopy(task.model), task.example, data=loader)
    for keep in shares:
        plan = bench._session.plan(Prune(None, keep, "flops", cache))
        with tentatively():
            plan.perform()
            model = copy.deepcopy(bench.model)
        yield model


def for_peer(task):
    """A copy with the gradients that Taylor importance needs. The peer knows no Conv1D."""
    model = copy.deepcopy(task.model)
    for path, module in list(model.named_modules()):
        if isinstance(module, hf.Conv1D):
            linear = nn.Linear(module.nx, module.nf)
            linear.load_state_dict({"weight": module.weight.T, "bias": module.bias})
            model.set_submodule(path, linear)
    for inputs, target in task.calibration:
        F.cross_entropy(logits(model, inputs), target.flatten()).backward()
    return model


def peer_settings(task):
    """Each scope, with L2 magnitude or Taylor importance, cut evenly or by a global ranking."""
    importances = tp.importance.GroupMagnitudeImportance, tp.importance.GroupTaylorImportance
    return product(task.scopes, importances, (False, True))


def peer_prune(task, source, setting, ratio):
    scope, importance, is_global = setting
    model = copy.deepcopy(source)
    for new, old in zip(model.parameters(), source.parameters(), strict=True):
        new.grad = old.grad
    chosen, heads = task.scopes[scope](model), named("q_lin", "k_lin", "v_lin")(model)
    layers = (m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d | nn.Embedding))
    tp.pruner.BasePruner(
        model,
        task.example,
        importance(),
        global_pruning=is_global,
        isomorphic=is_global,
        pruning_ratio=ratio,
        ignored_layers=[layer for layer in layers if layer not in chosen],
        num_heads={layer: 12 for layer in heads if layer in chosen},
        prune_num_heads=True,
        prune_head_dims=False,
        head_pruning_ratio=ratio,
        output_transform=lambda output: getattr(output, "logits", output),
    ).step()
    return model


def peer_at_size(task, source, setting, size):
    """The peer's smallest model with at least `size` FLOPs, of a few that close in on it."""
    low, high, found = (0.0, flops(source, task.example)), None, None
    ratio = 1 - size / low[1]
    for _ in range(5):
        model = peer_prune(task, source, setting, ratio)
        if (own := flops(model, task.example)) < size:
            high = ratio, own
        else:
            low, found = (ratio, own), model if own < 1.1 * size else None
        if size <= own < 1.02 * size or own == flops(source, task.example):
            break
        one, other = (low, high) if high else ((0.0, flops(source, task.example)), low)
        ratio = min(
            low[0] + (low[1] - 1.01 * size) * (other[0] - one[0]) / (one[1] - other[1]), 0.99
        )
    return found


def update_batch_norms(model, batches):
    """The peer repairs nothing, but re-estimating these statistics needs no training."""
    torch.optim.swa_utils.update_bn((inputs["x"] for inputs, _ in batches), model)


def best_of_peer(task, source, size):
    """The setting with the least loss on some of the calibration data, and its model."""
    best = math.inf, None, None
    for setting in peer_settings(task):
        if (model := peer_at_size(task, source, setting, size)) is None:
            continue
        update_batch_norms(model, task.calibration[:2])
        loss = score(model.eval(), task.calibration[-2:])["perplexity"]
        best = min(best, (loss, setting, model), key=lambda found: found[0])
    _, (scope, importance, is_global), model = best
    update_batch_norms(model, task.calibration)
    return model, f"{scope}, {importance.__name__}, {'global' if is_global else 'even'}"


def main():
    tasks = {task.__name__: task for task in (sst2, wikitext, imagenet)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("task", choices=tasks)
    parser.add_argument("path", type=Path)
    parser.add_argument("--keep", type=float, nargs="+", help="shares of the FLOPs")
    settings = parser.parse_args()
    torch.set_num_threads(1)
    task = tasks[settings.task](settings.path)
    whole, timed = flops(task.model.eval(), task.example), task.test[len(task.test) // 2][0]

    def show(name, model, note=""):
        figure, share = score(model, task.test)[task.metric], flops(model, task.example) / whole
        speed = f"{speed_up(model, task.model, timed):.2f}× as fast" if note else ""
        print(
            f"{name:14} {share:6.1%} of FLOPs  {task.metric} {figure:7.2f}  {speed}  {note}",
            flush=True,
        )

    show("Original", task.model)
    sizes, start = [], process_time()
    for model in pruned(task, settings.keep or task.keep):
        show("Workbench", model, f"pruned in {process_time() - start:.0f} s")
        sizes, start = [*sizes, flops(model, task.example)], process_time()
    source = for_peer(task)
    for size in sizes:
        show("Torch-Pruning", *best_of_peer(task, source, size))
    print(f"torch {torch.__version__}, Torch-Pruning {tp.__version__}, one thread.")


if __name__ == "__main__":
    main()
