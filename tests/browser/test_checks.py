"""Diagnosis and the checks, as they look in a notebook."""

import re

from playwright.sync_api import expect

SOURCE = """
import torch, workbench as wb
x = torch.randn(256, 4)
rows = [(1, "linear", "fc", "4, 16"), (1, "tanh", "act"), (1, "linear", "head", "16, 2")]
rows.append((1, "softmax", "squash", "1"))
bench = wb.Workbench([(0, "sequential"), *rows], data=(x, (x[:, 0] > 0).long()))
bench.model.act.register_full_backward_hook(lambda _, gradients, __: (1.03 * gradients[0],))
bench
"""


def test_diagnose_try_apply_undo_and_check(lab):
    lab.open_new(SOURCE, name="checks.ipynb")
    lab.run_cells(0)
    bench = lab.bench()
    bench.click("Findings")
    expect(bench.overview.locator(".wb-chart")).to_be_hidden()
    bench.click("Diagnose")
    badge = bench.cell("squash", "options").locator(".wb-badge")
    expect(badge).to_contain_text("softmax_twice")

    bench.click("Activations")
    badge.click()
    bench.click("Try fix")
    expect(bench.screen.locator(".wb-finding .scatterlayer .trace")).to_have_count(2)
    assert lab.serious_faults(".wb-screen") == []
    bench.screen.get_by_title("Train one step").click()
    expect(bench.screen.locator(".wb-progress")).to_contain_text("1 of")
    bench.cell("fc", "name").click()
    bench.click("Findings")
    expect(bench.overview).to_contain_text("changed the model since")
    bench.screen.get_by_role("button", name="Apply").dblclick()
    expect(bench.overview).to_contain_text("nothing wrong")
    bench.expect_column("name", ["", "fc", "act", "head"])
    bench.screen.get_by_title("Undo").click()
    bench.expect_column("name", ["", "fc", "act", "head", "squash"])

    bench.click("Check gradients")
    expect(bench.row("act")).to_have_class(re.compile("wb-problem"))
    expect(bench.row("fc")).to_have_class(re.compile("wb-passed"))
    expect(bench.overview).to_contain_text("3% off")
    assert lab.serious_faults(".wb-screen") == []
    bench.click("Check parity")
    expect(bench.row("act")).to_have_class(re.compile("wb-passed"))
