"""The Versions tab, as it looks in a notebook."""

from playwright.sync_api import expect

SOURCE = """
import torch, workbench as wb
rows = [(1, "linear", "fc", "4, 16"), (1, "relu", "act"), (1, "linear", "head", "16, 2")]
bench = wb.Workbench([(0, "sequential"), *rows], torch.randn(8, 4))
bench.set("fc", out_features=32)
bench.model.head.weight.data.fill_(7)
bench
"""


def test_a_trained_model_comes_back_after_undo_and_another_edit(lab):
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
