"""Fake servers, and watchers whose clock a test moves."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from gpuprobe.live.phase.stalls import Patience
from gpuprobe.live.watcher import Watcher
from tests.support.common import ROOT
from tests.support.real_servers import free_port

PATIENCE = Patience(stall_after=60)


def until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


class Puppet:
    def __init__(self, script, log, before, env, flags):
        answers, theirs = os.pipe()
        self.port = free_port()
        command = [*before, sys.executable, script, "serve", "--port", self.port, *flags]
        with open(log or os.devnull, "ab") as output:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[theirs],
                env=os.environ | {"PUPPET_ANSWERS": str(theirs), "PYTHONPATH": str(ROOT)} | env,
                text=True,
                start_new_session=True,
            )
        os.close(theirs)
        self._answers = os.fdopen(answers)
        self.pid = int(self("os.getpid()"))

    def __call__(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        return self._answers.readline()

    def freeze(self):
        os.kill(self.pid, signal.SIGSTOP)
        until(lambda: psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)

    def kill(self):
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


@pytest.fixture(name="puppet")
def puppet_fixture(tmp_path):
    started = []

    def start(log=None, name="vllm", before=(), env=None, flags=()):
        script = shutil.copy(ROOT / "tests/support/programs/puppet.py", tmp_path / name)
        started.append(Puppet(script, log, before, env or {}, flags))
        return started[-1]

    yield start
    for one in started:
        one.kill()


@pytest.fixture(name="watch")
def watch_fixture(monkeypatch):
    """Gives `look(seconds)`, which first moves the watcher's clock on by that much."""
    monkeypatch.setattr("gpuprobe.live.sources.target_base._SEARCH_SHARE", float("inf"))
    monkeypatch.setattr("gpuprobe.live.sources.gpus.sampling", lambda *_: contextlib.nullcontext())
    with contextlib.ExitStack() as stack:

        def watch(path=None, pid=None, unit=None):
            if unit:
                watcher = Watcher.of_unit(unit, patience=PATIENCE)
            else:
                watcher = (
                    Watcher.of_pid(pid, path, PATIENCE) if pid else Watcher.of_path(path, PATIENCE)
                )
            stack.callback(watcher.close)
            ahead = []
            watcher.clock = lambda: time.time() + sum(ahead)

            def look(seconds=0):
                ahead.append(seconds)
                return watcher.look()

            return look

        yield watch


def finished_log(puppet, log, *expressions):
    server = puppet(log)
    for expression in expressions:
        server(expression)
    server.kill()
    os.utime(log, (time.time() - 86400,) * 2)
    return log


BEGIN, END = "native.begin_step('decode', 1, 1), until_open_step_is_written()", "native.end_step()"
STEP = f"native.begin_step('decode', 1, 1), {END}"
EMPTY_STEP = f"native.begin_step('empty', 0, 0), {END}"
VLLM = "native.facts(engine={'name': 'vllm'})"


def phase(name, is_open=False):
    ended = "" if is_open else ", 'duration_ns': 1"
    return f"native.facts(phase={{'name': {name!r}, 'start_ns': {time.time_ns()}{ended}}})"
