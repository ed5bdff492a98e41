"""The browser's side of an open model file."""

import json
from types import SimpleNamespace

from tests.support.view import bench_of
from workbench.widgets.lab.document import Document

TABLE = 'depth,module,name,options\n0,sequential,,\n1,linear,fc,"64, 10"\n1,relu,act,\n'


class Page:
    """It keeps the kernel's reports, as the browser does."""

    def __init__(self, file, monkeypatch, **settings):
        self.kept = dict(settings.get("kept", {}))
        line = SimpleNamespace(send=lambda news: self.kept.update(json.loads(json.dumps(news))))
        self.document = Document(file, **settings)
        with monkeypatch.context() as patch:
            patch.setattr("comm.create_comm", lambda **_: line)
            self.document.attach(file)

    @property
    def bench(self):
        return bench_of(self.document._view)

    @property
    def notice(self):
        return self.document._notice._text.value

    @property
    def marked(self):
        return next(row for row in self.document._view.grid.records if row.get("problem"))

    def press_notice(self):
        self.document._notice._button.click()

    @property
    def weights_notice(self):
        return self.document._weights.notice._text.value

    def press_weights_notice(self):
        self.document._weights.notice._button.click()

    def train(self):
        x, y = self.bench.data
        self.bench.fit(data=(x[:64], y[:64]), progress=False)

    def repair(self, name, **arguments):
        self.document._view.perform(name, arguments)
