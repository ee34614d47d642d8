"""No death or slowness of a process of ours reaches the server."""

import contextlib
import os
import signal
import subprocess

import psutil
import pytest

from tests.support.common import GPUPROBE, python
from tests.support.live_servers import until

# Says each line of its input, which is a Python expression.
SERVER = python("""
    import os, signal, sys
    signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"signal\\n"))
    print(os.getpid(), flush=True)
    for line in sys.stdin:
        print(eval(line), end="", flush=True)
    """)
SIGNS = {
    "relay": "relay.main",
    "keeper": "read -r dismissal",
    "saver": "live.log_saver",
    "metrics": "metrics_server",
    "witness": "cat",
}


class Recorded:
    def __init__(self, folder):
        self.folder, self.log = folder, folder / "output.log"
        self.record = subprocess.Popen(
            [*GPUPROBE, "record", "-o", folder, "--metrics-port", "0", "--", *SERVER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"STARTED_BY_TEST": str(folder)},
            text=True,
            start_new_session=True,
        )
        self.pid = int(self.record.stdout.readline())

    def processes(self):
        """Those that this test has started, found by the variable that they inherit."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("STARTED_BY_TEST") == str(self.folder):
                    yield process, " ".join(process.cmdline())

    def find(self, name):
        if name == "record":
            return [psutil.Process(self.record.pid)]
        is_it = (lambda line: line == "cat") if name == "witness" else (lambda s: SIGNS[name] in s)
        return [process for process, line in self.processes() if is_it(line)]

    def kill(self, names):
        until(lambda: all(map(self.find, {*names, "keeper", "saver"})))
        doomed = [process for name in names for process in self.find(name)]
        # Stopped first, so that they die as if in one instant.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in doomed:
                process.send_signal(number)
        until(lambda: not {process for process, _ in self.processes()} & set(doomed))

    def say(self, expression):
        print(expression, file=self.record.stdin, flush=True)

    def echoes(self, line):
        self.say(repr(f"{line}\n"))
        return self.record.stdout.readline() == f"{line}\n"

    def has_saved(self, text):
        return self.log.exists() and text in self.log.read_text()


@pytest.fixture
def server(tmp_path):
    yield (server := Recorded(tmp_path / "run"))
    for process, _ in list(server.processes()):
        with contextlib.suppress(psutil.Error):
            process.kill()
    server.record.wait()


@pytest.mark.parametrize(
    "rounds",
    [
        ["relay", "relay", "saver"],
        ["keeper", "record relay", "relay", "keeper saver"],
        ["relay keeper saver metrics witness"],
        ["record relay saver metrics witness"],
    ],
    ids="/".join,
)
@pytest.mark.slow_after_first
def test_the_output_flows_and_is_saved_whichever_of_ours_die(server, rounds):
    for number, names in enumerate(rounds):
        server.kill(names.split())
        assert server.echoes("more than a pipe holds " * 20_000)
        assert server.echoes(f"round {number} token=S3CR3T")
        until(lambda: server.has_saved(f"round {number} token=***"))  # noqa: B023
    server.record.stdin.close()
    assert server.record.stdout.read() == ""
    assert server.record.wait() == (-signal.SIGKILL if "record" in " ".join(rounds) else 0)
    until(lambda: not list(server.processes()))


def test_the_rest_of_a_secret_is_not_saved_by_the_next_relay(server):
    server.say("'api_key=S3'")
    assert server.record.stdout.read(10) == "api_key=S3"
    server.kill(["relay"])
    assert server.echoes("CR3T") and server.echoes("next")
    until(lambda: server.has_saved("next"))
    assert "CR3T" not in server.log.read_text()


def test_a_signal_to_the_group_arrives_once_after_the_witness_was_killed(server):
    server.kill(["witness"])
    until(lambda: server.find("witness"))
    os.killpg(server.record.pid, signal.SIGUSR1)
    assert server.record.stdout.readline() == "signal\n"
    until(lambda: server.find("witness"))
    server.record.stdin.close()
    assert (server.record.stdout.read(), server.record.wait()) == ("", 0)


@pytest.mark.slow
def test_no_print_waits_for_masking_or_the_disk(server):
    (saver,) = until(lambda: server.find("saver"))
    saver.suspend()
    for unit, count in ("-", 900_000), ("key=[ ", 150_000), ("--a", 300_000), ("x", 50_000_000):
        server.say(f"{unit!r} * {count} + chr(10)")
        assert server.record.stdout.readline() == unit * count + "\n"
    assert server.echoes("the end")
    saver.resume()
    until(lambda: server.has_saved("left out]\nthe end\n"))
