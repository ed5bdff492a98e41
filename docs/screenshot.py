"""Retakes the README's picture. Run it with `make screenshot`."""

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
