"""Every gesture in the grid, checked against the model in the kernel."""

from playwright.sync_api import expect

from tests.browser.conftest import NAMES


def paths(lab):
    return lab.python("list(bench.table.index[1:])")


def test_one_enter_completes_a_kind_and_commits(lab, bench):
    bench.cell("act", "module").click()
    bench.keyboard.type("leak")
    expect(bench.screen.get_by_role("option", name="leakyrelu")).to_be_visible()
    bench.press("Enter")

    expect(bench.status).to_contain_text("with leakyrelu")
    assert lab.python("repr(bench.model.body.act)") == "LeakyReLU(negative_slope=0.01)"


def test_tab_completes_an_option_and_leaving_one_out_resets_it(lab, bench):
    bench.cell("conv", "options").dblclick()
    bench.keyboard.type(", bi")
    bench.press("Tab")
    bench.keyboard.type("False\n")
    expect(bench.cell("conv", "parms")).to_have_text("36")
    assert lab.python("bench.model.body.conv.bias is None")

    bench.type("conv", "options", "1, 4, 3")
    expect(bench.cell("conv", "parms")).to_have_text("40")


def test_a_refused_edit_keeps_its_text_for_correcting(lab, bench):
    bench.type("conv", "options", "1, 4, kernal_size=5")

    expect(bench.screen.locator(".wb-editor")).to_contain_text(
        "conv2d has no option 'kernal_size'; did you mean 'kernel_size'?"
    )
    expect(bench.editor).to_have_value("1, 4, kernal_size=5")
    expect(bench.editor).to_be_focused()
    assert lab.python("bench.model.body.conv.kernel_size") == (3, 3)

    bench.cell("", "output").click()
    expect(bench.cell("conv", "options")).to_have_text("1, 4, kernal_size=5")
    bench.cell("conv", "options").dblclick()
    bench.editor.fill("1, 4, kernel_size=5")
    bench.press("Enter")

    expect(bench.row("head")).to_contain_text("expects 2×144")
    expect(bench.row("head")).to_contain_text("gives it 2×64")
    expect(bench.screen.locator(".ag-row.wb-problem")).to_have_count(1)


def test_escape_gives_a_refused_edit_up(bench):
    bench.type("flat", "name", "head")
    expect(bench.screen.locator(".wb-editor")).to_contain_text("already named")
    bench.press("Escape")
    bench.expect_column("name", NAMES)


def test_a_new_row_that_needs_options_asks_for_them_and_is_one_undo_step(lab, bench):
    bench.cell("head", "module").click()
    bench.click("Row")
    expect(bench.editor).to_be_focused()
    bench.keyboard.type("linear\n")
    expect(bench.screen.locator(".wb-editor")).to_contain_text("linear needs out_features.")
    expect(bench.screen.locator(".wb-editor")).not_to_contain_text("in_features")
    bench.keyboard.type("out_features=3\n")

    expect(bench.cell("3", "output")).to_have_text("2×3")
    assert lab.python("bench.model[3].out_features") == 3
    bench.press("Control+z")
    bench.expect_column("name", NAMES)
    bench.press("Control+Shift+z")
    bench.expect_column("name", [*NAMES, "3"])


def test_the_row_verbs_by_keyboard_alone(lab, bench):
    bench.screen.locator(".wb-columns").focus()
    bench.press("Tab", *["ArrowDown"] * 4, "Alt+ArrowRight")
    bench.expect_column("depth", list("012221"))
    bench.press("Alt+ArrowUp")
    bench.expect_column("name", ["", "body", "conv", "flat", "act", "head"])
    bench.press("Alt+ArrowLeft")
    bench.expect_column("name", NAMES)
    bench.press("Control+d")
    bench.expect_column("name", [*NAMES[:5], "flat_2", "head"])
    bench.press("Shift+ArrowUp", "Delete")
    bench.expect_column("name", ["", "body", "conv", "act", "head"])
    bench.press("ArrowUp", "Insert")
    bench.keyboard.type("Flatten(start_dim=1)\n")
    bench.expect_column("name", ["", "body", "conv", "act", "2", "head"])
    bench.press("Control+Enter")

    expect(bench.status).to_contain_text("Ran one batch")
    assert paths(lab) == ["body", "body.conv", "body.act", "body.2", "head"]


def test_keys_typed_ahead_of_the_kernel_all_arrive(lab, bench):
    bench.cell("conv", "name").click()
    bench.keyboard.type("first\n")
    bench.press("ArrowDown")
    bench.keyboard.type("second\n")
    bench.press("ArrowLeft")
    bench.keyboard.type("tanh\n")
    expect(bench.status).to_contain_text("with tanh")
    assert paths(lab)[1:3] == ["body.first", "body.second"]
    assert lab.python("repr(bench.model.body.second)") == "Tanh()"


def test_rows_added_while_the_kernel_is_busy_arrive_in_order(lab, bench):
    bench.cell("head", "module").click()
    with lab.busy():
        for kind in ("relu", "tanh"):
            bench.press("Insert")
            bench.keyboard.type(f"{kind}\n")
        bench.press("ArrowRight")
        bench.keyboard.type("last\n")

    expect(bench.status).to_contain_text("'last'")
    bench.expect_column("name", [*NAMES, "3", "last"])
    assert lab.python("list(bench.table.module[-3:])") == ["linear", "relu", "tanh"]


def test_clicking_another_row_commits_and_selects_that_row(lab, bench):
    bench.cell("act", "module").click()
    bench.keyboard.type("gelu")
    bench.cell("head", "name").click()
    expect(bench.status).to_contain_text("with gelu")
    bench.press("Delete")
    bench.expect_column("name", NAMES[:-1])

    bench.screen.locator(".wb-undo").click()
    bench.expect_column("name", NAMES)
    bench.press("Control+z")
    expect(bench.cell("act", "module")).to_have_text("relu")


def test_completion_suits_the_input_and_text_pastes_into_a_cell(lab, bench):
    bench.type("act", "module", "maxp")
    expect(bench.screen.locator(".wb-editor")).to_contain_text("maxpool2d needs kernel_size")
    bench.press("Escape", "Control+End", "Insert")
    for typed, kind in (("conv", "conv2d"), ("batchn", "batchnorm1d")):
        bench.editor.fill(typed)
        expect(bench.screen.locator(".wb-completions li").first).to_contain_text(kind)
    bench.press("Escape")
    lab.page.evaluate("navigator.clipboard.writeText('1, 4, 3, bias=False')")
    bench.cell("conv", "options").click()
    bench.press("Control+v", "Enter")
    expect(bench.cell("conv", "parms")).to_have_text("36")


def test_wrapping_rows_in_a_sequential(lab, bench):
    bench.cell("flat", "name").click()
    bench.press("Shift+ArrowDown", "Control+g")
    bench.expect_column("depth", list("0122122"))
    assert paths(lab)[-3:] == ["flat", "flat.0", "flat.head"]


def test_typing_a_depth_and_the_toolbar_move_a_row(lab, bench):
    bench.type("flat", "depth", "2")
    expect(bench.status).to_contain_text("Moved")
    assert "body.flat" in paths(lab)
    bench.screen.locator(".wb-outdent").click()
    bench.expect_column("depth", list("012211"))
    bench.type("head", "depth", "2")
    expect(bench.screen.locator(".wb-editor")).to_contain_text("flatten cannot hold other rows")


def test_dragging_a_row_unless_escape_cancels_it(lab, bench):
    mouse = lab.page.mouse
    for name, keys in (("head", ["Escape"]), ("flat", [])):
        bench.row(name).locator(".ag-drag-handle").hover()
        box = bench.cell("act", "name").bounding_box()
        mouse.down()
        mouse.move(box["x"], box["y"] + 4, steps=4)
        bench.press(*keys)
        mouse.up()

    bench.expect_column("name", ["", "body", "conv", "flat", "act", "head"])
    assert paths(lab)[2:] == ["body.flat", "body.act", "head"]


def test_copy_gives_spreadsheet_text_and_paste_keeps_the_weights(lab, bench):
    bench.cell("body", "name").click()
    bench.press("Control+c")
    text = lab.page.evaluate("navigator.clipboard.readText()")
    assert text == "1\tsequential\tbody\t\n2\tconv2d\tconv\t1, 4, 3\n2\trelu\tact\t\n"

    bench.cell("head", "name").click()
    bench.press("Control+v")

    bench.expect_column("name", [*NAMES, "body_2", "conv", "act"])
    assert lab.python("torch.equal(bench.model.body_2.conv.weight, bench.model.body.conv.weight)")


def test_a_whole_table_goes_to_a_spreadsheet_and_back(lab, bench):
    lab.python(run="weight = bench.model.head.weight")
    bench.cell("act", "name").click()
    bench.press("Control+a", "Control+c")
    text = lab.page.evaluate("navigator.clipboard.readText()")
    edited = text.replace("relu", "GELU").replace("\n", "\r\n")
    lab.page.evaluate("text => navigator.clipboard.writeText(text)", edited)

    bench.press("Control+v")

    expect(bench.cell("act", "module")).to_have_text("gelu")
    assert lab.python("bench.model.head.weight is weight")


def test_no_key_reaches_the_notebook_but_save_does(lab, bench):
    count = lab.page.locator(".jp-Cell").count()
    bench.cell("act", "output").click()
    bench.press(*"baddmxz", "Shift+Enter", "Escape", "b")
    bench.screen.get_by_role("button", name="Run batch").focus()
    bench.press(*"baddmx")
    for place in (bench.status, bench.overview, bench.screen.locator(".ag-header")):
        bench.cell("act", "output").click()
        place.click()
        bench.press(*"bbadd")
    bench.cell("act", "output").click()
    bench.screen.locator(".wb-grid").click(position={"x": 200, "y": 220})
    bench.press(*"bdd")
    bench.cell("act", "name").click()
    bench.press(*"badd", "Enter", "Control+s")

    expect(bench.status).to_contain_text("'badd'")
    expect(lab.page.locator(".jp-CodeCell")).to_have_count(count)
    assert lab.page.evaluate("jupyterapp.shell.currentWidget.model.cells.length") == count
    lab.page.wait_for_function("!jupyterapp.shell.currentWidget.model.dirty")

    lab.page.locator(".jp-InputPrompt").first.click()
    expect(lab.page.locator(".jp-CodeCell").first).to_be_focused()


def test_the_form_edits_the_selected_row(lab, bench):
    bench.cell("conv", "name").click()
    bench.inspector.get_by_label("stride").fill("x")
    bench.press("Enter")
    expect(bench.inspector).to_contain_text("stride must be a whole number")
    bench.inspector.get_by_label("stride").fill("1, 2")
    bench.press("Enter")
    bench.inspector.get_by_label("padding_mode").select_option("reflect")
    bench.inspector.get_by_label("bias").uncheck()

    expect(bench.cell("conv", "options")).to_have_text(
        "1, 4, 3, stride=(1, 2), bias=False, padding_mode='reflect'"
    )
