"""Times as users type them, and the choice of steps by time."""

import re
import time
from datetime import datetime, timedelta, timezone

import pytest

import gpuprobe
from gpuprobe.readers import read_inputs
from gpuprobe.util import time_of_day
from gpuprobe.util.errors import GpuprobeError
from gpuprobe.util.time_of_day import SECOND, iso_time, parse_span, parse_time, span_text
from tests.support.commands import give_input, invoke, json_of
from tests.support.common import real_trace
from tests.support.timelines import PREFILL, Timeline, steps

MS = 10**6
NOW = 1_798_698_615 * SECOND  # 2026-12-31 06:30:15 UTC


@pytest.fixture(autouse=True)
def central_european_time():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        time_of_day._local_second.cache_clear()
        yield
    time.tzset()
    time_of_day._local_second.cache_clear()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("2026-12-31 06:30", "2026-12-31T06:30:00.000000+01:00"),
        ("Thu 26-12-31 6:30:15.25", "2026-12-31T06:30:15.250000+01:00"),
        ("06:30:15", "2026-12-31T06:30:15.000000+01:00"),
        ("06:30 UTC", "2026-12-31T07:30:00.000000+01:00"),
        ("2026-07-01", "2026-07-01T00:00:00.000000+02:00"),
        ("2026-12-31T06:30:15Z", "2026-12-31T07:30:15.000000+01:00"),
        ("2026-12-31T06:30:15.000001-0530", "2026-12-31T13:00:15.000001+01:00"),
        ("2026-12-31 06:30:15 +02:00", "2026-12-31T05:30:15.000000+01:00"),
        ("now", "2026-12-31T07:30:15.000000+01:00"),
        ("today", "2026-12-31T00:00:00.000000+01:00"),
        ("yesterday 23:00", "2026-12-30T23:00:00.000000+01:00"),
        ("yesterday UTC", "2026-12-30T01:00:00.000000+01:00"),
        ("-5min", "2026-12-31T07:25:15.000000+01:00"),
        ("1h 10 min ago", "2026-12-31T06:20:15.000000+01:00"),
        ("+5s", "2026-12-31T07:30:20.000000+01:00"),
        ("@1798698615.000007", "2026-12-31T07:30:15.000007+01:00"),
        (datetime(2026, 12, 31, 6, 30), "2026-12-31T06:30:00.000000+01:00"),
        (datetime(2026, 12, 31, tzinfo=timezone.utc), "2026-12-31T01:00:00.000000+01:00"),
    ],
)
def test_times_are_read_as_journalctl_reads_them(typed, meant):
    assert iso_time(parse_time("--since", typed, NOW)) == meant


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("90s", "1m30s"),
        ("1h30m", "1h30m"),
        ("2 days", "2d"),
        ("1.5 Hours", "1h30m"),
        ("250ms", "0.25s"),
        ("1M", "30d10h30m"),
        (timedelta(minutes=5), "5m"),
    ],
)
def test_spans(typed, meant):
    assert span_text(parse_span("--last", typed)) == meant


@pytest.mark.parametrize("typed", ["", "5", "0s", "-5m", "5 fortnights", "5m!", timedelta(), 5])
def test_a_bad_span_names_good_ones(typed):
    with pytest.raises(GpuprobeError, match="as 90s, 5m"):
        parse_span("--last", typed)


@pytest.mark.parametrize(
    "typed", ["", "noon", "UTC", "25:00", "2026-02-30", "06:30+99:00", "@", "5m", "1798698615", 5]
)
def test_a_bad_time_names_a_good_one(typed):
    with pytest.raises(GpuprobeError, match=r"--since .*; write"):
        parse_time("--since", typed)


def serving(periods_ms, wall_clock=((0, NOW + 123),)):
    timeline, now = Timeline(wall_clock=wall_clock and list(wall_clock)), 0
    for period in periods_ms:
        timeline.label(now).kernels(now + 10, 1, recorded=False)
        now += int(period * MS)
    return timeline


def chosen_indexes(*options):
    return [row["index"] for row in json_of("steps", "run", *options)["steps"]]


def test_a_printed_time_chooses_from_exactly_that_step(monkeypatch):
    give_input(monkeypatch, serving([10] * 6))
    printed = json_of("steps", "run")["steps"][2]["time"]
    assert printed == "2026-12-31T07:30:15.020000+01:00"
    assert chosen_indexes("--since", printed) == [2, 3, 4, 5]
    assert chosen_indexes("--until", printed) == [0, 1]
    in_frame = gpuprobe.load("run").steps["time"][2]
    assert in_frame == datetime.fromisoformat(printed)
    assert gpuprobe.load("run", since=in_frame).steps["index"].tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize("wall_clock", [None, [(0, NOW)]])
def test_last_counts_back_from_the_end_of_the_input(monkeypatch, wall_clock):
    give_input(monkeypatch, serving([1000] * 6, wall_clock))
    assert chosen_indexes("--last", "2.5s") == [3, 4, 5]
    assert chosen_indexes("--last", "1000y") == [0, 1, 2, 3, 4, 5]
    chosen = json_of("report", "run", "--last", "2.5s")["chosen"]
    assert chosen["since"] == (wall_clock and "2026-12-31T07:30:17.500000+01:00")
    assert (chosen["last_ns"], chosen["description"]) == (2500 * MS, "steps in the last 2.5s")


def test_a_stepped_clock_moves_times_and_not_durations():
    rows = steps(serving([1000] * 4, [(SECOND, NOW), (2 * SECOND, NOW + 60 * SECOND)]))
    assert [row["time"][14:19] for row in rows] == ["30:15", "30:16", "31:17", "31:18"]
    assert [row["duration_ns"] for row in rows[:3]] == [SECOND] * 3


def test_waiting_for_a_request_does_not_make_a_step_slow():
    timeline = Timeline().label(0).call(5, 30).label(100).call(105, 140)
    rows = steps(timeline.label(10**9, name=PREFILL))
    assert [row["duration_ns"] for row in rows] == [100, 40, None]
    assert [row["time"] for row in rows] == [None] * 3


@pytest.mark.parametrize(
    ("wall_clock", "options", "words"),
    [
        (None, "--since 06:30", "no time of day (its steps cover 2.0 s); choose steps with --last"),
        ([(0, NOW)], "--until 2020-01-01", "2026-12-31 07:30:15.000 to 07:30:17.000 +01:00"),
        ([(0, NOW)], "--since 07:00 --until 06:00", "make --since earlier"),
        ([(0, NOW)], "--since -5min --last 5m", "give one"),
    ],
)
@pytest.mark.parametrize("command", ["verify run", "report run", "steps run", "diff . ."])
def test_a_choice_that_cannot_be_met(monkeypatch, tmp_path, command, wall_clock, options, words):
    monkeypatch.chdir(tmp_path)
    give_input(monkeypatch, serving([1000] * 3, wall_clock))
    with pytest.raises(GpuprobeError, match=re.escape(words)):
        invoke(*command.split(), *options.split())


def test_a_run_is_compared_with_its_own_past(monkeypatch, tmp_path):
    give_input(monkeypatch, serving([10, 10.1] * 200 + [15, 15.1] * 200))
    moment = iso_time(NOW + 4020 * MS)
    apart = json_of("diff", tmp_path, tmp_path, "--old-until", moment, "--new-since", moment)
    assert (apart["same_run"], apart["verdict"]) == (False, "failed")
    assert apart["old"]["name"].endswith("until 2026-12-31 07:30:19.02")
    assert json_of("diff", tmp_path, tmp_path, "--until", moment)["same_run"]


@pytest.mark.parametrize("later", [[10, 10.1], [15, 15.1]])
def test_times_that_overlap_never_pass(monkeypatch, tmp_path, later):
    give_input(monkeypatch, serving([10, 10.1] * 200 + later * 20))
    found = json_of("diff", tmp_path, tmp_path, "--old-until", iso_time(NOW + 4020 * MS))
    assert (found["same_run"], found["verdict"]) == (False, "unknown")
    assert "the two times overlap" in found["message"]


@pytest.mark.parametrize(
    ("name", "day"),
    [
        ("nsys/vllm-2gpu-nccl.sqlite", "2026-08-11T11:1"),
        ("kineto/torch-partial-nccl-v100.json.gz", "2022-08-31T11:34"),
        ("kineto/vllm-full-decode-rtx3090.json.gz", "2025-12-12"),
    ],
)
def test_real_traces_have_the_time_of_their_capture(name, day):
    assert json_of("steps", real_trace(name))["steps"][0]["time"].startswith(day)


def test_a_csv_has_no_wall_clock():
    trace = read_inputs([real_trace("nsys/vllm-2gpu-nccl_cuda_gpu_trace.csv")])
    assert {process.wall_clock for process in trace.processes} == {None}
