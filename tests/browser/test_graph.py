"""The Graph tab beside the grid."""

from xml.etree import ElementTree

from playwright.sync_api import expect

SOURCE = """
import torch, workbench as wb
from collections import OrderedDict
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())

parts = {"body": nn.Sequential(*(Block() for _ in range(3))), "<b>$x$&": nn.Linear(4, 2)}
bench = wb.Workbench(nn.Sequential(OrderedDict(parts)), torch.randn(5, 4))
bench
"""


def test_it_follows_the_grid_and_leads_it(lab):
    lab.open_new(SOURCE, name="graph.ipynb")
    lab.run_cells(0)
    bench = lab.bench()
    last = bench.cell("<b>$x$&", "name")
    last.click()
    bench.screen.get_by_role("tab", name="Graph").click()
    graph = bench.screen.locator(".wb-graph")
    selected, badge = graph.locator(".wb-selected"), graph.locator(".wb-count text")
    expect(badge).to_have_text("×3")
    grid = bench.screen.locator(".wb-grid-body").bounding_box()
    assert last.bounding_box()["y"] < grid["y"] + grid["height"] - 10  # The grid has shrunk.
    expect(graph.locator(".wb-shape", has_text="5×8")).to_have_count(1)

    graph.locator('[data-path="body.0:add"]').click()
    expect(bench.inspector).to_contain_text("x + self.down")
    expect(bench.screen.locator(".ag-row-selected")).to_contain_text("add")
    bench.press("ArrowUp")
    expect(bench.screen.locator('.ag-row-selected [col-id="name"]')).to_have_text("down")
    bench.cell("up", "name").first.click()
    expect(selected).to_have_attribute("data-path", "body.0.up")

    bench.cell("body", "name").click()
    bench.press("Space")
    expect(badge).to_have_count(0)
    graph.locator('[data-path="body"] .wb-toggle').click()
    expect(bench.row("0")).to_be_visible()
    badge.click()
    expect(graph.locator('[data-path$=":add"]')).to_have_count(3)

    graph.get_by_label("Colour by").select_option("Gradient norm")
    expect(graph.locator(".wb-legend")).to_have_text("Press Run batch.")
    bench.run_batch()
    expect(graph.locator('.wb-painted[data-path="body.2:tanh"]')).to_be_visible()
    assert lab.serious_faults(".wb-graph") == []

    with lab.page.expect_download() as download:
        graph.get_by_role("button", name="Export as SVG").click()
    file = ElementTree.parse(download.value.path())
    texts = {each.text: each for each in file.iter("{http://www.w3.org/2000/svg}text")}
    assert {"<b>$x$&", "Gradient norm", "5×8"} <= texts.keys()
    assert texts["<b>$x$&"].get("text-anchor") == "middle"

    # Of many boxes, only those in sight are drawn, and all are exported.
    chain = "[nn.Linear(2 + at, 3 + at) for at in range(220)]"
    lab.python(run=f"bench.insert(nn.Sequential(*{chain}), name='chain')")
    end = graph.locator('[data-path="chain.219"]')
    bench.screen.get_by_placeholder("Filter").fill("chain.0")
    bench.cell("0", "name").last.click()
    expect(end).to_be_attached()
    expect(end).to_be_hidden()
    with lab.page.expect_download() as download:
        graph.get_by_role("button", name="Export as SVG").click()
    assert not ElementTree.parse(download.value.path()).findall(".//*[@display]")
    graph.get_by_role("button", name="Fit").click()
    expect(end).to_be_visible()
