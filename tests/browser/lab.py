"""What a user does in JupyterLab and in a bench, as methods."""

import ast
import uuid
from pathlib import Path

import nbformat
from playwright.sync_api import expect

AXE = Path(__file__).parents[2] / "extension/node_modules/axe-core/axe.min.js"

expect.set_options(timeout=30_000)

_PYTHON = """async ([code, expression, silent]) => {
    const { kernel } = jupyterapp.shell.currentWidget.context.sessionContext.session;
    const request = { code, silent, user_expressions: { value: expression } };
    return (await kernel.requestExecute(request).done).content;
}"""


class Lab:
    def __init__(self, page, server):
        self.page = page
        self.server = server
        self.root = Path(server["root_dir"])
        self.outside_requests = []
        page.set_default_timeout(60_000)
        page.on("request", self._note_request)
        page.on("dialog", lambda dialog: dialog.accept())

    def _note_request(self, request):
        if request.url.startswith("http") and not request.url.startswith(self.server["url"]):
            self.outside_requests.append(request.url)

    def visit(self, path=""):
        workspace = f"lab/workspaces/{uuid.uuid4().hex}" + f"/tree/{path}" * bool(path)
        self.page.goto(f"{self.server['url']}{workspace}?token={self.server['token']}")
        self.page.wait_for_function("window.jupyterapp")
        self.page.evaluate("jupyterapp.restored")

    def open(self, path):
        self.visit(path)
        self.wait_for_kernel()

    def open_new(self, *sources, name):
        self.write(*sources, name=name)
        self.open(name)

    def write(self, *sources, name):
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.root / name)

    def wait_for_kernel(self):
        self.page.wait_for_function(
            "jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )

    def command(self, name, **arguments):
        script = "async ([name, args]) => { await jupyterapp.commands.execute(name, args); }"
        self.page.evaluate(script, [name, arguments])

    def run_cells(self, *positions):
        for position in positions:
            script = "at => { jupyterapp.shell.currentWidget.content.activeCellIndex = at; }"
            self.page.evaluate(script, position)
            self.command("notebook:run-cell")

    def python(self, expression="None", *, run="", as_cell=False):
        """Run code in the notebook's kernel, then return the literal that an expression gives."""
        reply = self.page.evaluate(_PYTHON, [run, expression, not as_cell])
        assert reply["status"] == "ok", reply
        value = reply["user_expressions"]["value"]
        assert value["status"] == "ok", value
        return ast.literal_eval(value["data"]["text/plain"])

    def theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        expect(self.page.locator("body")).to_have_attribute(
            "data-jp-theme-name", f"JupyterLab {name}"
        )
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def bench(self, position=0):
        return Bench(self.page.locator(".wb-screen:not(.wb-dashboard)").nth(position))

    def view(self):
        """The model that fills a tab."""
        return Bench(self.page.locator(".wb-full:visible"))

    def start_command(self, name, **arguments):
        """For one that waits for an answer to a dialog."""
        script = "([name, args]) => { jupyterapp.commands.execute(name, args).catch(() => {}); }"
        self.page.evaluate(script, [name, arguments])

    def answer(self, question, button):
        dialog = self.page.locator(".jp-Dialog", has_text=question)
        dialog.get_by_role("button", name=button).last.click()
        expect(dialog).to_have_count(0)

    def file(self, name):
        listing = self.page.locator(".jp-DirListing-itemText")
        return listing.filter(has=self.page.get_by_text(name, exact=True))

    def expect_dirty(self, is_dirty=True):
        expect(self.page.locator("#jp-main-dock-panel .jp-mod-dirty")).to_have_count(int(is_dirty))

    def kernels(self):
        """The paths of the documents that have one."""
        reply = self.page.request.get(
            f"{self.server['url']}api/sessions?token={self.server['token']}"
        )
        return [session["path"] for session in reply.json()]

    def serious_faults(self, selector):
        """What axe finds against accessibility."""
        self.page.evaluate(AXE.read_text(encoding="utf-8"))
        found = self.page.evaluate("selector => axe.run(selector)", selector)["violations"]
        serious = (rule for rule in found if rule["impact"] in ("serious", "critical"))
        return [
            (rule["id"], node["html"], node["failureSummary"])
            for rule in serious
            for node in rule["nodes"]
        ]


class Bench:
    def __init__(self, screen):
        self.screen = screen
        self.keyboard = screen.page.keyboard
        self.status = screen.locator(".wb-status")
        self.editor = screen.locator(".wb-editor input")
        self.overview = screen.locator(".wb-overview")
        self.inspector = screen.locator(".wb-inspector")
        self.notice = screen.locator(".wb-notice:visible")
        expect(screen.locator(".ag-row").first).to_be_visible(timeout=90_000)

    def row(self, name):
        page = self.screen.page
        named = page.locator('[col-id="name"]').get_by_text(name, exact=True)
        return self.screen.locator(
            ".ag-row" if name else '.ag-row[row-index="0"]', has=named if name else None
        )

    def cell(self, name, column):
        return self.row(name).locator(f'[col-id="{column}"]')

    def type(self, name, column, text):
        self.cell(name, column).click()
        self.keyboard.type(text)
        self.keyboard.press("Enter")

    def press(self, *keys):
        for key in keys:
            self.keyboard.press(key)

    def expect_column(self, column, texts):
        """AG Grid keeps its rows in any order in the page, so each is found by its index."""
        expect(self.screen.locator(f'.ag-row [col-id="{column}"]')).to_have_count(len(texts))
        for index, text in enumerate(texts):
            cell = self.screen.locator(f'[row-index="{index}"] [col-id="{column}"] .wb-text')
            expect(cell).to_have_text(text)

    def click(self, button):
        self.screen.get_by_role("button", name=button).click()

    def run_batch(self):
        self.click("Run batch")
        expect(self.status).to_contain_text("Ran one batch")
