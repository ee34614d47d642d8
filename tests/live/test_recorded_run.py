"""The live view of a run folder gives the counts that `steps` gives."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import time
from collections import Counter

import pytest
from msgspec.structs import replace

from gpuprobe.analysis.report import build_report
from gpuprobe.live.recording.run import RecordedRun
from gpuprobe.model import recording_format as layout
from gpuprobe.readers.recording.sealed.frames import Content
from gpuprobe.readers.recording.sealed.process_file import ProcessFile
from gpuprobe.util.errors import InputError
from tests.support.commands import invoke
from tests.support.common import GPUPROBE, ROOT, analysed, rows_of, steps_of

VARIED = [sys.executable, "-m", "tests.support.programs.varied_steps"]
COUNTED = ["steps", "declared_steps", "graph_launches", "kernel_launches"]


@pytest.fixture
def start(standin, tmp_path):
    started = []

    def start(*arguments, options=()):
        command = [*GPUPROBE, "record", "--nvml-interval", "0", "-o", tmp_path / "run", *options]
        started.append(
            subprocess.Popen(
                [*command, "--", *VARIED, *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | {"STANDIN": str(standin)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
            )
        )
        return started[-1], tmp_path / "run"

    yield start
    for writer in started:
        writer.terminate()
        writer.communicate()


@pytest.fixture(scope="module")
def finished(standin, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    command = [*GPUPROBE, "record", "-o", folder, "--", *VARIED, "2500", "0"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"STANDIN": str(standin)}, check=True)
    return folder


def counts_of(snapshot):
    return {name: getattr(snapshot, name) for name in COUNTED}


def counts_in(rows):
    def by_kind(field):
        found = {}
        for (kind, path), count in Counter((row["kind"], row[field]) for row in rows).items():
            if path:
                found.setdefault(kind, {})[path] = count
        return found

    launches = [sum(row[name] or 0 for row in rows) for name in COUNTED[2:]]
    return dict(zip(COUNTED, [by_kind("path"), by_kind("declared_path"), *launches], strict=True))


def allreduce_of_last_window(rows):
    window, times = [], []
    for row in rows:
        if row["traced"] is False:
            times = []
        elif row["allreduce_ns"] is not None and row["kind"] in ("decode", "unknown"):
            times.append(row["allreduce_ns"])
            window = times
    return statistics.median(window[-100:]) if window else None


def assert_agrees(run):
    (snapshot,), analysis = run.poll().ranks, analysed(run.folder)
    rows, totals = rows_of(analysis), build_report(analysis).totals
    assert counts_of(snapshot) == counts_in(rows)
    assert snapshot.allreduce_ns_per_step == allreduce_of_last_window(rows)
    assert snapshot.all_graph_launches == totals.graph_launches
    assert snapshot.all_kernel_launches == totals.kernel_launches
    assert not snapshot.ends_early
    return snapshot, rows


@pytest.mark.slow
def test_at_each_pause_of_a_writer(start):
    writer, folder = start(2400, 8)
    run, seen = RecordedRun(folder), []
    while writer.stdout.readline():
        time.sleep(0.15)  # For the recorder to show an open step. All holds if it is late, too.
        (snapshot,), rows = run.poll().ranks, steps_of(folder)
        assert counts_of(snapshot) == counts_in(rows)
        assert snapshot.steps_begun == len(rows) + (snapshot.step_open_since_ns is not None)
        seen.append(snapshot)
        writer.stdin.write(b"\n")
    writer.wait()
    assert len(seen) > 30 and {p.step_open_since_ns is None for p in seen} == {True, False}
    assert [p.moves for p in seen] == sorted(p.moves for p in seen)
    snapshot, rows = assert_agrees(run)
    assert {*snapshot.steps["decode"]} == {"full", "piecewise", "eager", "partial"}
    assert any(row["traced"] and row["index"] > 2000 for row in rows), "a second window"


@pytest.mark.parametrize(
    ("options", "by_ranges"),
    [
        ((), ()),
        (("--timing", "full"), ()),
        (("--step", "step"), ("ranges",)),
    ],
    ids=["sampled", "full", "ranges"],
)
@pytest.mark.slow_after_first
def test_while_a_writer_runs_freely(start, monkeypatch, options, by_ranges):
    monkeypatch.setattr("gpuprobe.live.recording.last_window._REST_PER_WORK", 0)
    # However slow the test, no step gets old.
    monkeypatch.setattr("gpuprobe.live.recording.process._SAMPLER_NS", 10**15)
    writer, folder = start(2400, 3, *by_ranges, options=options)
    run, seen = RecordedRun(folder), []
    while writer.stdout.readline():
        writer.stdin.write(b"\n")
        seen += run.poll().ranks + run.poll().ranks
    writer.wait()
    monkeypatch.setattr("gpuprobe.live.recording.process._SAMPLER_NS", -(10**15))
    _, rows = assert_agrees(run)
    assert_agrees(RecordedRun(folder))
    lengths = [sum(sum(paths.values()) for paths in snapshot.steps.values()) for snapshot in seen]
    assert lengths == sorted(lengths) and len(set(lengths)) > 10
    for snapshot, length in zip(seen, lengths, strict=True):
        assert counts_of(snapshot) == counts_in(rows[:length]) and not snapshot.ends_early


@pytest.fixture(scope="module")
def long_run(long_run_program, tmp_path_factory):
    """It passes its --max-size several times, and runs eager for its last 10,000 steps."""
    folder = tmp_path_factory.mktemp("long") / "run"
    program = [long_run_program, 0, 1, 150_000, time.time_ns() - 10**13, 140_000]
    command = [*GPUPROBE, "record", "-o", folder, "--max-size", "2M", "--", *map(str, program)]
    subprocess.run(command, check=True)
    return folder


@pytest.mark.slow
def test_counts_are_exact_long_after_the_first_steps_were_dropped(long_run):
    found = RecordedRun(long_run).poll()
    (snapshot,), report = (
        found.ranks,
        json.loads(invoke("report", long_run, "--format", "json").stdout),
    )
    assert not list(long_run.glob("processes/*-0.gpsteps"))
    totals = {kind: sum(paths.values()) for kind, paths in snapshot.steps.items()}
    assert totals == {kind: summary["steps"] for kind, summary in report["kinds"].items()}
    assert sum(totals.values()) == snapshot.steps_begun == 150_000
    assert (
        snapshot.steps == snapshot.declared_steps
        and 9000 < snapshot.steps["decode"]["eager"] < 10_000
    )
    assert (
        snapshot.graph_launches == snapshot.steps["decode"]["full"] and snapshot.replayed_share == 0
    )
    assert sum(times.steps for times in snapshot.step_times.values()) == 150_000 - 1
    assert not (snapshot.ends_early or found.caveats)


@pytest.mark.slow
def test_a_poll_reads_only_the_latest_steps_and_a_later_one_nothing_old(long_run, monkeypatch):
    decoded, table = Counter(), Content.table

    def counted(content, name):
        rows = table(content, name)
        decoded[name] += len(rows)
        return rows

    monkeypatch.setattr(Content, "table", counted)
    run = RecordedRun(long_run)
    (first,) = run.poll().ranks
    assert decoded["cells"] and decoded["operations"] and 1000 < decoded["spans"] < 6000
    decoded.clear()
    (second,) = run.poll().ranks
    assert replace(second, polled_ns=first.polled_ns) == first
    assert not (decoded["cells"] or decoded["operations"]) and decoded["spans"] < 500


def test_the_histogram_holds_each_step_whose_successor_has_begun(finished):
    (snapshot,), (file,) = RecordedRun(finished).poll().ranks, finished.glob("processes/*.gprec")
    rows = [row for row in steps_of(finished)[:-1] if row["kind"] != "empty"]
    assert ProcessFile(file).slices and len(ProcessFile(file).unsealed) > 1
    counts = {kind: times.steps for kind, times in snapshot.step_times.items()}
    assert counts == Counter(row["kind"] for row in rows)


def test_the_latest_decode_steps_give_the_share_replayed(finished):
    snapshot, rows = assert_agrees(RecordedRun(finished))
    latest = [row["path"] for row in rows if row["kind"] == "decode"][-100:]
    assert snapshot.replayed_share == (latest.count("full") + latest.count("piecewise")) / 100


@pytest.mark.slow
def test_steps_lost_in_the_middle_are_told_and_do_not_end_the_recording(long_run, tmp_path):
    folder = shutil.copytree(long_run, tmp_path / "run")
    (file,), run = folder.glob("processes/*.gprec"), RecordedRun(folder)
    (before,), data = run.poll().ranks, bytearray(file.read_bytes())
    data[data.index(ProcessFile(file).slices[1].stored) + 9] ^= 1
    file.write_bytes(data)
    assert counts_of(run.poll().ranks[0]) == counts_of(before)
    found = RecordedRun(folder).poll()
    assert found.ranks[0].graph_launches < before.graph_launches
    assert found.ranks[0].steps_begun == 150_000 and not found.ranks[0].ends_early
    assert "missing from its counts" in " ".join(found.caveats)


def test_counts_outlast_their_file(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    (file,), run = folder.glob("processes/*.gprec"), RecordedRun(folder)
    (before,) = run.poll().ranks
    for spoil, words in (
        (lambda: os.truncate(file, layout.RING_OFFSET), "damaged or truncated"),
        (lambda: os.truncate(file, 0), "cannot be read"),
        (lambda: shutil.rmtree(folder), "deleted"),
    ):
        spoil()
        found = run.poll()
        assert counts_of(found.ranks[0]) == counts_of(before) and found.ranks[0].ends_early
        assert found.ranks[0].moves == before.moves and words in " ".join(found.caveats)


def test_files_that_hold_no_recording(tmp_path, monkeypatch):
    run = RecordedRun(tmp_path / "run")
    assert run.poll().ranks == run.poll().caveats == []
    (processes := tmp_path / "run/processes").mkdir(parents=True)
    (processes / "1-1.gprec").touch()
    (processes / "2-2.gprec").write_bytes(b"GPUPROBE" + b"\xff" * 5000)
    (processes / "3-3.gprec").mkdir()
    os.mkfifo(processes / "4-4.gprec")
    found = run.poll()
    assert not found.ranks and [caveat.split()[2][0] for caveat in found.caveats] == [*"1234"]

    def refuse(_):
        raise PermissionError

    monkeypatch.setattr(os, "listdir", refuse)
    with pytest.raises(InputError, match="as the folder's owner"):
        run.poll()


@pytest.mark.parametrize("version", [1, 2])
def test_recordings_of_each_format(tmp_path, version):
    with tarfile.open(ROOT / f"tests/data/synthetic-format-{version}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = next(tmp_path.rglob("manifest.json")).parent
    ranks, rows = RecordedRun(folder).poll().ranks, steps_of(folder)
    assert [snapshot.rank for snapshot in ranks] == sorted({row["rank"] for row in rows}) != []
    for snapshot in ranks:
        own = [row for row in rows if row["rank"] == snapshot.rank]
        assert counts_of(snapshot) == counts_in(own)
        assert snapshot.allreduce_ns_per_step == allreduce_of_last_window(own)
