"""How far dynamically quantised MiniLM is from onnxruntime, and that from itself unoptimised.

python -m benchmarks.onnx_quantised
"""

import onnxruntime
import torch
from huggingface_hub import hf_hub_download

import workbench as wb

INPUTS = 200


def session(file: str, level: onnxruntime.GraphOptimizationLevel) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = 1, level
    return onnxruntime.InferenceSession(file, options)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    levels, ours = onnxruntime.GraphOptimizationLevel, wb.build(wb.load(file))
    usual, plain = session(file, levels.ORT_ENABLE_ALL), session(file, levels.ORT_DISABLE_ALL)
    errors: dict[str, list[float]] = {"Workbench": [], "onnxruntime, unoptimised": []}
    for ids in torch.randint(1000, 20000, (INPUTS, 1, 16)):
        inputs = ids, torch.ones_like(ids), torch.zeros_like(ids)
        feed = {value.name: x.numpy() for value, x in zip(usual.get_inputs(), inputs, strict=True)}
        expected, other = (torch.from_numpy(each.run(None, feed)[0]) for each in (usual, plain))
        with torch.no_grad():
            for found, output in zip(errors.values(), (ours(*inputs), other), strict=True):
                found.append(float((output - expected).norm() / expected.norm()))
    for name, found in errors.items():
        count = sum(error > 1e-5 for error in found)
        print(f"{name}: {count} of {INPUTS} differ, by at most {max(found):.1%} in norm")
