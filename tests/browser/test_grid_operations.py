"""Operations in the grid, from unfolding a row to comparing the edited model with the old one."""

from playwright.sync_api import expect

SOURCE = """
import torch, workbench as wb
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.fc = torch.nn.Linear(4, 3), torch.nn.Linear(4, 4)
    def forward(self, x):
        return self.head((self.fc(x).relu() + x).flatten(1))
bench = wb.Workbench(Net(), torch.randn(2, 4))
bench
"""


def test_an_operation_is_unfolded_inspected_ablated_edited_and_compared(lab):
    lab.open_new(SOURCE, name="operations.ipynb")
    lab.run_cells(0)
    bench = lab.bench()
    bench.cell("", "name").click()
    bench.press("Shift+Space")
    bench.expect_column("name", ["", "fc", ":relu", ":add", "head"])
    bench.press("Control+c")
    copied = lab.page.evaluate("navigator.clipboard.readText()")
    assert [line.split("\t")[2] for line in copied.splitlines()] == ["name", "", "head", "fc"]

    bench.cell("head", "name").click()
    bench.inspector.get_by_role("button", name=":flatten").click()
    expect(bench.row(":flatten")).to_contain_class("ag-row-selected")
    expect(bench.inspector.locator("mark")).to_have_text("(self.fc(x).relu() + x).flatten(1)")
    bench.cell(":relu", "name").click()
    bench.press("x")
    expect(bench.screen.locator(".wb-grid-notice")).to_contain_text("named after torch's")
    bench.press("Control+Delete")
    expect(bench.overview).to_contain_text('bench.ablate(":relu")')

    bench.cell(":relu", "module").click()
    bench.press("Shift+ArrowDown", "Insert")
    bench.keyboard.type("tanh\n")
    bench.expect_column("module", ["Net", "linear", "relu", "tanh", "add", "tanh", "linear"])
    bench.press("Control+z")
    bench.type(":relu", "module", "gelu")
    expect(bench.row("relu")).to_contain_class("ag-row-selected")
    bench.screen.get_by_role("tab", name="Compare").click()
    bench.click("Compare with")
    expect(bench.cell("relu", "status")).to_have_text("≠ differs")
    expect(bench.cell("head", "status")).to_have_text("↳ follows")
