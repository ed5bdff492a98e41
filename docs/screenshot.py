"""Retakes the pictures of the README and the manual. Run it with `make screenshot`."""

from pathlib import Path

from tests.browser.conftest import browser, lab, server  # noqa: F401


def test_take_the_screenshot(lab):  # noqa: F811
    lab.page.set_viewport_size({"width": 1560, "height": 1100})
    lab.open("tour.ipynb")
    lab.run_cells(1, 13)
    bench = lab.bench()
    bench.run_batch()
    bench.cell("bn1", "name").first.click()
    bench.inspector.get_by_text("Feature maps").wait_for()
    bench.press("ArrowDown")
    bench.inspector.get_by_text("inplace").wait_for()
    lab.page.mouse.move(0, 0)
    lab.page.wait_for_timeout(1000)
    bench.screen.screenshot(path=Path(__file__).with_suffix(".png"))


def test_take_the_extensions_screenshots(lab):  # noqa: F811
    def take(name):
        lab.page.mouse.move(0, 0)
        lab.page.wait_for_timeout(1500)
        lab.page.screenshot(path=Path(__file__).with_name(f"{name}.png"))

    lab.page.set_viewport_size({"width": 1600, "height": 950})
    lab.visit()
    lab.command("workbench:new-model", template="Residual")
    view = lab.view()
    view.screen.get_by_label("held out").select_option(label="20%")
    view.click("Train")
    view.screen.get_by_text("Done").wait_for()
    view.cell("stem", "name").click()
    take("editor")

    source = """import torch, torchvision

model = torchvision.models.resnet18()
head = torch.nn.Linear(1000, 10)
x = torch.randn(4, 3, 64, 64)"""
    lab.open_new(source, name="resnet.ipynb")
    lab.theme("Dark")
    lab.command("workbench:show-models")
    lab.run_cells(0)
    lab.page.locator(".wb-Models").get_by_role("button", name="ResNet").click()
    view = lab.view()
    view.screen.get_by_label("input").fill("x")
    view.press("Enter")
    view.run_batch()
    take("models")
