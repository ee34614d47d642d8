"""The real command line on a pseudo-terminal, with a reader that waits until it is told."""

import os
import pty
import select
import signal
import subprocess

import pytest

from tests.support.common import ROOT, python

ERASE = "\r\x1b[K"
PROGRAM = """
    import sys
    from gpuprobe import cli, loading
    from gpuprobe.model.trace import Trace
    from gpuprobe.render.text import progress_bar
    from gpuprobe.util import errors, progress
    from tests.support.timelines import Timeline

    def read(*_):
        with progress.stage("Reading \\x1b]big" + "g" * 200, 4) as advance:
            advance(1)
            if sys.stdin.readline() == "fail\\n":
                raise errors.GpuprobeError("it is damaged")
        return Trace([Timeline().label(0).graph(1, 4).build()])

    loading.open_inputs = read
    progress_bar._QUIET_SECONDS = float(sys.argv.pop())
    cli.main()
"""


class Terminal:
    def __init__(self, command, quiet_seconds=0.05):
        self.screen, (self.ours, theirs) = "", pty.openpty()
        self.process = subprocess.Popen(
            [*python(PROGRAM), command, "in", str(quiet_seconds)],
            stdin=subprocess.PIPE,
            stdout=theirs,
            stderr=theirs,
            cwd=ROOT,
            env=os.environ | {"TERM": "xterm", "NO_COLOR": "1"},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        os.close(theirs)

    def read_until(self, text=None):
        while not (text and text in self.screen):
            assert select.select([self.ours], [], [], 60)[0], self.screen
            try:
                self.screen += os.read(self.ours, 4096).decode(errors="replace")
            except OSError:
                return

    def finish(self, line=b""):
        self.process.communicate(line, timeout=60)
        self.read_until()
        os.close(self.ours)
        return self.process.returncode


@pytest.mark.parametrize(
    ("command", "ending", "exit_code", "first_words"),
    [
        ("report", "finish", 0, "Input: in"),
        ("steps", "finish", 0, "rank step"),
        ("verify", "fail", 2, "gpuprobe: it is damaged"),
        ("report", "interrupt", 130, ""),
    ],
)
@pytest.mark.slow_after_first
def test_the_bar_is_erased_before_anything_else_is_written(command, ending, exit_code, first_words):
    terminal = Terminal(command)
    terminal.read_until("25%")
    if ending == "interrupt":
        terminal.process.send_signal(signal.SIGINT)
        terminal.process.wait(60)
    assert terminal.finish(b"" if ending == "interrupt" else f"{ending}\n".encode()) == exit_code
    before, *bars, after = terminal.screen.split(ERASE)
    assert before == ""
    assert any(bar.startswith(r"Reading \x1b]big") for bar in bars)
    assert all(len(bar) < 80 and bar.isprintable() for bar in bars)
    assert after.startswith(first_words) and "Reading" not in after


def test_quick_work_shows_no_bar():
    terminal = Terminal("verify", quiet_seconds=60)
    assert terminal.finish() == 0
    assert terminal.screen.startswith("PROVEN") and "\x1b" not in terminal.screen


def test_a_pipe_gets_no_bar():
    slow = PROGRAM.replace("advance(1)", "__import__('time').sleep(0.5)")
    result = subprocess.run(
        [*python(slow), "verify", "in", "0"], input=b"", capture_output=True, cwd=ROOT, timeout=60
    )
    assert (result.returncode, result.stderr) == (0, b"")
