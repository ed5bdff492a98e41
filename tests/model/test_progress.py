import signal

import pytest

from workbench.model import interrupts, progress


def test_a_listener_hears_the_start_and_the_end_of_the_outermost_task(monkeypatch):
    monkeypatch.setattr(progress, "_INTERVAL", -1)
    heard = []
    with progress.reported_to(heard.append), progress.task("Outer", 2) as advance:
        for _ in range(2):
            with progress.task("Inner", 5) as inner:
                inner()
            advance()
    assert heard == [("Outer", 0, 2), ("Outer", 1, 2), ("Outer", 2, 2), None]


@pytest.mark.parametrize("is_shown", [True, False])
def test_a_bar_is_drawn_if_it_is_asked_for(is_shown, capsys):
    with progress.bar(is_shown), progress.task("Counting", 1) as advance:
        advance()
    assert ("Counting: 100%" in capsys.readouterr().err) == is_shown


def test_a_deferred_interrupt_stops_a_task_at_its_next_unit():
    heard, done = [], []

    def count():
        with interrupts.deferred(), progress.task("Counting") as advance:
            for unit in range(3):
                signal.raise_signal(signal.SIGINT)
                done.append(unit)
                advance()

    with pytest.raises(KeyboardInterrupt), progress.reported_to(heard.append):
        count()
    assert done == [0]
    assert heard[-1] is None
