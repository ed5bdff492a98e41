"""The same random draws each time, whichever generator a model or its data uses."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from workbench.engine.sandbox import random_state


@contextmanager
def seeded(seed: int, devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """The generators are left as they were. `torch.manual_seed` would reach every GPU's."""
    devices = [device for device in devices if device.type not in ("cpu", "meta")]
    rewind = random_state(devices)
    torch.default_generator.manual_seed(seed)
    for device in devices:
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        rewind()
