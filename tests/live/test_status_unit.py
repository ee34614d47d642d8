"""`--unit`, against imitations of systemctl and journalctl."""

import json
import os
import sys
from contextlib import closing

import pytest

from gpuprobe.live.sources.systemd import Journal, Unit
from gpuprobe.util.errors import GpuprobeError
from tests.support.commands import invoke
from tests.support.common import ROOT
from tests.support.live_servers import puppet_fixture, until, watch_fixture  # noqa: F401

LOADING = "(EngineCore pid={pid}) INFO 01-01 00:00:00 [a.py:1] Starting to load model m..."
READY = "(APIServer pid={pid}) INFO:     Application startup complete."
RUNNING = {"ActiveState": "active", "Result": "success", "ExecMainCode": 0, "Restart": "on-failure"}


@pytest.fixture
def systemd(tmp_path, monkeypatch):
    source = (ROOT / "tests/support/programs/fake_systemd.py").read_text()
    for name in "systemctl", "journalctl":
        (tmp_path / name).write_text(f"#!{sys.executable} -IS\n{source}")
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("FAKE_SYSTEMD", str(tmp_path / "unit.json"))

    def have(properties, journal=(), **more):
        unit = {"name": "m.service", "user": False, "properties": properties, "journal": journal}
        (tmp_path / "unit.json").write_text(json.dumps(unit | more))

    return have


def settled(look):
    return until(lambda: "Still reading" not in (status := look()).summary and status)


@pytest.mark.parametrize("user", [False, True])
def test_a_unit_is_followed_through_a_restart(systemd, puppet, watch, user):
    first, look = puppet(name="server"), watch(unit="m.service")
    running = RUNNING | {"MainPID": first.pid, "InvocationID": "a"}
    systemd(running, user=user)
    assert "has no lines from this start" in settled(look).caveats[0]
    journal = [("a", line.format(pid=first.pid)) for line in (LOADING, READY)]
    systemd(running, journal, user=user)
    assert until(lambda: look().takes_requests)

    first.kill()
    killed = {"MainPID": 0, "Result": "oom-kill", "ExecMainCode": 2, "ExecMainStatus": 9}
    systemd(running | killed | {"ActiveState": "activating"}, journal, user=user)
    status = settled(look)
    assert (status.phase, status.exit_code, status.restart_expected) == ("failed", 137, True)
    assert "oom-kill" in status.summary

    second = puppet(name="server")
    running |= {"MainPID": second.pid, "InvocationID": "b"}
    for line, phase in (LOADING, "loading"), (READY, "ready"):
        journal.append(("b", line.format(pid=second.pid)))
        systemd(running, journal, user=user)
        assert until(lambda: settled(look).phase == phase)  # noqa: B023


@pytest.mark.parametrize(
    ("ended", "phase"),
    [
        ({"ActiveState": "failed", "Result": "exit-code", "ExecMainStatus": 2}, "failed"),
        ({"ActiveState": "inactive", "ExecMainStatus": 0}, "stopped"),
    ],
)
def test_wait_gives_up_on_a_unit_that_has_ended_for_good(systemd, ended, phase):
    journal = [("a", line.format(pid=1)) for line in (LOADING, READY)]
    systemd(RUNNING | {"MainPID": 0, "ExecMainCode": 1} | ended, journal)
    result = invoke("wait", "--unit", "m.service", "--format", "json")
    assert (result.exit_code, json.loads(result.stdout)["phase"]) == (1, phase)


@pytest.mark.parametrize(
    ("name", "words"),
    [("other", "no such unit"), *((name, "not a unit name") for name in ("m*", "-H", "a b", ""))],
)
def test_a_unit_that_is_not_there(systemd, name, words):
    systemd(RUNNING)
    with pytest.raises(GpuprobeError, match=words):
        invoke("status", f"--unit={name}")


def test_programs_that_do_not_answer_are_given_up_on(systemd, monkeypatch):
    monkeypatch.setattr("gpuprobe.live.sources.systemd.ANSWER_SECONDS", 0.1)
    unit = Unit("m.service", user=False)
    systemd(RUNNING, hangs="systemctl")
    with pytest.raises(GpuprobeError, match="systemctl gave no answer"):
        unit.state()
    systemd(RUNNING, hangs="journalctl")
    with closing(Journal(unit, "a")) as journal:
        until(lambda: not any(journal.pieces(0)) and not journal.behind)
    assert "journalctl gave no answer" in journal.problem
