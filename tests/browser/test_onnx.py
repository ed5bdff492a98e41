"""An ONNX file as a JupyterLab document."""

import onnx
from playwright.sync_api import expect

from tests.files.test_onnx_files import mlp


def test_a_double_click_opens_it_and_only_the_user_saves_an_edit(lab):
    onnx.save(mlp(act="Secret", domain="mine"), file := lab.root / "net.onnx")
    before = file.read_bytes()
    lab.visit()
    lab.file(file.name).dblclick()
    view = lab.view()
    expect(view.row("act")).to_contain_text("mine.Secret cannot run")

    view.type("act", "module", "onnx.tanh")
    expect(view.cell("flat", "output")).to_have_text("2×2")
    view.cell("scale", "name").click()
    expect(view.screen.locator('.wb-feeds [col-id="name"]')).to_have_text("act")
    expect(view.screen.locator('.wb-fed [col-id="name"]')).to_have_text("head")
    assert lab.serious_faults(".wb-full") == []
    view.run_batch()
    lab.expect_dirty()
    lab.wait_for_autosave()
    assert file.read_bytes() == before
    view.cell("scale", "name").click()
    view.press("Control+s")
    lab.expect_dirty(False)

    assert onnx.load(file).graph.node[1].op_type == "Tanh"
