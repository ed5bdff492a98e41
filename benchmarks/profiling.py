"""How close `wb.profile` and its predictions come to plain PyTorch, and how long they take.

Run `python -m benchmarks.profiling` from the checkout. It needs about 6 GB of memory.
"""

from statistics import median
from time import perf_counter

import pandas as pd
import torch
import torchvision
import transformers as hf
from peft import LoraConfig, get_peft_model

import workbench as wb
from tests.support.costs import allocator_peak, plain_loss, saved_bytes
from workbench.model import progress


def tokens(batch, length):
    ids = torch.randint(1000, (batch, length))
    return {"input_ids": ids, "labels": ids.clone()}


def small_llama():
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_attention_heads=4, vocab_size=4000))


def checkpointed():
    model = small_llama()
    model.gradient_checkpointing_enable()
    return model


MODELS = {
    "ResNet-50": lambda: (torchvision.models.resnet50(), torch.randn(2, 3, 160, 160)),
    "GPT-2": lambda: (hf.GPT2LMHeadModel(hf.GPT2Config()), tokens(1, 64)),
    "Small Llama": lambda: (small_llama(), tokens(4, 128)),
    "Checkpointed": lambda: (checkpointed(), tokens(4, 128)),
}


def plain_seconds(model, example, repeats):
    found = []
    for _ in range(repeats):
        model.zero_grad()
        start = perf_counter()
        loss = plain_loss(model, example)
        middle = perf_counter()
        loss.backward()
        found.append((middle - start, perf_counter() - middle))
    model.zero_grad()
    return found


def least_share_of_children(profile, paths):
    """Among rows that take a hundredth of the time, the least that their children add up to."""
    seconds = profile["forward"] + profile["backward"]
    parents = [p.rpartition(":" if ":" in p else ".")[0] for p in profile.index[1:]]
    sums = seconds[1:].groupby(parents).sum()
    large = [path for path in paths if path in sums and seconds[path] > seconds[""] / 100]
    return (sums[large] / seconds[large]).min()


def compare(model, example):
    """Each figure as a share of the reference, and the seconds that the profile took."""
    before = plain_seconds(model, example, 3)[1:]
    start = perf_counter()
    profile = wb.profile(model, example, optimizer="adamw")
    seconds = perf_counter() - start
    forward, backward = map(median, zip(*before, *plain_seconds(model, example, 2), strict=True))
    root, peak = profile.loc[""], allocator_peak(model, example, torch.optim.AdamW)
    # No batch fits in a kilobyte, so this makes one prediction.
    predicted = wb.will_fit(model, example, "1 kB", device="cpu").peak
    return {
        "forward": root["forward"] / forward,
        "backward": root["backward"] / backward,
        "children": least_share_of_children(profile, dict(model.named_modules())),
        "saved": root["saved"] / saved_bytes(model, example),
        "peak": root["peak"] / peak,
        "predicted": predicted / peak,
        "seconds": seconds,
    }


@progress.bar(False)
def main():
    hf.logging.set_verbosity_error()
    found = {name: compare(*make()) for name, make in MODELS.items()}
    print(pd.DataFrame(found).T.round(3))

    with torch.device("meta"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig()).to(torch.bfloat16)
    for name in ("Llama 7B", "With LoRA"):
        start = perf_counter()
        answer = wb.will_fit(model, tokens(4, 512), "24 GB")
        print(f"\n{name}, in {perf_counter() - start:.1f} s. {answer}")
        model = get_peft_model(model, LoraConfig()) if name == "Llama 7B" else model


if __name__ == "__main__":
    main()
