"""The live view of a run folder gives the counts that `steps` gives."""

import os
import random
import shutil
import statistics
import subprocess
import sys
import tarfile
from collections import Counter

import pytest

from gpuprobe.analysis.report import build_report
from gpuprobe.errors import InputError
from gpuprobe.live.recorded import RecordedRun
from gpuprobe.readers import recording_stretch
from gpuprobe.record.format import HEADER_BYTES
from tests.support import GPUPROBE, ROOT, analysed, rows_of, steps_of
from tests.test_damaged_recordings import garble_page, truncate, zero_page

VARIED = [sys.executable, "-m", "tests.programs.varied_steps"]
COUNTED = ["steps", "declared_steps", "graph_launches", "kernel_launches"]


@pytest.fixture
def short_stretches(monkeypatch):
    for name, most in zip(recording_stretch.MOST_RECORDS, (190, 1500, 300, 200, 900), strict=True):
        monkeypatch.setitem(recording_stretch.MOST_RECORDS, name, most)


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


def counts_of(pulse):
    return {name: getattr(pulse, name) for name in COUNTED}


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
    (pulse,), analysis = run.poll().ranks, analysed(run.folder)
    rows, totals = rows_of(analysis), build_report(analysis).totals
    assert counts_of(pulse) == counts_in(rows)
    assert pulse.allreduce_ns_per_step == allreduce_of_last_window(rows)
    assert pulse.all_graph_launches == totals.graph_launches
    assert pulse.all_kernel_launches == totals.kernel_launches
    assert not pulse.ends_early
    return pulse, rows


def test_at_each_pause_of_a_writer(start):
    writer, folder = start(2400, 8)
    run, seen = RecordedRun(folder), []
    while writer.stdout.readline():
        (pulse,), rows = run.poll().ranks, steps_of(folder)
        assert counts_of(pulse) == counts_in(rows)
        assert pulse.steps_begun == len(rows) + (pulse.step_open_since_ns is not None)
        assert run.poll().ranks[0].moves == pulse.moves
        seen.append(pulse)
        writer.stdin.write(b"\n")
    writer.wait()
    assert len(seen) > 30 and {p.step_open_since_ns is None for p in seen} == {True, False}
    assert [p.moves for p in seen] == sorted({p.moves for p in seen})
    pulse, rows = assert_agrees(run)
    assert {*pulse.steps["decode"]} == {"full", "piecewise", "eager", "partial"}
    assert any(row["traced"] and row["index"] > 2000 for row in rows), "a second window"


@pytest.mark.parametrize(
    ("options", "by_ranges"),
    [((), ()), (("--timing", "full"), ()), (("--step", "step"), ("ranges",))],
    ids=["sampled", "full", "ranges"],
)
def test_while_a_writer_runs_freely(start, short_stretches, monkeypatch, options, by_ranges):
    monkeypatch.setattr("time.time_ns", lambda: 0)  # However slow the test, no step gets old.
    writer, folder = start(2400, 3, *by_ranges, options=options)
    run, seen = RecordedRun(folder), []
    while writer.stdout.readline():
        writer.stdin.write(b"\n")
        seen += run.poll().ranks + run.poll().ranks
    writer.wait()
    monkeypatch.setattr("time.time_ns", lambda: 2**61)
    _, rows = assert_agrees(run)
    assert_agrees(RecordedRun(folder))
    lengths = [sum(sum(paths.values()) for paths in pulse.steps.values()) for pulse in seen]
    assert lengths == sorted(lengths) and len(set(lengths)) > 10
    for pulse, length in zip(seen, lengths, strict=True):
        assert counts_of(pulse) == counts_in(rows[:length]) and not pulse.ends_early


def test_a_later_poll_does_not_read_old_records(finished, monkeypatch):
    read, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *given: read.append(preadv(*given)))
    run = RecordedRun(finished)
    first = run.poll()
    read.clear()
    assert counts_of(run.poll().ranks[0]) == counts_of(first.ranks[0])
    assert 0 < len(read) <= 24, "the last block of each kind, and again after its marks"
    assert first.synthetic and first.pids == [first.ranks[0].pid]


def test_the_latest_decode_steps_give_the_share_replayed(finished):
    pulse, rows = assert_agrees(RecordedRun(finished))
    latest = [row["path"] for row in rows if row["kind"] == "decode"][-100:]
    assert pulse.replayed_share == (latest.count("full") + latest.count("piecewise")) / 100


def test_a_step_with_more_records_than_a_stretch(record, short_stretches):
    program = """
        for kernels in 2, 4000, 2:
            with step("decode"):
                for _ in range(kernels):
                    gpu.allreduce(8)
        gpu.driver.standin_wait_for_gpu()
        """
    assert assert_agrees(RecordedRun(record(program)))[0].kernel_launches == 4004


@pytest.mark.parametrize("damage", [truncate, zero_page, garble_page])
def test_the_steps_before_damage_are_counted(finished, tmp_path, short_stretches, damage):
    folder = shutil.copytree(finished, tmp_path / "run")
    (file,) = folder.glob("processes/*.gprec")
    data, lengths = file.read_bytes(), set()
    true_rows = steps_of(finished)
    for seed in range(10):
        file.write_bytes(damage(data, random.Random(seed)))
        found = RecordedRun(folder).poll()
        steps = found.ranks[0].steps if found.ranks else {}
        length = sum(sum(paths.values()) for paths in steps.values())
        lengths.add(length)
        # `steps` also doubts what precedes damage in a file's unused room.
        assert steps == counts_in(true_rows[:length])["steps"]
        assert length >= sum(len(rank.places) for rank in analysed(folder).ranks)
        if length < len(true_rows):
            assert all(pulse.ends_early for pulse in found.ranks)
            assert "damaged or truncated" in " ".join(found.caveats)
    assert len(lengths) > 2


def test_counts_outlast_their_file(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    (file,), run = folder.glob("processes/*.gprec"), RecordedRun(folder)
    (before,) = run.poll().ranks
    for spoil, words in (
        (lambda: os.truncate(file, HEADER_BYTES), "damaged or truncated"),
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
    monkeypatch.setattr("time.time_ns", lambda: 10**18)
    (processes / f"5-{10**18}.gprec").touch()  # Its header is about to be written.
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
    assert [pulse.rank for pulse in ranks] == sorted({row["rank"] for row in rows}) != []
    for pulse in ranks:
        own = [row for row in rows if row["rank"] == pulse.rank]
        assert counts_of(pulse) == counts_in(own)
        assert pulse.allreduce_ns_per_step == allreduce_of_last_window(own)
