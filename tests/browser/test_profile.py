"""The Profile button and its tab, as they look in a notebook."""

from playwright.sync_api import expect

SOURCE = """
import torch, workbench as wb
rows = [(1, "linear", "fc", "4, 16"), (1, "relu", "act"), (1, "linear", "head", "16, 2")]
wb.Workbench([(0, "sequential"), *rows], torch.randn(8, 4))
"""


def test_a_profile_has_bars_that_select_rows_and_fades_after_an_edit(lab):
    lab.open_new(SOURCE, name="profile.ipynb")
    lab.run_cells(0)
    bench = lab.bench()
    bench.screen.get_by_title("Measure each row's time and memory").click()
    expect(bench.cell("act", "saved")).to_have_text("512 bytes")
    bench.overview.get_by_label("What the icicle chart divides").select_option(index=3)
    expect(bench.overview).to_contain_text("backward pass: 640 bytes")
    bench.overview.locator(".bartext", has_text="act").click(force=True)
    expect(bench.row("act")).to_have_attribute("aria-selected", "true")
    assert lab.serious_faults(".wb-screen") == []
    bench.type("act", "module", "gelu")
    expect(bench.overview).to_contain_text("Press Profile again.")
