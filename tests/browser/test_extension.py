from playwright.sync_api import expect

from tests.browser.lab import Bench

WAIT_IN_A_CELL = """() => {
    const { content, model } = jupyterapp.shell.currentWidget;
    const source = "import os, time\\nwhile not os.path.exists('go'): time.sleep(0.05)";
    model.sharedModel.addCell({ cell_type: "code", source });
    content.activeCellIndex = model.cells.length - 1;
}"""


def test_the_launcher_card_opens_a_starter_notebook_whose_bench_opens_in_a_tab(lab):
    lab.visit()

    lab.page.locator(".jp-LauncherCard", has_text="Workbench").click()

    lab.page.wait_for_selector(".wb-screen .ag-row")
    expect(lab.bench().cell("head", "output")).to_have_text("8×10")
    assert lab.python("len(bench.model)") == 5

    notebook = lab.page.locator(".jp-NotebookPanel")
    in_cell = Bench(notebook.locator(".wb-screen"))
    in_cell.click("Open in a tab")
    tab = lab.view()
    tab.type("act", "module", "gelu")
    expect(in_cell.cell("act", "module")).to_have_text("gelu")
    expect(tab.screen.get_by_role("button", name="Open in a tab")).to_have_count(0)
    lab.command("application:close")
    in_cell.type("act", "module", "elu")
    in_cell.click("Open in a tab")
    expect(tab.cell("act", "module")).to_have_text("elu")

    lab.python(run="del bench", as_cell=True)  # From now on, only its screen leads to it.
    expect(tab.notice).to_contain_text("no model called bench")
    in_cell.type("act", "module", "tanh")
    expect(in_cell.status).to_contain_text("with tanh")
    lab.page.evaluate(WAIT_IN_A_CELL)
    lab.start_command("notebook:run-cell")
    expect(notebook.locator(".jp-InputPrompt").last).to_contain_text("*")
    in_cell.click("Open in a tab")
    expect(lab.page.locator(".wb-KernelView:visible .ag-row")).to_contain_text(["tanh"])
    (lab.root / "go").touch()
    expect(tab.cell("act", "module")).to_have_text("tanh")
    lab.reload()
    tabs = lab.page.locator("#jp-main-dock-panel .lm-TabBar-tab", has_text="bench")
    expect(tabs).to_have_count(2)
    tabs.filter(has_text="Workbench").click()
    expect(lab.view().cell("act", "module")).to_have_text("tanh")
    lab.start_command("kernelmenu:restart")
    lab.answer("Restart Kernel?", "Restart")
    expect(lab.page.locator(".wb-KernelView:visible")).to_contain_text("Run its cell again")
