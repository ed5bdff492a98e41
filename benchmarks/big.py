"""The memory that big models take: a 7B Llama on the meta device, and one with 1.1 GB of weights.

Run `python benchmarks/big.py`, on Linux. Each step's figure is by how much the resident memory
peaked above where it stood, beside the same for plain PyTorch where that has a like step.
"""

import copy
import ctypes
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import workbench as wb

TARGET = 2e9
MLP = "model.layers.3.mlp.up_proj"
IDS = torch.zeros(1, 128, dtype=torch.long)


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def step(name):
    ctypes.CDLL(None).malloc_trim(0)  # Else it could reuse what an earlier step has freed.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = status("VmRSS"), perf_counter()
    yield
    peak, took = status("VmHWM"), perf_counter() - start
    print(f"  {name:44}{took:6.2f} s {(peak - before) / 1e6:+7.0f} MB, to {peak / 1e6:6.0f} MB")


def weights(model):
    return sum(p.numel() * p.itemsize for p in model.parameters())


def on_meta():
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig())
    print(f"{model.num_parameters():,} parameters on meta; the target is {TARGET / 1e6:.0f} MB")
    with step("open, with shapes"):
        bench = wb.Workbench(model, IDS)
        assert bench.shapes.at["lm_head", "output"] == (1, 128, 32000)
    with step("display"):
        bench._repr_mimebundle_()
    with step("widen one MLP, with shapes"):
        bench.set(MLP, out_features=12288)
        assert bench.shapes.at[MLP.replace("up", "gate"), "output"] == (1, 128, 12288)
    with step("widen the residual stream, with shapes"):
        bench.set("model.embed_tokens", embedding_dim=5120)
        assert bench.shapes.at["model.norm", "output"] == (1, 128, 5120)


def with_weights(file):
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=16, **sizes)).eval()
    print(f"{weights(model) / 1e6:.0f} MB of weights")
    with step("copy.deepcopy (the peer)"):
        copy.deepcopy(model)
    with step("wb.table"):
        wb.table(model)
    with step("open, with shapes"):
        bench = wb.Workbench(model, IDS)
        assert bench.problems.empty
    with step(f"widen an MLP of {weights(model.model.layers[3].mlp) / 1e6:.0f} MB"):
        bench.set(MLP, out_features=3072)
    with step("remove a layer"):
        bench.remove("model.layers.15")
    with step("wb.save"):
        wb.save(model, file)
    with step("wb.load"):
        wb.load(file, trust=["transformers"])
    with step("a plain pass of 1,024 tokens (the peer)"):
        model(IDS.repeat(8, 1)).logits.sum().backward()
    model.zero_grad()
    for budget in (2e9, 1e8):
        with step(f"wb.capture of the same, budget={budget:.0e}"):
            left_out = wb.capture(model, IDS.repeat(8, 1), budget=budget).left_out
        print(f"    {len(left_out)} rows left out")


if __name__ == "__main__":
    on_meta()
    with tempfile.TemporaryDirectory() as folder:
        with_weights(Path(folder, "llama.safetensors"))
