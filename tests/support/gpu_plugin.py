"""`--device`, which runs only the tests that need a GPU, and the fixtures that those share."""

import os
import sys
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace

import pytest
import torch

from tests.support import simulator
from workbench.model import progress


def pytest_addoption(parser):
    text = "run only the tests that need a GPU, on CUDA or on the simulated one"
    parser.addoption("--device", choices=["cuda", "sim"], help=text)


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: it needs CUDA or the simulated GPU")
    config.addinivalue_line("markers", "simulated: it needs the simulated GPU")
    if config.getoption("device") == "sim":
        simulator.install()
    elif config.getoption("device") and not torch.cuda.is_available():
        raise pytest.UsageError("This machine has no CUDA device. Try --device=sim.")


def pytest_ignore_collect(collection_path, config):
    """The other files may import packages that a machine with a GPU lacks."""
    if not config.getoption("device"):
        return None
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    return all(b"tests.support.devices" not in file.read_bytes() for file in files) or None


def pytest_collection_modifyitems(config, items):
    if config.getoption("device"):
        # The first optimiser would import it later, and each collection of garbage then visit it.
        import_module("torch._dynamo")

    def is_wanted(item):
        if item.get_closest_marker("simulated"):
            return config.getoption("device") == "sim"
        if item.get_closest_marker("gpu"):
            return config.getoption("device") or torch.cuda.is_available()
        return not config.getoption("device")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A mistake fails its test even if the error was caught."""
    simulator.mistakes.clear()
    result = yield
    assert not simulator.mistakes, simulator.mistakes[0]
    return result


@contextmanager
def on_a_bare_machine():
    """Does without tqdm and psutil, which are the only other packages that the engine needs."""
    with pytest.MonkeyPatch.context() as patch, progress.bar(False):
        if not find_spec("psutil"):
            free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            psutil = module_from_spec(ModuleSpec("psutil", None))
            psutil.LINUX, psutil.virtual_memory = False, lambda: SimpleNamespace(available=free)
            patch.setitem(sys.modules, "psutil", psutil)
        yield


@pytest.fixture(autouse=not (find_spec("tqdm") and find_spec("psutil")))
def _bare_machine():
    with on_a_bare_machine():
        yield


@pytest.fixture(
    params=[
        pytest.param(True, id="gpu", marks=pytest.mark.gpu),
        pytest.param(False, id="like-mps", marks=pytest.mark.simulated),
    ]
)
def gpu(request):
    """The last GPU, since code that forgets the index gets the first. Then one without float64."""
    if not request.param:
        return request.getfixturevalue("like_mps")
    kind = torch.accelerator.current_accelerator().type
    return torch.device(kind, torch.accelerator.device_count() - 1)


@pytest.fixture
def like_mps(monkeypatch):
    """A simulated GPU that has no float64, as Apple's has none."""
    monkeypatch.setattr("workbench.catalog.dtypes._WITHOUT_FLOAT64", {"sim"})
    with simulator.configured(has_float64=False):
        yield torch.device("sim:1")
