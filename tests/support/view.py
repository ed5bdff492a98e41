"""The screen's side in the kernel, driven by the messages that a grid would send."""

import time

import workbench as wb


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def bench_of(workspace):
    """The Python interface to the session in a tab, for a test to edit it with."""
    bench = wb.Workbench.__new__(wb.Workbench)
    bench._session, bench._screen = workspace.session, workspace.screen
    return bench


class View:
    def __init__(self, model, example=None, **settings):
        is_bench = isinstance(model, wb.Workbench)
        self.bench = model if is_bench else wb.Workbench(model, example, **settings)
        self.bench._repr_mimebundle_()
        self.screen = self.bench._screen
        self.sent = []
        self.screen.panels.grid.send = self.sent.append

    @property
    def rows(self):
        return {record["path"]: record for record in self.screen.panels.grid._records.values()}

    @property
    def changed(self):
        return {path: row["changed"] for path, row in self.rows.items() if row["changed"]}

    @property
    def status(self):
        return self.screen.panels.status._text.value

    def keys(self, paths):
        return [self.rows[path]["key"] for path in paths]

    def select(self, *paths):
        self.screen.messages.receive({"type": "select", "keys": self.keys(paths), "view": "v"})

    def perform(self, name, seen=None, **arguments):
        message = {"type": "gesture", "id": "1", "view": "v", "name": name, "arguments": arguments}
        seen = self.screen.panels.grid.revision if seen is None else seen
        self.screen.messages.receive({**message, "seen": seen})
        return self.sent[-1]["refusal"]

    def type(self, *paths, follow=True, **cells):
        key, *others = self.keys(paths)
        return self.perform("edit", key=key, cells=cells, others=others, follow=follow)

    def control(self, label):
        """The button or field that the user can see under that label."""

        def below(widget):
            if "wb-hidden" not in widget._dom_classes:
                yield widget
                children, at = (
                    getattr(widget, "children", ()),
                    getattr(widget, "selected_index", None),
                )
                for child in children if at is None else [children[at]]:
                    yield from below(child)

        labels = ("description", "tooltip")
        found = (
            w for w in below(self.screen.widget) if label in (getattr(w, n, 0) for n in labels)
        )
        return next(found, None)
