import io
import re
import sys

import pytest

from unistream_jax import progress


def test_the_eta_counts_neither_resumed_steps_nor_compilation(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: now}))
    with progress.progress_bar("fit", 1000, "steps") as show:
        for now, done in ((0, 400), (300, 401), (310, 411), (870, 971), (899, 1000)):  # noqa: B007
            show(done, "loss 1")
    assert capsys.readouterr().err.splitlines() == [
        "fit: 400/1000 steps, loss 1",
        "fit: 401/1000 steps, loss 1",
        "fit: 411/1000 steps, loss 1, ETA 10 min",
        "fit: 971/1000 steps, loss 1, ETA 29 s",
        "fit: 1000/1000 steps, loss 1",
    ]


def test_a_bar_in_a_terminal_has_an_eta(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress.progress_bar("read", 9, "files") as show:
        for done in range(4):
            show(done, "")
    assert re.search(r"3/9 files, ETA \d+ s", terminal.getvalue())


def test_silence_ends_with_its_block(capsys):
    with pytest.raises(KeyError), progress.silenced():
        progress.say("inside")
        raise KeyError
    progress.say("outside")
    assert capsys.readouterr().err == "outside\n"
