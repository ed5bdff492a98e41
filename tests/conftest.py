from importlib.util import find_spec

import pytest
import torch

from tests.support.view import View

if find_spec("hypothesis"):  # The CUDA tests also run where only torch, pandas and pytest are.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
    settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def show():
    views = []
    yield lambda *args, **settings: views.append(View(*args, **settings)) or views[-1]
    for view in views:
        view.bench.close()
