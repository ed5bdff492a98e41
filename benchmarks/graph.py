"""The time from a click on the Graph tab to the frame that shows the graph, in a real JupyterLab.

Run `python -m benchmarks.graph`. Each click is the first on a new Workbench, so it includes the
pass that finds the dataflow. Each figure is a median.
"""

import shutil
import tempfile
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright

from tests.browser.lab import Lab
from tests.browser.server import serving

SETUP = """
import torch, workbench as wb
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.ln_2 = nn.LayerNorm(16)
        self.mlp = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16), nn.Dropout())

    def forward(self, x):
        q, k, v = self.qkv(self.ln_1(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        y = (q @ k.mT / 8**0.5).softmax(-1) @ v
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln_2(x))

def transformer():
    return nn.Sequential(*(Block() for _ in range(100)))

def irregular():
    pairs = ((nn.Linear(16 + at, 17 + at), nn.ReLU()) for at in range(500))
    return nn.Sequential(*(layer for pair in pairs for layer in pair))

def too_large():
    return nn.Sequential(*(nn.ReLU() for _ in range(5000)))
"""
# By the function that makes it, what a model is and how often it is timed.
MODELS = {
    "transformer": ("1,001 rows in 100 blocks", 3),
    "irregular": ("1,001 rows without a repeat", 3),
    "too_large": ("5,001 rows, refused", 1),
}
TIMER = """screen => {
    window.took = new Promise(resolve => {
        let start;
        screen.addEventListener("click", e => start = e.timeStamp, {capture: true, once: true});
        const observer = new MutationObserver(() => {
            if (!screen.querySelector(".wb-node, .wb-graph-note:not(:empty)")) return;
            observer.disconnect();
            requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - start)));
        });
        observer.observe(screen, {childList: true, subtree: true});
    });
}"""


def first_click(lab, name):
    """Its milliseconds, and the number of boxes that it drew."""
    lab.python(run=f"bench = wb.Workbench({name}(), torch.randn(2, 5, 16))")
    lab.run_cells(1)
    bench = lab.bench()
    lab.wait_for_kernel()
    lab.page.wait_for_timeout(1500)  # The grid and the charts are still drawing.
    bench.screen.evaluate(TIMER)
    bench.screen.locator(".wb-tab-bar").get_by_text("Graph", exact=True).click()
    took, boxes = lab.page.evaluate("window.took"), bench.screen.locator(".wb-node").count()
    lab.python(run="bench.close()")
    return took, boxes


def main():
    with (
        tempfile.TemporaryDirectory() as home,
        serving(Path(home)) as server,
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        lab = Lab(browser.new_page(viewport={"width": 1400, "height": 1200}), server)
        lab.open_new("", "bench", name="graph.ipynb")
        lab.python(run=SETUP)
        for name, (about, rounds) in MODELS.items():
            times, boxes = zip(*(first_click(lab, name) for _ in range(rounds)), strict=True)
            print(f"{about:30}{median(times):5.0f} ms (target 1,000), {boxes[0]:,} boxes")


if __name__ == "__main__":
    main()
