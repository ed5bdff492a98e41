"""Filtering, folding and selecting, which the browser does without the kernel."""

from playwright.sync_api import expect

from tests.browser.conftest import NAMES


def test_while_a_cell_runs_an_edit_goes_to_the_matches_that_the_user_sees(lab, bench):
    lab.python(run="bench.insert('relu', name='out')")
    bench.expect_column("name", [*NAMES, "out"])
    with lab.busy(then="bench.replace('head', 'tanh')"):
        bench.cell("head", "name").click()
        bench.press("Delete", "Control+f")
        bench.keyboard.type("RELU")
        bench.expect_column("name", ["", "body", "act", "out"])
        bench.press("Enter", "Control+a")
        bench.keyboard.type("gelu")
        expect(bench.screen.locator(".wb-editor")).to_contain_text("For all 2 selected rows")
        bench.press("Enter")
        expect(bench.screen.locator(".wb-grid")).to_have_attribute("aria-busy", "true")
        expect(bench.inspector.locator(".wb-title")).to_be_hidden()

    expect(bench.status).to_contain_text("with gelu")
    bench.expect_column("module", ["sequential", "sequential", "gelu", "gelu"])
    # The cell replaced the row that the user meant to delete.
    assert lab.python("bench.script().splitlines()[2:]") == [
        'bench.replace(["body.act", "out"], "gelu")'
    ]


def test_gestures_spare_context_and_hidden_rows_and_their_results_stay_in_view(lab, bench):
    lab.python(run="bench.insert('relu', name='out')")
    bench.row("body").locator(".wb-twisty").click()
    bench.expect_column("name", ["", "body", "flat", "head", "out"])
    bench.press(" ")
    bench.expect_column("name", [*NAMES, "out"])
    bench.cell("head", "name").click()
    bench.filter("relu")
    bench.cell("body", "name").click()
    bench.screen.locator(".wb-remove").click()
    expect(bench.screen.locator(".wb-grid-notice")).to_contain_text("only holds the matches")
    bench.press("Control+Shift+End", "Control+x")
    expect(bench.status).to_contain_text('Removed row "body.act"')
    assert lab.python("list(bench.table.name)") == ["", "body", "conv", "flat", "head"]

    bench.press("Control+z")
    bench.expect_column("name", ["", "body", "act", "out"])
    bench.press("Control+End", "Control+v")
    bench.expect_column("name", ["", "body", "act", "out", "act", "out_2"])
    bench.press("Insert")
    bench.keyboard.type("tanh\n")
    expect(bench.status).to_contain_text("Inserted tanh")
    expect(bench.screen.locator('.ag-row[aria-selected="true"]')).to_contain_text("tanh")


def test_a_problem_that_is_filtered_out_is_announced_and_one_click_away(lab, bench):
    lab.python(run="bench.insert([(0, 'sequential')] + [(1, 'relu')] * 40, before='head')")
    lab.python(run="bench.set('head', in_features=9, follow=False)")
    expect(bench.status).to_contain_text('problem at row "head"')
    bench.filter("relu")
    expect(bench.row("")).to_contain_text("⚠ 1 inside")
    bench.click("Problem")
    expect(bench.row("head")).to_contain_text("expects 2×9")
    expect(bench.row("head")).to_have_attribute("aria-selected", "true")
    # Leaving the grid sends the kernel any selection that was still held back.
    bench.inspector.get_by_role("button", name="Freeze", exact=True).click()
    expect(bench.status).to_contain_text('Froze row "head"')
