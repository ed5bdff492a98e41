"""Datasets over the plain lists and dicts that users hold their data in."""

from collections.abc import Mapping
from typing import Any, cast

from torch import Tensor
from torch.utils.data import DataLoader, Dataset


class DetectionDataset(Dataset[Any]):
    """Images, each with a dict of annotations."""

    def __init__(self, images: Any, targets: Any) -> None:
        self._images, self._targets = images, targets

    def __len__(self) -> int:
        return len(self._targets)

    def __getitem__(self, index: int) -> Any:
        return self._images[index], self._targets[index]


class ColumnDataset(Dataset[Any]):
    """A dict whose entries in `lengths` have an item for each sample. The others are settings."""

    def __init__(self, columns: Mapping[str, Any], lengths: Mapping[str, int]) -> None:
        self._columns, self._lengths = columns, lengths

    def __len__(self) -> int:
        return max(self._lengths.values())

    def __getitems__(self, indices: list[int]) -> dict[str, Any]:
        batch = dict(self._columns)
        for name in self._lengths:
            whole = batch[name]
            batch[name] = (
                whole[indices] if isinstance(whole, Tensor) else [whole[i] for i in indices]
            )
        return batch


def from_dicts(data: Any) -> Dataset[Any] | DataLoader[Any] | None:
    """A list of dicts with the same keys, as batches or as samples. None for any other data."""
    if not (isinstance(data, list) and data and all(isinstance(item, Mapping) for item in data)):
        return None
    if any(item.keys() != data[0].keys() for item in data):  # Such as inputs and targets.
        return None
    tensors = [value for value in data[0].values() if isinstance(value, Tensor)]
    # A sample's label has no axis, or its entries have only the one of their tokens.
    lengths = {tensor.shape[:1] for tensor in tensors}
    are_batches = len(lengths) == 1 and any(tensor.ndim > 1 for tensor in tensors)
    dataset = cast(Dataset[Any], data)
    return DataLoader(dataset, batch_size=None) if are_batches else dataset
