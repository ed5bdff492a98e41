"""The side panel, JupyterLab's commands, and the finish of all views."""

import pytest
from playwright.sync_api import expect

from tests.browser.lab import Lab

NAME = "<img src=x onerror=hacked=1>"
MODELS = f"""
import collections, torch
parts = {{{NAME!r}: torch.nn.Linear(4, 300), "act": torch.nn.Tanh()}}
net = torch.nn.Sequential(collections.OrderedDict(parts))
odd = type({NAME!r}, (torch.nn.Module,), {{}})()
x = torch.randn(5, 4)
pair = x, torch.arange(5)
"""
TRACES = "sorted(globals()), len(In), get_ipython().execution_count"


def run_from_palette(lab, label):
    lab.page.keyboard.press("Control+Shift+c")
    lab.page.locator(".lm-CommandPalette-input").fill(label)
    lab.page.locator(".lm-CommandPalette-item.lm-mod-active", has_text=label).click()


def test_a_notebooks_model_is_one_click_away_and_leaves_no_trace(lab):
    lab.open_new("1", MODELS, name="models.ipynb", kernel="fresh")
    lab.command("workbench:show-models")
    panel = lab.page.locator(".wb-Models")
    lab.run_cells(0)
    expect(panel).to_contain_text("No models yet")
    assert not lab.python("{'torch', 'workbench'} & __import__('sys').modules.keys() != set()")
    lab.run_cells(1)
    expect(panel.get_by_role("button")).to_have_text(
        ["netSequential1.5K parameters · cpu", f"odd{NAME}0 parameters"]
    )
    before = lab.python(TRACES)

    panel.get_by_role("button", name="net").click()
    view = lab.view()
    view.screen.get_by_label("input").fill("x")
    view.press("Enter")
    expect(view.cell("act", "output")).to_have_text("5×300")
    view.run_batch()
    view.cell(NAME, "name").click()
    expect(view.inspector).to_contain_text(NAME)
    view.overview.locator(".scatterlayer .point").first.hover(force=True)
    expect(view.overview.locator(".hoverlayer")).to_contain_text(NAME[-12:])
    for theme in ("Dark", "Light"):
        lab.theme(theme)
        assert lab.serious_faults(".wb-full, .wb-Models") == []
    expect(view.screen.get_by_role("treegrid").get_by_role("row", level=2)).to_have_count(2)

    view.cell("act", "name").click()
    run_from_palette(lab, "Duplicate Rows")
    expect(view.screen.locator(".ag-row")).to_have_count(4)
    view.press("Control+k")
    view.keyboard.type("randomly zero")
    expect(view.screen.locator(".wb-palette-about")).to_contain_text("inplace")
    assert lab.serious_faults(".wb-palette") == []
    view.screen.get_by_role("option", name="drop Dropout").click()
    expect(view.status).to_contain_text("Inserted drop")
    view.type(NAME, "options", "4, 600")
    expect(panel).to_contain_text("3K parameters")
    view.screen.get_by_label("data", exact=True).select_option(label="pair")
    view.screen.locator(".wb-step").click()
    expect(view.screen.locator(".wb-is-training")).to_be_visible()
    lab.command("application:close")
    lab.answer("Stop the training?", "Stop and close")
    panel.get_by_role("button", name="net").click()
    expect(view.cell("act", "output")).to_have_text("5×600")
    expect(view.screen.locator(".wb-progress")).to_contain_text("Stopped")
    view.cell("act", "name").click()
    view.press("Control+z")
    expect(panel).to_contain_text("1.5K parameters")
    run_from_palette(lab, "Insert Edits as a Cell")
    cell = lab.page.locator(".jp-Cell.jp-mod-active")
    expect(cell).to_contain_text("bench = wb.Workbench(net, x)")
    assert lab.python(TRACES) == before
    assert lab.python("[type(row).__name__ for row in net][1:]") == ["Tanh", "Tanh", "Dropout"]

    lab.run_cells(1)
    expect(view.screen.locator(".ag-row")).to_have_count(3)
    lab.run_cells(2)
    expect(view.screen.locator(".ag-row")).to_have_count(5)
    view.cell("act", "name").click()
    run_from_palette(lab, "Export Model to Python")
    expect(lab.page.locator(".jp-FileEditor")).to_contain_text("def build()")
    scope = {}
    exec((lab.root / "models_model.py").read_text(), scope)
    assert next(scope["build"]().named_children())[0] == NAME
    assert lab.page.evaluate("window.hacked") is None


@pytest.fixture
def notebook_7(lab):
    """A second tab on the same server."""
    lab.visit()
    with lab.page.context.new_page() as page:
        yield Lab(page, lab.server)


def test_the_widget_works_in_notebook_7(notebook_7):
    lab = notebook_7
    lab.write(MODELS + "import workbench as wb\nwb.Workbench(net, x)", name="seven.ipynb")
    lab.page.goto(lab.url("notebooks/seven.ipynb"))
    lab.wait_for_app()
    lab.wait_for_kernel()
    lab.run_cells(0)
    bench = lab.bench()
    bench.type("act", "module", "relu")
    bench.run_batch()
    expect(bench.overview.locator(".scatterlayer .trace").first.locator(".point")).to_have_count(3)
    expect(bench.screen.locator(".wb-open-tab")).to_be_hidden()
    assert lab.python("type(net.act).__name__") == "ReLU"
    assert lab.outside_requests == []
