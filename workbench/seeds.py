"""Seeds, saves and restores the global random generators of Python, NumPy and torch."""

import random
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch


def random_state(devices: Iterable[torch.device] = ()) -> Callable[[], None]:
    """Save the global generators' states, and return a function that restores them.

    These are Python's, NumPy's, and torch's for the CPU and the given devices.
    """
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    cpu = torch.get_rng_state()
    others = [
        (backend := torch.get_device_module(device), backend.get_rng_state(device), device)
        for device in devices
        if device.type not in ("cpu", "meta")
    ]

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        for backend, state, device in others:
            backend.set_rng_state(state, device)

    return restore


@contextmanager
def keep_random_state(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Restore the generators' states after a `with` block."""
    restore = random_state(devices)
    try:
        yield
    finally:
        restore()


def seed_generators(seed: int, devices: Iterable[torch.device] = ()) -> None:
    """Seed Python's and NumPy's generators, and torch's for the CPU and the given devices.

    `torch.manual_seed` would seed every GPU, and takes as long as a small training step.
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
    """Seed the generators for a `with` block, and restore their states afterwards."""
    with keep_random_state(devices):
        seed_generators(seed, devices)
        yield


def watch_draws() -> Callable[[], bool]:
    """A function that tells whether torch has drawn a random number on the CPU since."""
    start = torch.get_rng_state()
    return lambda: not torch.equal(start, torch.get_rng_state())
