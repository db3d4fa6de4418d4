import io
from types import SimpleNamespace

import pytest

from rayapp.recipe import Train
from rayapp.recipe.schedule import BatchSchedule
from rayapp.reporting.leaderboard import leaderboard
from rayapp.reporting.progress import Progress
from rayapp.runs.events import Started, StepDone
from rayapp.sweeps.folder import Trial

clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)


@pytest.fixture(autouse=True)
def fake_time(monkeypatch):
    monkeypatch.setattr("rayapp.reporting.progress.time", clock)


def shown_on(stream):
    with Progress(stream) as progress:
        progress.show(Started(0, 100, "a model", 8))
        for step in range(1, 101):
            clock.now += 0.75
            progress.show(
                StepDone(
                    step,
                    2.5,
                    0.1,
                    1,
                    1234.0,
                    "",
                    1.0,
                    0.0,
                    3 << 30,
                    0.4,
                    {"[red]a": 3.0} if step == 50 else None,
                )
            )
    return stream.getvalue()


def test_a_log_gets_a_few_plain_lines():
    assert shown_on(io.StringIO()).splitlines() == [
        "Training a model",
        "step 1/100  loss 2.500  1,234 tokens/s (40% of peak)  3.0 GiB",
        "step 41/100  loss 2.500  1,234 tokens/s (40% of peak)  3.0 GiB  0:44 left",
        "step 50/100  validation loss: [red]a 3.000",
        "step 90/100  loss 2.500  1,234 tokens/s (40% of peak)  3.0 GiB  0:08 left",
        "step 100/100  loss 2.500  1,234 tokens/s (40% of peak)  3.0 GiB  0:00 left",
    ]


def test_the_time_left_allows_for_a_batch_size_to_come(monkeypatch):
    monkeypatch.setattr(
        "rayapp.runs.status_tracker.time", SimpleNamespace(monotonic=clock.monotonic, time=float)
    )
    with Progress(log := io.StringIO()) as progress:
        progress.show(Started(0, 10, "", 1, batches=BatchSchedule(Train(batch_size={0: 2, 4: 8}))))
        for step in (1, 2):
            clock.now += 30
            progress.show(StepDone(step, 2.5, 0.1, 1, 1.0, "", 1.0, 0.0, 0, None))
    assert progress.status.record.seconds_left == 2 * 30 + 6 * 120
    assert log.getvalue().endswith("13:00 left\n")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_a_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    shown = shown_on(Terminal())
    assert all(part in shown for part in ("━", "1,234 tokens/s", "left", "[red]a 3.000"))


def test_a_terminal_gets_a_table_that_fits_and_a_log_a_line_now_and_then(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("LINES", "10")
    trials = [Trial(number, {"key": "[red]\x07"}, "completed", 9, 1 / number) for number in range(1, 30)]
    trials[0].status = "running"
    terminal, log = Terminal(), io.StringIO()
    for stream in (terminal, log):
        with Progress(stream) as progress:
            progress.note("begun")
            for _ in range(70):
                clock.now += 1
                progress.show_live(lambda lines: leaderboard(trials, ["key"], lines), lambda: "a line")
    assert all(
        part in terminal.getvalue() for part in ("trial-029", "trial-001", "and 24 more", "[red]\\x07")
    )
    assert "trial-025" not in terminal.getvalue()
    assert log.getvalue().splitlines() == ["begun", "a line", "a line"]
