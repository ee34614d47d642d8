"""Reports and their cache. A script stands in for nsys where it has to count, wait or fail."""

import gzip
import os
import signal
import subprocess
import time

import pytest

from gpuprobe.readers import is_input
from gpuprobe.readers.common import cache
from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import Scenario, build_schedule
from tests.support.common import GPUPROBE, ROOT
from tests.support.stats_csv import (
    API_SUM,
    GPU,
    POINTER,
    TOTALS,
    caveats_of,
    pair,
    refusal,
    totals_of,
    write,
)

HEAD = b"NVIDIA Tegra Profiler Report 1.\n"
TOO_OLD = (
    "Report was created in Nsight Systems version (2027.1.1), newer than your current version "
    "(2025.3.2)."
)


class StandIn:
    """Its reports are a line, an export, and a tail of 17 bytes."""

    def __init__(self, folder):
        self.folder = folder
        self.script, self.calls = folder / "nsys", write(folder / "calls", "")
        self.behave("")

    def behave(self, first):
        self.script.write_text(
            '#!/bin/sh\n[ "$1" = --version ] && exec echo NVIDIA Nsight Systems version 2025.3.2\n'
            f"echo $$ >> '{self.calls}'\n{first}\n"
            "tail -n +2 report.* | head -c -17 > export.sqlite\n"
        )
        self.script.chmod(0o755)

    @property
    def pids(self):
        return [int(pid) for pid in self.calls.read_text().split()]

    def export(self, steps=3):
        path = self.folder / f"{steps}.sqlite"
        if not path.exists():
            write_nsys(build_schedule(Scenario(steps=steps, layers=1, ranks=1)), path)
        return path.read_bytes()

    def report(self, steps=3, version=b"2025.3.2"):
        return HEAD + self.export(steps) + b"2\x09" + version + b"0:[END]"


@pytest.fixture
def tool(tmp_path_factory, monkeypatch, private_cache):
    tool = StandIn(tmp_path_factory.mktemp("tool"))
    tool.cache = private_cache
    monkeypatch.setenv("GPUPROBE_NSYS", str(tool.script))
    return tool


def replays(*paths):
    return totals_of(*paths)["graph_launches"]


def test_a_report_is_exported_once_and_again_when_it_changes(tool, tmp_path):
    path = write(tmp_path / "r.nsys-rep", tool.report(3))
    assert [replays(path), replays(path), len(tool.pids)] == [3, 3, 1]
    before = path.stat()
    write(path, tool.report(4))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert replays(path) == 4
    assert tool.cache.stat().st_mode & 0o777 == 0o700
    assert os.listdir(tmp_path) == ["r.nsys-rep"]
    tool.script.unlink()
    assert replays(path) == 4


def test_a_damaged_export_in_the_cache_is_made_again(tool, tmp_path):
    path = write(tmp_path / "r", gzip.compress(tool.report()))
    assert replays(path) == 3
    (kept,) = tool.cache.iterdir()
    kept.write_bytes(tool.export()[:5000])
    assert [replays(path), replays(path), len(tool.pids)] == [3, 3, 2]


def test_the_cache_drops_what_was_used_longest_ago_and_is_not_in_use(tool, tmp_path, monkeypatch):
    paths = {steps: write(tmp_path / f"{steps}", tool.report(steps)) for steps in (2, 3, 4)}
    monkeypatch.setattr(cache, "MAX_BYTES", len(tool.export(2)) + len(tool.export(4)))
    abandoned = write(tool.cache.parent / "abandoned/export.sqlite", "x").parent
    assert [replays(paths[steps]) for steps in (2, 3, 2)] == [2, 3, 2]
    os.utime(abandoned, (1, 1))
    abandoned.rename(tool.cache / "gpuprobe-scratch-killed")
    assert [replays(paths[steps]) for steps in (4, 2, 4)] == [4, 2, 4]
    assert (len(tool.pids), len(os.listdir(tool.cache))) == (3, 2)

    monkeypatch.setattr(cache, "MAX_BYTES", 0)
    with cache.entry(next(tool.cache.iterdir()).stem) as in_use:
        assert replays(paths[3]) == 3
        assert in_use.exists() and len(os.listdir(tool.cache)) == 2


@pytest.mark.parametrize("flaw", ["cannot be made", "is open to others"])
def test_with_no_usable_cache_nothing_is_kept(tool, tmp_path, monkeypatch, flaw):
    if flaw == "cannot be made":
        monkeypatch.setenv("GPUPROBE_CACHE", str(tool.calls / "cache"))
    else:
        tool.cache.mkdir()
        tool.cache.chmod(0o777)
    path = write(tmp_path / "r", tool.report())
    assert [replays(path), replays(path), len(tool.pids)] == [3, 3, 2]


def test_the_cache_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("GPUPROBE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.location() == tmp_path / "gpuprobe/exports"


def test_ctrl_c_ends_nsys_and_spoils_no_other_run(tool, tmp_path):
    path = write(tmp_path / "r", tool.report())
    tool.behave(f"[ $(wc -l < '{tool.calls}') = 1 ] && echo half > export.sqlite && exec sleep 60")
    slow = subprocess.Popen(
        [*GPUPROBE, "report", path],
        cwd=ROOT,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not list(tool.cache.glob("*/export.sqlite")) and slow.poll() is None:
        time.sleep(0.02)
    assert replays(path) == 3
    slow.send_signal(signal.SIGINT)
    assert slow.wait(30) != 0
    assert not os.path.exists(f"/proc/{tool.pids[0]}")
    assert [entry.suffix for entry in tool.cache.iterdir()] == [".export"]


@pytest.mark.parametrize(
    ("behaviour", "version", "words"),
    [
        (f"echo '{TOO_OLD}'; exit 1", b"2025.3.2", "nsys 2025.3.2 is older than the report"),
        ("exit 1", b"2026.1.1", "older than the report, which is from 2026.1.1"),
        ("echo '[==5%   ]Exportation error: no'; exit 1", b"2025.3.2", "(Exportation error: no)"),
        ("exit 0", b"2025.3.2", "could not export"),
        ("echo SQLite format 3 > export.sqlite; exit 0", b"2025.3.2", "truncated"),
        ("touch report.nsys-rep", b"2025.3.2", "changed while it was read"),
    ],
)
def test_a_failed_export_names_the_report_and_the_cause(tool, tmp_path, behaviour, version, words):
    path = write(tmp_path / "r", tool.report(version=version))
    os.utime(path, (1, 1))
    tool.behave(behaviour)
    message = refusal(path)
    assert message.startswith(f"{path}: ") and words in message
    assert not os.listdir(tool.cache)


def test_an_older_nsys_that_manages_is_said_and_not_kept(tool, tmp_path):
    tool.behave("case $* in *json*) echo \"unrecognised option '--include-json'\"; exit 1; esac")
    path = write(tmp_path / "r", tool.report(version=b"2026.1.1"))
    assert "may lack events" in caveats_of(path)
    assert not os.listdir(tool.cache)


def test_a_missing_nsys_is_said_even_in_a_folder(tool, tmp_path):
    path = write(tmp_path / "r.nsys-rep", tool.report())
    tool.script.unlink()
    assert "was not found" in refusal(tmp_path) and "GPUPROBE_NSYS" in refusal(path)
    assert is_input(path, [tmp_path])


def test_the_forms_of_one_capture_count_once_and_need_no_nsys(tool, tmp_path):
    report = write(tmp_path / "r.nsys-rep", tool.report())
    files = [*pair(tmp_path), report, write(tmp_path / "r.sqlite", tool.export())]
    assert (replays(tmp_path), tool.pids) == (3, [])
    assert replays(*files) == 3
    assert "repeat a trace that was read: r.nsys-rep" in caveats_of(tmp_path)
    write(tmp_path / "r.sqlite", POINTER)
    assert replays(tmp_path) == 3
    write(report, tool.report(4))
    tool.script.unlink()
    assert totals_of(tmp_path) == TOTALS
    assert "instead of r.nsys-rep: only nsys can read" in caveats_of(tmp_path)


def test_an_export_older_than_its_report_is_not_trusted(tool, tmp_path):
    os.utime(write(tmp_path / "r.sqlite", tool.export(3)), (1, 1))
    write(tmp_path / "r.nsys-rep", tool.report(4))
    tool.behave("exit 1")
    assert replays(tmp_path) == 3 and "may be of an earlier run" in caveats_of(tmp_path)
    tool.behave("")
    assert replays(tmp_path) == 4


def test_forms_with_unlike_names_are_compared(tool, tmp_path):
    export = write(tmp_path / "a", tool.export())
    summary = write(tmp_path / "c", API_SUM + "1.0,9,3,1.0,cudaGraphLaunch\n")
    assert replays(write(tmp_path / "b", tool.report()), export, summary) == 3
    assert "a CSV has no host" in refusal(export, write(tmp_path / "d", GPU))
