"""Torch profiler traces that span many blocks, end early, or pass the limits."""

import gzip
import json

import pytest

from gpuprobe.analysis.report import build_report
from gpuprobe.readers.torch import json_events
from gpuprobe.readers.torch.json_events import EventStream
from gpuprobe.synthetic.schedule import Scenario, build_schedule
from gpuprobe.util import files
from gpuprobe.util.errors import InputError
from tests.support.common import (
    analysed,
    assert_known_answers,
    column,
    real_trace,
    rows_of,
    run,
    steps_of,
    unwrapped,
)
from tests.support.torch_writer import write_torch

# Each holds something that looks like the place between two events.
EVENTS = [
    {"name": 'a},{"b', "n": -1.5e3},
    {"name": "ends in },{", "args": {"list": [{"x": True}, {"x": None}], "traceEvents": []}},
    {"name": "µs \\"},
] * 3
HEAD = {"note": {"traceEvents": [1]}, "schemaVersion": 1}
TAIL = {"deviceProperties": [{"id": 0}, {"id": 1}], "baseTimeNanoseconds": 5}
DOCUMENT = json.dumps(HEAD | {"traceEvents": EVENTS} | TAIL).encode()


def streamed(data, block_bytes):
    blocks = (data[at : at + block_bytes] for at in range(0, len(data), block_bytes))
    stream = EventStream(blocks, dict)
    return [event for events in stream for event in events], stream


def test_blocks_of_any_size_give_the_same_events_and_fields():
    for size in range(1, len(DOCUMENT) + 1):
        events, stream = streamed(DOCUMENT, size)
        assert events == EVENTS and not stream.is_cut_off
        fields = {key: json.loads(bytes(stream.fields[key])) for key in HEAD | TAIL}
        assert fields == HEAD | TAIL


@pytest.mark.parametrize("block_bytes", [7, 100, 10**6])
@pytest.mark.parametrize("padding", [b"", bytes(9)])
def test_a_cut_anywhere_gives_exactly_the_complete_events(block_bytes, padding):
    first = DOCUMENT.index(b'[{"name"') + 1
    ends = [first + len(json.dumps(EVENTS[: n + 1])) - 2 for n in range(len(EVENTS))]
    for cut in range(first, len(DOCUMENT)):
        events, stream = streamed(DOCUMENT[:cut] + padding, block_bytes)
        assert events == EVENTS[: sum(end <= cut for end in ends)] and stream.is_cut_off


@pytest.mark.parametrize("path", ["full", "piecewise", "eager"])
def test_known_answers_from_one_file_for_each_rank(tmp_path, monkeypatch, path):
    monkeypatch.setattr(files, "BLOCK_BYTES", 5000)
    schedule = build_schedule(Scenario(path=path, ranks=2, slow_rank=1, steps=3, layers=4))
    for rank in range(2):
        write_torch(schedule, rank, tmp_path / f"rank{rank}.json", frames=1)
    rows = steps_of(tmp_path)
    assert_known_answers([row for row in rows if not row["edge"]], schedule)
    assert column(rows, "allreduce_bytes") == [9 * 12288 if path == "eager" else None] * 6
    assert all(column(rows, "synthetic"))


@pytest.fixture
def replayed(tmp_path):
    path = tmp_path / "whole.json"
    write_torch(build_schedule(Scenario(ranks=1, steps=4, layers=3)), 0, path)
    return path


def test_a_killed_servers_trace_neither_proves_nor_fails_nor_changes_a_step(replayed, tmp_path):
    data, whole = replayed.read_bytes(), steps_of(replayed)
    known_steps = set()
    for cut in range(200, len(data), len(data) // 60):
        (tmp_path / "cut.json").write_bytes(data[:cut])
        analysis = analysed(tmp_path / "cut.json")
        report = build_report(analysis)
        assert report.verdict.verdict == "unknown" and not report.totals.complete
        assert any("cut.json is truncated" in caveat for caveat in report.caveats)
        known = [row for row in rows_of(analysis) if row["path"] != "unknown"]
        for row in known[-1:]:  # As at the end of a timing window, it lasts until the next begins.
            own = whole[row["index"]]["duration_ns"]
            assert own <= row["duration_ns"] <= max(own, row["period_ns"])
            row["duration_ns"] = own
        assert known == whole[: len(known)]
        known_steps.add(len(known))
    assert known_steps == {0, 1, 2, 3}


def test_a_cut_gzip_file_gives_a_report_and_the_warning(replayed, tmp_path):
    packed = gzip.compress(replayed.read_bytes())
    (tmp_path / "cut.gz").write_bytes(packed[: len(packed) * 9 // 10])
    result = run("report", tmp_path / "cut.gz")
    assert result.returncode == 0
    assert "cut.gz is truncated" in unwrapped(result.stdout) and "Decode step" in result.stdout


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        (b'{"args": {"a": ' + b"[" * 200_000 + b"]" * 200_000 + b"}}", "nested too deeply"),
        (b'{"name": "' + b"x" * 3_000_000 + b'"}', "over 1 MiB"),
        (b'{"name": "a" "cat": "b"}', "damaged"),
        (b'{"ph": "X", "cat": "kernel", "ts": 1e300, "dur": 1}', "out of range"),
    ],
    ids=["deep", "long", "invalid", "late"],
)
def test_limits_and_damage(replayed, monkeypatch, event, cause):
    monkeypatch.setattr(json_events, "MOST_PART_BYTES", 1 << 20)
    head, opening, rest = replayed.read_bytes().partition(b'"traceEvents": [')
    replayed.write_bytes(head + opening + event + b"," + rest)
    with pytest.raises(InputError, match=cause):
        analysed(replayed)


def test_a_cut_rank_that_lost_its_base_time_is_no_second_run(tmp_path):
    schedule = build_schedule(Scenario(ranks=2, steps=3, layers=1))
    for rank in range(2):
        write_torch(schedule, rank, path := tmp_path / f"{rank}.json")
        data = path.read_bytes()[:-1] + b', "baseTimeNanoseconds": 1700000000000000000}'
        path.write_bytes(data[:-200] if rank else data)
    assert [rank.number for rank in analysed(tmp_path).ranks] == [0, 1]


@pytest.mark.parametrize(
    ("name", "cuts"),
    [
        ("torch-eager.json", range(2_280_000, 2_580_000, 20_000)),
        ("torch-partial-nccl-v100.json.gz", [28_069_739]),
    ],
)
def test_a_cut_among_batches_in_no_order_shows_no_short_step(tmp_path, name, cuts):
    trace = real_trace(f"kineto/{name}")
    data, whole = b"".join(files.Content(trace)), steps_of(trace)
    for cut in cuts:
        (tmp_path / "cut.json").write_bytes(data[:cut])
        rows = steps_of(tmp_path / "cut.json")
        assert rows, cut
        for row in rows:
            assert row["kernel_launches"] in (None, whole[row["index"]]["kernel_launches"])


@pytest.mark.parametrize("content", [bytes(5000), b'{"schemaVer', b"\xfd7zXZ\0"])
def test_a_damaged_rank_in_a_folder_blocks_the_proof(replayed, tmp_path, content):
    (tmp_path / "latest.log").symlink_to("gone")
    assert build_report(analysed(tmp_path)).verdict.verdict == "proven"
    (tmp_path / "rank1.pt.trace.json").write_bytes(content)
    assert build_report(analysed(tmp_path)).verdict.verdict == "unknown"


def test_two_runs_that_share_a_name_are_refused(replayed, tmp_path):
    other = tmp_path / "other"
    write_torch(build_schedule(Scenario(path="eager", ranks=1, steps=4, layers=3)), 0, other)
    (tmp_path / "whole.json.gz").write_bytes(gzip.compress(other.read_bytes()))
    with pytest.raises(InputError, match="second run"):
        analysed(replayed, tmp_path / "whole.json.gz")


def test_the_summary_of_another_run_is_refused(replayed):
    with pytest.raises(InputError, match="second run"):
        analysed(replayed, real_trace("nsys/mamba_cuda_api_sum.csv"))
