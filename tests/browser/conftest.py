"""A real JupyterLab on loopback, and a headless Chromium to drive it."""

import os
import shutil

import pytest

from tests.browser.server import serving

SHARED = "shared.ipynb"
SOURCE = """
import torch, workbench as wb
bench = wb.Workbench([
    (0, "sequential"),
    (1, "sequential", "body"),
    (2, "conv2d", "conv", "1, 4, 3"),
    (2, "relu", "act"),
    (1, "flatten", "flat"),
    (1, "linear", "head", "144, 10"),
], torch.randn(2, 1, 8, 8))
"""
NAMES = ["", "body", "conv", "act", "flat", "head"]
RESET = """
screen, session = bench._screen, bench._session
session.listeners.clear()
while session.history.undoable:
    bench.undo()
session.listeners.append(screen._changed)
session.snapshot = None
screen._toolbar.filter.value, screen._toolbar.figures.value = "", "shapes"
screen._select([])
screen._refresh(bench.shapes)
screen._status.say("")
"""


def unavailable(reason):
    if os.environ.get("CI"):
        pytest.fail(f"CI must run the browser tests, but {reason}.")
    pytest.skip(reason)


@pytest.fixture(scope="session")
def browser():
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        unavailable("Playwright is not installed")
    with sync_playwright() as playwright:
        names = [
            "chromium",
            "chromium-browser",
            "google-chrome",
            playwright.chromium.executable_path,
        ]
        names = [os.environ["CHROMIUM"]] if "CHROMIUM" in os.environ else names
        path = next(filter(None, map(shutil.which, names)), None)
        if path is None:
            unavailable("no Chromium was found on PATH or in $CHROMIUM")
        browser = playwright.chromium.launch(executable_path=path)
        yield browser
        browser.close()


@pytest.fixture(scope="session")
def server(browser, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("jupyter")) as about:
        yield about


@pytest.fixture(scope="session")
def lab(browser, server):
    from tests.browser.lab import Lab

    context = browser.new_context(
        viewport={"width": 1400, "height": 1000}, permissions=["clipboard-read", "clipboard-write"]
    )
    lab = Lab(context.new_page(), server)
    yield lab
    lab.page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
    context.close()
    assert lab.outside_requests == []


@pytest.fixture
def bench(lab):
    """A new view of one shared screen, with all edits undone. A new screen would take seconds."""
    if not lab.page.url.endswith(SHARED):
        lab.open_new(SOURCE, "bench", name=SHARED)
        lab.run_cells(0)
    else:
        lab.python(run=RESET)
    lab.run_cells(1)
    bench = lab.bench()
    bench.expect_column("name", NAMES)
    return bench
