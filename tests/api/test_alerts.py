"""A watched run's findings reach the user once, unasked, and never disturb the loop."""

import logging
import subprocess
import sys
import warnings
from contextlib import nullcontext

import IPython
import pytest
import torch
from torch import nn
from tqdm import tqdm

import workbench as wb
from tests.support.jobs import ENVIRONMENT
from tests.support.notebook import Notebook
from workbench.diagnostics.finding import Finding
from workbench.monitoring.facts import Place
from workbench.session import run_findings
from workbench.widgets.finding_text import as_html, as_text
from workbench.widgets.panels.dashboard import Dashboard


class Loop:
    """With `is_dead`, no unit of its ReLU is ever active."""

    def __init__(self, is_dead=True, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
        self.model[0].bias.data -= 50 * is_dead
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        self.run = wb.watch(self.model, self.optimizer, **options)

    def train(self, steps):
        for x in torch.randn(steps, 128, 4):
            self.optimizer.zero_grad()
            (self.model(x) - x[:, :1]).square().mean().backward()
            self.optimizer.step()


@pytest.fixture
def reports(caplog, monkeypatch):
    monkeypatch.setattr(run_findings, "_ROUTINE_BUDGET", (60, 0))  # Whatever the machine's speed.
    return lambda: [r.getMessage() for r in caplog.records if r.name == "workbench.findings"]


def test_a_finding_is_logged_once_while_the_loop_runs(reports):
    with warnings.catch_warnings(action="error"):
        (loop := Loop(every=2)).train(20)
        (during,) = reports()
        loop.train(50)
        loop.run.close()
    (finding,) = loop.run.findings().itertuples()
    assert reports() == [during]
    assert during.startswith(f'Workbench error: dead in "{finding.path}"')


def test_a_finding_is_shown_again_if_undo_brings_it_back_but_not_after_another_edit(reports):
    (loop := Loop(every=2)).train(20)
    loop.optimizer.param_groups[0]["lr"] = 1e-6  # So that the units stay as dead as they are.
    bench, counts = wb.Workbench(loop.model, torch.ones(2, 4)), []
    for edit in (lambda: bench.init("2"), lambda: bench.replace("1", "identity"), bench.undo):
        edit()
        for _ in range(2):
            loop.train(2)
            loop.run._recording.findings.settle()
            loop.train(10)
        counts.append(sum("error: dead" in report for report in reports()))
    assert counts == [1, 1, 2]


def test_a_short_loop_is_reported_when_it_closes(reports, monkeypatch):
    monkeypatch.setattr(run_findings, "diagnose_run", lambda run: [Finding("", "a", "error", "")])
    (loop := Loop(is_dead=False)).train(3)
    assert reports() == []
    loop.run.close()
    assert len(reports()) == 1


@pytest.mark.parametrize("why", ["healthy", "quiet", "level", "rank"])
def test_silence(why, reports, caplog, monkeypatch):
    monkeypatch.setenv("RANK", str(int(why == "rank")))
    with caplog.at_level(logging.CRITICAL, "workbench") if why == "level" else nullcontext():
        (loop := Loop(why != "healthy", quiet=why == "quiet")).train(20)
        loop.run.close()
    assert reports() == []
    assert loop.run.findings().empty == (why == "healthy")


def test_only_what_lasts_interrupts_and_notes_never_do(reports, monkeypatch):
    def diagnose_run(run):
        passing = [Finding("", "passing", "error", "")] * (run.steps < 8)
        return [*passing, Finding("", "lasting", "warning", ""), Finding("", "aside", "note", "")]

    monkeypatch.setattr(run_findings, "diagnose_run", diagnose_run)
    monkeypatch.setattr(run_findings, "_LEAST_GAP", 60)
    loop = Loop(is_dead=False)
    loop.train(20)
    assert reports() == ["Workbench warning: lasting"]
    dashboard = Dashboard(loop.run._recording)
    assert all(f"<b>{rule}</b>" in dashboard._found.value for rule in ("lasting", "aside"))


def test_a_fault_that_moves_to_another_row_is_not_reported_again(reports, monkeypatch):
    paths = ["a"]
    found = lambda run: [Finding(path, "rule", "error", "") for path in paths]  # noqa: E731
    monkeypatch.setattr(run_findings, "diagnose_run", found)
    loop = Loop()
    for paths[:] in (["a"], ["b"], ["a", "c"]):
        loop.train(1)
        loop.run._recording.findings.settle()
    assert reports() == [f'Workbench error: rule in "{path}"' for path in "ac"]


def test_a_rule_that_fails_does_not_stop_the_loop(reports, monkeypatch):
    monkeypatch.setattr(run_findings, "diagnose_run", lambda run: 1 / 0)
    (loop := Loop()).train(20)
    loop.run.close()
    assert (loop.run.steps, reports()) == (20, [])


def test_a_progress_bar_is_cleared_first_and_drawn_again(reports, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("workbench.findings"), "propagate", False)
    with tqdm(desc="Training", total=1, bar_format="{desc}"):
        Loop().train(20)
    before, after = capsys.readouterr().err.split("Workbench ")
    assert before == "\rTraining\r        \r"
    assert "\n\rTraining" in after


def test_a_notebook_shows_it_when_the_cell_ends(reports, monkeypatch):
    notebook, shown = Notebook(monkeypatch), []
    IPython.get_ipython().kernel = object()
    monkeypatch.setattr("IPython.display.display", lambda bundle, raw: shown.append(bundle))
    notebook.variables["Loop"] = Loop
    notebook.run("loop = Loop(); loop.train(3)")
    assert (len(shown), reports()) == (1, [])
    notebook.run("loop.train(30)")
    (bundle,) = shown
    assert "<b>dead</b>" in bundle["text/html"]
    assert "dead" in bundle["text/plain"]


def test_the_users_text_stays_text():
    place = Place("<i>.py", 7, "y = x < 3 and `<img src=x>`")
    finding = Finding("<b>", "rule", "error", "It is <u>wrong</u>. Call `f(<s>)`.").see(place)
    assert not any(tag in as_html([finding]) for tag in ("<i>", "<img", "<u>", "<s>", '"<b>'))
    assert as_text(finding).splitlines()[1:] == [
        "  It is <u>wrong</u>. Call `f(<s>)`.",
        '  File "<i>.py", line 7',
        f"    {place.text}",
    ]


def test_a_script_that_never_closes_its_run_reports_at_exit_and_imports_no_trainer():
    script = """
import sys, torch, workbench.integrations.lightning, workbench.integrations.transformers
import workbench as wb
assert not {"lightning", "pytorch_lightning", "transformers"} & sys.modules.keys()
model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
model[0].bias.data -= 50
wb.watch(model)
model(torch.randn(64, 4)).square().mean().backward()
"""
    command = [sys.executable, "-W", "error", "-c", script]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=True)
    assert done.stderr.count("Workbench warning: dead") == 1
