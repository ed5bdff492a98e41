"""What comes with an edit: marks, offers and code. Also the settings and shortcuts."""

from playwright.sync_api import expect


def test_a_width_marks_its_followers_and_its_drift_is_one_key_away(bench):
    bench.type("conv", "options", "1, 6, 3")

    expect(bench.cell("head", "options")).to_have_text("216, 10")
    expect(bench.cell("head", "options")).to_contain_class("wb-changed")
    expect(bench.cell("act", "module")).not_to_contain_class("wb-changed")
    bench.press("ArrowUp", " ")
    expect(bench.row("body").get_by_role("img", name="Rows inside changed")).to_be_visible()
    bench.press("Tab", "Enter")
    expect(bench.status).to_contain_text("The outputs")
    bench.press("Control+z")
    expect(bench.cell("head", "options")).to_have_text("144, 10")


def test_a_tied_width_changes_alone_on_request_and_the_mismatch_has_a_fix(bench):
    for take in (bench.click, lambda _: bench.press("Control+.")):
        bench.type("head", "options", "9, 10")
        expect(bench.screen.locator(".wb-editor")).to_contain_text('Row "flat"')
        take("Change only this row")
        expect(bench.row("head")).to_contain_text("expects 2×9")

        take("Set in_features=144")

        expect(bench.cell("head", "output")).to_have_text("2×10")

    bench.inspector.get_by_label("in_features").fill("9")
    bench.press("Enter")
    expect(bench.inspector.get_by_role("button", name="Change only this row")).to_be_in_viewport()
    bench.press("Control+.")
    expect(bench.row("head")).to_contain_text("expects 2×9")


def test_the_grid_and_the_code_follow_a_cell_and_the_code_stays_text(lab, bench):
    name = "<img src=x onerror=alert(1)>$a$"
    bench.click("Code")
    bench.type("head", "name", name)
    edits, model = (bench.screen.get_by_role("region", name=n) for n in ("Edits", "Model"))
    expect(edits.locator("pre")).to_have_text(f'bench.rename("head", "{name}")')

    lab.python(run="bench.model.body.conv.padding_mode = 'reflect'", as_cell=True)

    expect(bench.cell("conv", "options")).to_contain_text("reflect")
    expect(model).to_contain_text("reflect")
    model.get_by_role("button", name="Copy").click()
    expect(model).to_contain_text("Copied")
    copied = lab.page.evaluate("navigator.clipboard.readText()")
    assert lab.python(f"wb.to_python(bench.model) == {copied!r}")
    lab.python(run="bench.model.body.conv.padding_mode = 'zeros'")
    bench.click("Code")
    expect(model).to_have_count(0)


def test_settings_and_shortcuts_are_the_users_to_change(lab, bench):
    lab.command("settingeditor:open", query="Workbench")
    lab.page.locator(".jp-PluginList-entry", has_text="Workbench").click()
    lab.page.locator(".jp-SettingsForm input[id$=rowsInNotebook]").fill("9")
    lab.page.wait_for_function("document.body.style.getPropertyValue('--wb-most-rows') === '9'")
    lab.page.get_by_role("button", name="Restore to Defaults").click()
    lab.answer("Restore to Defaults", "Restore")
    lab.page.wait_for_function("document.body.style.getPropertyValue('--wb-most-rows') === '16'")
    lab.command("application:close")

    binding = {"command": "workbench:remove", "keys": ["Alt Q"], "selector": ".wb-grid-body"}
    lab.page.evaluate("binding => { jupyterapp.commands.addKeyBinding(binding); }", binding)
    bench.cell("act", "name").click()
    bench.press("Alt+q")
    expect(bench.status).to_contain_text('Removed row "body.act"')
