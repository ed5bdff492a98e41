"""The examples in the README and the manual run, and their links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.jobs import ENVIRONMENT
from tests.support.paths import ROOT
from workbench.cli import main

PAGES = {
    page: page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
BLOCK = re.compile(r"```(python|sh)\n(.*?)```", re.DOTALL)


def run_command(line):
    program, *words = shlex.split(line, comments=True)
    if program == "workbench":
        assert main(words) == 0
    elif program == "torchrun":
        launch = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *words]
        subprocess.run(launch, env=ENVIRONMENT, check=True, timeout=300)
    else:  # CI installs and tests in these ways.
        assert program in ("make", "pip")


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(PAGES[p])], ids=lambda p: p.name)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for language, block in BLOCK.findall(PAGES[page]):
        if language == "sh":
            for line in block.splitlines():
                run_command(line)
        elif block.startswith("# torchrun"):
            Path("script.py").write_text(block, encoding="utf-8")
            run_command(block.splitlines()[0].removeprefix("# "))
        else:
            exec(compile(block, page.name, "exec"), names)
    assert "wb" in names


def anchors(page):
    headings = re.findall(r"^#+ (.*)", PAGES[page], re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    broken = []
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https:)([\w./-]*)(?:#([^)]*))?\)", text):
            target = (page.parent / file).resolve() if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken
    readme, *others = PAGES
    assert all(f"(docs/{page.name})" in PAGES[readme] for page in others)
