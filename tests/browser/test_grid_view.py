"""The grid's columns and looks, and what it does when the page, connection or kernel goes."""

from playwright.sync_api import expect

from tests.browser.conftest import NAMES

# As on a page that is busy loading, a model arrives during the last pause of the search for it.
FIND_LATE_MODEL = """async () => {
    const { rendermime } = jupyterapp.shell.currentWidget.content;
    const renderer = rendermime.createRenderer("application/vnd.jupyter.widget-view+json");
    const [manager, now] = [await renderer._manager.promise, Date.now];
    const search = manager.get_model("late");
    manager.register_model("late", Promise.resolve({ name: "late", once() {} }));
    Date.now = () => now() + 2000;
    return (await search.finally(() => { Date.now = now; })).name;
}"""
KERNEL = "jupyterapp.shell.currentWidget.sessionContext.session.kernel"


def test_a_batch_is_ranked_and_charted_in_any_theme_and_names_stay_text(lab, bench):
    name = "=<img src=x onerror=alert(1)>$a$"
    bench.type("head", "name", name)
    bench.run_batch()
    expect(bench.cell(name, "name")).to_be_visible()
    expect(bench.inspector.locator(".wb-title b")).to_have_text(name)
    expect(bench.overview.locator(".xtick", has_text="alert(1)>$a$")).to_be_visible()
    expect(bench.screen.locator("img")).to_have_count(0)
    expect(bench.row(name).locator(".wb-largest")).to_be_visible()
    bench.cell("conv", "name").click()
    bench.click("Largest gradient")
    bench.press("Control+c")
    assert f"\t'{name}\t" in lab.page.evaluate("navigator.clipboard.readText()")

    bench.screen.locator(".ag-header").get_by_text("parms").click()
    bench.expect_column("name", [name, "body.conv", "body.act", "flat"])
    bench.press("Alt+ArrowUp")
    expect(bench.screen.locator(".wb-grid-notice")).to_contain_text("the model's order")
    bench.click("Show the tree")

    bench.filter("flat")
    point = bench.overview.locator(".scatterlayer .point").nth(1)
    point.scroll_into_view_if_needed()
    box = point.bounding_box()
    lab.page.mouse.click(box["x"] + 3, box["y"] + 3, delay=150)
    expect(bench.row("act")).to_have_attribute("aria-selected", "true")
    expect(bench.inspector.locator(".wb-title")).to_contain_text("body.act")
    expect(bench.overview.locator(".shapelayer path")).to_have_count(1)

    for theme, background, text in [
        ("Dark", "rgb(33, 33, 33)", "rgba(255, 255, 255, 0.87)"),
        ("Light", "rgb(255, 255, 255)", "rgba(0, 0, 0, 0.87)"),
    ]:
        lab.theme(theme)
        expect(bench.screen.locator(".ag-root-wrapper")).to_have_css("background-color", background)
        expect(bench.overview.locator(".xtick text").first).to_have_css("fill", text)


def test_it_survives_a_reload_and_a_reconnection_and_takes_no_input_after_a_restart(lab, bench):
    bench.type("act", "module", "tanh")
    bench.run_batch()
    bench.screen.locator(".wb-columns").click()
    bench.screen.get_by_label("parms", exact=True).uncheck()
    lab.command("docmanager:save")

    lab.reload()

    lab.page.wait_for_selector(".wb-screen .ag-row")
    expect(bench.cell("act", "module")).to_have_text("tanh")
    expect(bench.overview.locator(".scatterlayer .trace").first.locator(".point")).to_have_count(6)
    expect(bench.cell("act", "parms")).to_have_count(0)
    bench.screen.locator(".wb-columns").click()
    bench.click("Fit the columns automatically")
    assert lab.page.evaluate(FIND_LATE_MODEL) == "late"

    lab.page.evaluate(f"{KERNEL}.reconnect()")
    bench.type("act", "module", "silu")
    expect(bench.status).to_contain_text("with silu")
    assert lab.python("repr(bench.model.body.act)") == "SiLU()"

    with lab.busy():
        bench.type("conv", "name", "never")
        lab.page.evaluate(f"{KERNEL}.restart()")
    expect(lab.page.locator(".wb-banner")).to_contain_text("run the cell again")
    expect(bench.screen).to_have_attribute("inert", "")
    bench.expect_column("name", NAMES)
    lab.visit()
