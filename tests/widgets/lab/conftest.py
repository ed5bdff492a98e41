import pytest

from tests.widgets.lab.page import TABLE, Page


@pytest.fixture
def open_file(monkeypatch, tmp_path):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    return lambda file, **settings: Page(file, monkeypatch, **settings)


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "net.model.csv").write_text(TABLE)
    return file
