"""Model files as JupyterLab documents."""

import os
import re

import torch
from playwright.sync_api import expect
from safetensors.torch import save_file

import workbench as wb
from tests.support.models import Block, cnn
from tests.support.paths import ROOT

TABLE = """depth,module,name,options
0,sequential,,
1,linear,fc,"64, 16"
1,tanh,act,
1,linear,head,"16, 10"
"""
FIND_BENCH = f"""
import sys; sys.path.append({str(ROOT)!r})
from tests.support.view import bench_of
from workbench.widgets.lab.requests import _documents
bench = bench_of(_documents[0]._view)
"""


def modules(file):
    return list(wb.load(file)["module"])


def test_a_definition_behaves_like_any_document(lab):
    (file := lab.root / "net.model.csv").write_text(TABLE)
    wb.save(wb.load(file), file.with_name("net.safetensors"))
    lab.visit()
    lab.file(file.name).dblclick()
    view = lab.view()
    view.screen.get_by_label("input").fill("8x64")
    view.press("Enter")
    expect(view.cell("head", "output")).to_have_text("8×10")
    lab.expect_dirty(False)
    expect(lab.page.locator("#jp-main-statusbar")).to_contain_text("Python 3 (ipykernel) | Idle")
    view.notice.get_by_text("Load weights").click()
    expect(view.notice).to_contain_text("has the weights of net.safetensors")

    view.type("act", "module", "relu")
    lab.expect_dirty()
    view.press("Control+z")
    lab.expect_dirty(False)
    view.press("Control+Shift+z")
    lab.expect_dirty()
    held = []  # The last request of a save, as a slow server would keep it waiting.
    lab.page.route(
        re.compile(r"contents/net\.model\.csv\?"),
        lambda route: held.append(route) if modules(file)[2] == "relu" else route.continue_(),
    )
    view.press("Control+s")
    lab.wait_until(lambda: held)
    assert lab.page.evaluate("jupyterapp.shell.currentWidget.context.model.dirty")
    lab.expect_dirty()
    for route in held:
        route.continue_()
    lab.page.unroute_all()
    lab.expect_dirty(False)

    # The server fails a listing of the folder if a file vanishes during it, and a save starts one.
    lab.command("filebrowser:refresh")
    lab.page.evaluate("jupyterapp.shell.currentWidget.context.rename('new.model.csv')")
    file = file.with_name("new.model.csv")
    view.type("act", "module", "gelu")
    lab.expect_dirty()
    file.write_text(TABLE)
    lab.reload()
    view = lab.view()
    expect(view.cell("act", "module")).to_have_text("gelu")
    expect(view.notice).to_contain_text("changed on disk")
    lab.expect_dirty()
    lab.start_command("docmanager:save")
    lab.answer("since these edits began", "Cancel")
    assert file.read_text() == TABLE

    (notes := lab.root / "notes.txt").write_text("mine")
    lab.start_command("docmanager:save-as")
    lab.page.locator(".jp-Dialog input").fill(notes.name)
    lab.answer("Save File As", "Save")
    lab.answer("already exists", "Overwrite")
    lab.answer("A model is saved as", re.compile("Close|Dismiss"))
    assert notes.read_text() == "mine"

    file.write_text(TABLE.replace("tanh", "silu"))
    view.cell("act", "name").click()
    os.utime(file, (0, file.stat().st_mtime + 5))
    view.press("Control+s")
    lab.answer("has changed on disk", re.compile("Revert|Reload"))
    expect(view.cell("act", "module")).to_have_text("silu")
    expect(view.cell("head", "output")).to_have_text("8×10")
    lab.expect_dirty(False)

    assert file.name in lab.kernels()
    view.type("act", "module", "elu")
    lab.expect_dirty()
    lab.start_command("application:close")
    lab.answer("Save changes", "Save")
    lab.wait_until(lambda: file.name not in lab.kernels())
    assert modules(file)[2] == "elu"
    assert not file.with_name("net.model.csv").exists()


def test_weights_stay_on_the_server_and_edits_outlive_the_kernel(lab):
    wb.save(model := cnn(), file := lab.root / "cnn.safetensors")
    lab.visit()
    sizes = []
    note = lambda r: "/api/contents" in r.url and sizes.append((r.url, r.post_data))  # noqa: E731
    lab.page.on("request", note)
    lab.command("docmanager:open", path=file.name)
    view = lab.view()
    assert not (lab.root / ".ipynb_checkpoints" / "cnn-checkpoint.safetensors").exists()
    view.type("head", "name", "last")
    view.type("2", "module", "gelu")
    expect(view.status).to_contain_text("with gelu")

    os.kill(lab.python("__import__('os').getpid()"), 9)
    expect(view.notice).to_contain_text("unsaved edits are back", timeout=90_000)
    lab.expect_dirty()

    lab.start_command("docmanager:save-as")
    lab.page.locator(".jp-Dialog input").fill("copy.safetensors")
    lab.answer("Save File As", "Save")
    lab.wait_until(file.with_name("copy.safetensors").exists)
    copy = wb.build(wb.load(file.with_name("copy.safetensors")))
    assert torch.equal(copy.last.weight, model.head.weight)
    assert type(copy.features[2]).__name__ == "GELU"
    assert modules(file)[4] == "relu"
    expect(lab.page.locator(".lm-TabBar-tab", has_text="copy.safetensors")).to_be_visible()
    lab.expect_dirty(False)
    assert lab.kernels() == ["copy.safetensors"]
    expect(lab.page.locator(".jp-Dialog")).to_have_count(0)
    lab.page.remove_listener("request", note)
    ours = [(url, body) for url, body in sizes if re.search(r"safetensors\?", url)]
    assert not any(body for _, body in ours)
    # An older JupyterLab asks for the content of the new name, to learn that it has none.
    fetched = [url for url, _ in ours if "content=0" not in url]
    assert len(fetched) < min(len(ours), 2)
    assert all("copy.safetensors" in url for url in fetched)


def test_a_model_file_changes_only_when_the_user_saves_it(lab):
    rows = [(0, "sequential"), (1, "linear", "fc", "64, 16"), (1, "tanh", "act")]
    wb.save([*rows, (1, "linear", "head", "16, 10")], file := lab.root / "kept.safetensors")
    before, weights = file.read_bytes(), "sum(p.sum().item() for p in bench.model.parameters())"
    lab.visit()
    lab.command("docmanager:open", path=file.name)
    view = lab.view()
    view.screen.get_by_label("input").fill("8x64")
    view.press("Enter")
    expect(view.cell("head", "output")).to_have_text("8×10")
    view.type("act", "module", "relu")
    lab.expect_dirty()
    view.screen.get_by_label("data", exact=True).select_option(label="digits")
    expect(view.screen).to_contain_text("1,797 samples")
    untrained = lab.python(weights, run=FIND_BENCH)
    trained = lab.python(weights, run="bench.fit(progress=False)")
    assert trained != untrained

    lab.wait_for_autosave()
    lab.reload()
    view = lab.view()
    expect(view.cell("act", "module")).to_have_text("relu")
    lab.expect_dirty()
    assert lab.python(weights, run=FIND_BENCH) == trained

    lab.python(run="bench.set('head', in_features=3, follow=False)")
    lab.start_command("docmanager:save-all")
    lab.answer("Save a Broken Model?", "Cancel")
    assert file.read_bytes() == before

    lab.start_command("kernelmenu:shutdown")
    lab.answer("Save the trained weights?", "Discard")
    expect(lab.page.locator(".wb-Message")).to_contain_text("needs a kernel")
    assert lab.kernels() == []
    lab.reload()
    view = lab.view()
    expect(view.notice).to_contain_text("unsaved edits are back")
    assert file.read_bytes() == before
    os.utime(file, (0, 0))  # JupyterLab by itself overwrites a file that has become older.
    lab.start_command("docmanager:save")
    lab.answer("has changed on disk", "Overwrite")
    lab.answer("Save a Broken Model?", "Overwrite")
    lab.expect_dirty(False)
    assert modules(file)[2] == "relu"


def test_design_train_and_inspect_without_code(lab):
    lab.visit()
    lab.page.locator(".jp-LauncherCard", has_text="New model").click()
    lab.page.get_by_role("radio", name="CNN").check()
    lab.answer("New model", "Create")
    view = lab.view()
    expect(view.screen).to_contain_text("1,797 samples, 10 classes")
    view.screen.get_by_label("input").fill("8×1×16×16")
    view.press("Enter")
    expect(view.cell("conv2", "output")).to_have_text("8×32×16×16")
    view.screen.get_by_label("epochs").fill("2")

    view.click("Train")
    expect(view.screen.locator(".wb-progress")).to_contain_text("Done")
    expect(view.notice).to_contain_text("holds no weights")
    view.run_batch()
    loss = float(view.status.inner_text().split("ce loss: ")[1].rstrip(". \n"))
    assert loss < 2.25

    # Either view may be closed, and the other one goes on and asks in the end.
    lab.command("docmanager:clone")
    expect(lab.page.locator(".wb-full .wb-grid-body")).to_have_count(2)
    lab.command("application:close")
    lab.command("docmanager:clone")
    expect(lab.page.locator(".wb-full .wb-grid-body")).to_have_count(2)
    lab.page.locator("#jp-main-dock-panel .lm-TabBar-tabCloseIcon").first.click()
    expect(lab.page.locator(".wb-full .wb-grid-body")).to_have_count(1)
    view.type("conv2", "name", "second")
    lab.expect_dirty()
    for command in ("kernelmenu:restart", "application:close-all"):
        lab.start_command(command)
        if "restart" in command:
            lab.answer("Restart Kernel?", "Restart")
        lab.answer("Save the trained weights?", "Cancel")
    lab.start_command("application:close")
    lab.answer("Save the trained weights?", "Save weights")
    lab.answer("Save changes", "Save")
    lab.wait_until(lambda: "untitled.model.csv" not in lab.kernels())
    lab.file("untitled.safetensors").dblclick()
    view = lab.view()
    expect(view.screen.get_by_label("input")).to_have_value("8×1×16×16")
    view.run_batch()
    expect(view.status).to_contain_text(f"{loss:.4g}")

    view.screen.get_by_label("epochs").fill("1000")
    view.click("Train")
    lab.expect_dirty()
    lab.command("kernelmenu:interrupt")
    expect(view.screen.locator(".wb-progress")).to_contain_text("Stopped")


def test_a_bad_row_is_corrected_and_foreign_code_waits_for_trust(lab):
    (file := lab.root / "other.csv").write_text(
        TABLE.replace("tanh", "thanh") + "1,mine.Mine,own,\n"
    )
    lab.visit()
    lab.file(file.name).click(button="right")
    lab.page.get_by_text("Open With").hover()
    lab.page.locator(".lm-Menu-itemLabel", has_text="Workbench").click()
    view = lab.view()
    expect(view.row("act")).to_contain_text("did you mean 'tanh'")
    assert lab.serious_faults(".wb-full") == []

    view.type("act", "module", "relu")
    expect(view.notice).to_contain_text("names code from mine")
    view.click("Trust and open")
    expect(view.notice).to_contain_text("pip install mine")
    (lab.root / "mine.py").write_text("import torch\nclass Mine(torch.nn.Identity): pass\n")
    view.click("Try again")

    expect(view.screen.get_by_role("button", name="Run batch")).to_be_visible()
    view.cell("own", "name").click()
    view.press("Control+s")
    lab.expect_dirty(False)
    assert "1,relu,act" in file.read_text()


def test_tensors_without_a_table_and_a_kernel_without_workbench(lab):
    save_file(Block().state_dict(), file := lab.root / "bare.safetensors")
    before = file.read_bytes()
    lab.visit()
    lab.command("docmanager:open", path=file.name, kernel={"name": "bare"})
    message = lab.page.locator(".wb-Message")
    expect(message).to_contain_text("-m pip install .")

    message.get_by_role("button", name="Choose a kernel").click()
    lab.page.locator(".jp-Dialog select").select_option(label="Python 3 (ipykernel)")
    lab.answer("Select Kernel", "Select")
    view = lab.view()
    view.expect_column("module", [file.name, "gain", "inner", "bias", "weight"])
    view.expect_column("parms", ["24", "4", "20", "4", "16"])
    view.cell("", "module").click()
    view.press("x", "Delete")
    lab.command("docmanager:save")  # Unlike the key, this waits until the save has ended.
    expect(view.screen).to_contain_text("no model to edit")
    expect(view.editor).to_have_count(0)
    assert file.read_bytes() == before
