import torch
from torch import nn

from workbench.catalog.registry import has_bias, register

register(
    "linear",
    nn.Linear,
    "linear",
    example={"in_features": 4, "out_features": 3},
    read={"bias": has_bias},
    reads=("in_features", -1),
)
register(
    "embed",
    nn.Embedding,
    "embedding",
    example={"num_embeddings": 10, "embedding_dim": 4},
    input_dtype=torch.int64,
)
