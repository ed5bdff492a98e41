"""A cell edit in a table of 10,000 rows, beside the same in one of 100, in a real JupyterLab.

Run `python -m benchmarks.editing`. An edit is timed from Enter to the frame that shows the kernel's
answer: the typed text, which shows at once, does not count. The two tables take turns.
"""

import shutil
import tempfile
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright

from tests.browser.lab import Lab
from tests.browser.server import serving

SIZES = (100, 10_000)
ROUNDS = 9
SOURCE = """
import torch, workbench as wb
kinds = [("linear", "16, 16"), ("relu", ""), ("dropout", "0.1")]
rows = [(1, kinds[at % 3][0], f"r{{at}}", kinds[at % 3][1]) for at in range({size} - 1)]
wb.Workbench([(0, "sequential"), *rows], torch.randn(8, 16))
"""
# The row, its column, and two texts that take turns in it.
EDITS = {
    "module": ("r4", "module", "gelu", "relu"),
    "option": ("r5", "options", "p=0.2", "p=0.1"),
    "width": ("r3", "options", "16, 24", "16, 16"),
}
TIMER = """screen => {
    const grid = screen.querySelector(".wb-grid");
    window.took = new Promise(resolve => {
        let start;
        document.addEventListener("keydown", e => start = e.timeStamp, {capture: true, once: true});
        const observer = new MutationObserver(() => {
            if (grid.ariaBusy === "true") return;
            observer.disconnect();
            requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - start)));
        });
        observer.observe(grid, {attributeFilter: ["aria-busy"]});
    });
}"""


class Table:
    def __init__(self, browser, server):
        self.page, self.received = browser.new_page(viewport={"width": 1400, "height": 1000}), []
        self.page.on(
            "websocket", lambda s: s.on("framereceived", lambda f: self.received.append(f))
        )
        self.lab = Lab(self.page, server)
        self.lab.visit()

    def open(self, size):
        """A visit shuts all kernels down, so this comes after those of all tables."""
        self.lab.write(SOURCE.format(size=size), name=(name := f"rows{size}.ipynb"))
        self.lab.command("docmanager:open", path=name)
        self.lab.wait_for_kernel()
        self.lab.run_cells(0)
        self.bench = self.lab.bench()

    def edit(self, row, column, text):
        """Its milliseconds, and the bytes that the kernel sent for it."""
        self.bench.cell(row, column).click()
        self.bench.keyboard.type(text)
        self.page.wait_for_timeout(500)
        self.received.clear()
        self.bench.screen.evaluate(TIMER)
        self.bench.press("Enter")
        took = self.page.evaluate("window.took")
        self.page.wait_for_timeout(300)
        assert self.bench.cell(row, column).inner_text() == text
        assert not self.bench.screen.locator(".wb-draft").count()
        return took, sum(map(len, self.received))


def main():
    with (
        tempfile.TemporaryDirectory() as home,
        serving(Path(home)) as server,
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tables = [Table(browser, server) for _ in SIZES]
        for table, size in zip(tables, SIZES, strict=True):
            table.open(size)
        for name, (row, column, *texts) in EDITS.items():
            rounds = [[t.edit(row, column, texts[at % 2]) for t in tables] for at in range(ROUNDS)]
            (small, _), (large, sent) = (
                map(median, zip(*each, strict=True)) for each in zip(*rounds, strict=True)
            )
            print(
                f"{name:7}{small:5.0f} ms at 100 rows,{large:5.0f} ms at 10,000: "
                f"{large / small:.2f}× (target 2×), sending {sent / 1000:.0f} kB"
            )


if __name__ == "__main__":
    main()
