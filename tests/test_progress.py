import os
import select
import sys
import time

import pytest

from fuseline import progress


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(progress, "_lines", {})
    monkeypatch.setattr(progress, "REFRESH_SECONDS", 0.01)


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_shows_a_long_wait_as_text_and_then_clears_it(quick, monkeypatch):
    reader, writer = os.openpty()
    with os.fdopen(writer, "w") as terminal, os.fdopen(reader, "rb", 0) as screen, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        with progress.waiting("a short one"):
            pass
        with progress.waiting("outer"), progress.waiting("reading \x1b[2Jm.onnx"):
            patch.setattr(progress, "QUIET_SECONDS", 0)
            assert select.select([screen], [], [], 30)[0]
            shown = screen.read(999).decode()
        terminal.write("|"), terminal.flush()
        while not shown.endswith("|"):
            shown += screen.read(999).decode()
    first, *_, last = filter(None, shown[:-1].split("\r"))
    assert first.startswith("Fuseline: reading \\x1b[2Jm.onnx (") and last == " " * len(first)


def test_a_pipe_gets_nothing(quick, monkeypatch, capfd):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with progress.waiting("compiling"):
        time.sleep(0.1)
    assert capfd.readouterr() == ("", "")
