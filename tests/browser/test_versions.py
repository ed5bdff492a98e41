"""The Versions tab, as it looks in a notebook."""

from playwright.sync_api import expect

SOURCE = """
import time, torch, workbench as wb
rows = [(1, "linear", "fc", "4, 16"), (1, "relu", "act"), (1, "linear", "head", "16, 2")]
bench = wb.Workbench([(0, "sequential"), *rows], torch.randn(8, 4))
bench.set("fc", out_features=32)
bench.model.head.weight.data.fill_(7)
bench
"""
DATA = "bench.data = torch.randn(64, 4), torch.arange(64) % 2"


def test_a_trained_model_comes_back_and_versions_are_evaluated(lab):
    lab.open_new(SOURCE, name="versions.ipynb")
    lab.run_cells(0)
    bench = lab.bench()
    bench.screen.get_by_title("Undo").click()
    expect(bench.screen).to_contain_text("is saved as version")
    bench.type("act", "module", "gelu")
    bench.click("Versions")
    versions = bench.overview.get_by_role("listbox")
    versions.select_option(label=versions.locator("option", has_text="★").first.text_content())
    assert lab.serious_faults(".wb-screen") == []
    bench.click("Restore")

    expect(bench.cell("act", "module")).to_have_text("relu")
    assert lab.python("bench.model.head.weight.mean().item()") == 7

    lab.python(run=DATA, as_cell=True)
    bench.click("Evaluate")
    expect(bench.status).to_contain_text("64 samples: loss")
    bench.click("Prune")
    expect(bench.screen.locator(".wb-prune-dialog table")).to_contain_text("fc")
    assert lab.serious_faults(".wb-screen") == []
    bench.click("Apply")
    expect(bench.status).to_contain_text("Pruned to")
    bench.click("Evaluate")
    points = bench.overview.locator(".wb-versions .scatterlayer .point")
    expect(points).to_have_count(2)
    points.first.click(force=True)
    expect(bench.cell("fc", "options")).to_have_text("4, 32")

    lab.python(run="bench.loss = lambda output, y: time.sleep(60)", as_cell=True)
    bench.click("Evaluate")
    bench.screen.locator(".wb-task").get_by_role("button", name="Stop").click()
    expect(bench.status).to_contain_text("Stopped.")
