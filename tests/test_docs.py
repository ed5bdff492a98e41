"""The examples in the README and the manual run, and print the output that is shown."""

import doctest
import linecache
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import workbench as wb
from tests.support.jobs import ENVIRONMENT
from tests.support.paths import ROOT
from workbench.cli import main

PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
EXAMPLE = re.compile(r"```(python|sh)\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)


def run_command(line):
    program, *words = shlex.split(line, comments=True)
    if program == "workbench":
        assert main(words) == 0
    elif program == "torchrun" and "workbench" in words:
        # A launch is slow, and the distributed tests already run this command under torchrun.
        assert main(words[words.index("workbench") + 1 :]) == 0
    elif program == "torchrun":
        launch = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *words]
        subprocess.run(launch, env=ENVIRONMENT, check=True, timeout=300)
    else:  # CI installs and tests in these ways.
        assert program in ("make", "pip")


def run_example(language, code, names):
    if language == "sh":
        for line in code.splitlines():
            run_command(line)
    elif code.startswith("# torchrun"):
        Path("script.py").write_text(code, encoding="utf-8")
        run_command(code.splitlines()[0].removeprefix("# "))
    else:
        # As in a notebook, the source of an example's classes can be looked up.
        file = f"<example {hash(code)}>"
        linecache.cache[file] = len(code), None, code.splitlines(keepends=True), file
        exec(compile(code, file, "exec"), names)


def matches(shown, printed):
    """Prose may be wrapped to fit the page, and `...` stands for any text."""
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(shown, printed, flags)


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(PAGES[page])])
def test_a_pages_examples_print_what_it_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    example = type(sys)("example")
    monkeypatch.setitem(sys.modules, "example", example)
    for language, code, shown in EXAMPLE.findall(PAGES[page]):
        run_example(language, code, vars(example))
        printed = capsys.readouterr().out
        assert not shown or matches(shown, printed), f"{code}\nprints:\n{printed}"


def test_the_api_reference_has_every_public_name():
    documented = re.findall(r"^::: workbench\.(\w+)$", PAGES["docs/reference/api.md"], re.M)
    assert {*documented, "functional"} == set(wb.__all__)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_readmes_links_lead_somewhere():
    """`make docs` checks the links of all other pages."""
    links = re.findall(r"\]\((?!https:)([\w./-]+)(?:#([^)]*))?\)", PAGES["README.md"])
    assert links
    for file, anchor in links:
        assert (ROOT / file).exists()
        assert not anchor or anchor in anchors(ROOT / file)
