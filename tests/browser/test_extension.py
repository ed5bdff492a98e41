from playwright.sync_api import expect


def test_the_launcher_card_opens_a_working_starter_notebook(lab):
    lab.visit()

    lab.page.locator(".jp-LauncherCard", has_text="Workbench").click()

    lab.page.wait_for_selector(".wb-screen .ag-row")
    expect(lab.bench().cell("head", "output")).to_have_text("8×10")
    assert lab.python("len(bench.model)") == 5
