"""The same random draws each time, whichever generator a model or its data uses."""

import random
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from workbench.execution.isolation import random_state


def seed_generators(seed: int, devices: Iterable[torch.device] = ()) -> None:
    """Seed Python's, NumPy's and torch's generators: of torch's, the CPU's and the devices'.

    `torch.manual_seed` would reach every GPU's, and takes as long as a small training step.
    """
    seed = int(seed) % 2**64
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    for device in devices:
        if device.type not in ("cpu", "meta"):
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def seeded(seed: int, devices: Collection[torch.device] = ()) -> Iterator[None]:
    """Seed the generators, and put them back afterwards."""
    rewind = random_state(devices)
    try:
        seed_generators(seed, devices)
        yield
    finally:
        rewind()
