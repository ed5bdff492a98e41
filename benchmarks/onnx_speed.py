"""Forward time of an imported ONNX file, as a ratio to onnx2fx's and onnxruntime's.

pip install onnx2fx
python -m benchmarks.onnx_speed
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter

import onnx2fx
import onnxruntime
import torch
import torchvision
from huggingface_hub import hf_hub_download

import workbench as wb

ROUNDS = 100


def compare(name: str, file: str, *inputs: torch.Tensor) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would otherwise take the cores from whatever is timed next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(file, options)
    feed = {value.name: x.numpy() for value, x in zip(session.get_inputs(), inputs, strict=True)}
    ours, peer = wb.build(wb.load(file)), onnx2fx.convert(file)
    engines: dict[str, Callable[[], object]] = {
        "workbench": lambda: ours(*inputs),
        "onnx2fx": lambda: peer(*inputs),
        "onnxruntime": lambda: session.run(None, feed),
    }
    times: dict[str, list[float]] = {engine: [] for engine in engines}
    with torch.no_grad():
        for _ in range(ROUNDS):
            for engine, run in engines.items():
                start = perf_counter()
                run()
                times[engine].append(perf_counter() - start)
    own, fx, runtime = (median(each[5:]) for each in times.values())
    print(f"{name}: {1e3 * own:.1f} ms, {own / fx:.2f}× onnx2fx, {own / runtime:.2f}× onnxruntime")


if __name__ == "__main__":
    minilm = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    for shape in ((1, 16), (8, 64)):
        ids = torch.randint(1000, 20000, shape)
        compare(f"MiniLM, {shape}", minilm, ids, torch.ones_like(ids), torch.zeros_like(ids))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "resnet.onnx"
        wb.save(torchvision.models.resnet18(), file, example=torch.randn(2, 3, 224, 224))
        for size in (1, 8):
            compare(f"ResNet-18, batch {size}", str(file), torch.randn(size, 3, 224, 224))
