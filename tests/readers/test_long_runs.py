"""Runs that are too long to be read or kept whole, against the same run read singly."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import gpuprobe
from gpuprobe.analysis.listing import rows_of
from gpuprobe.analysis.report import build_report
from gpuprobe.loading import Input
from gpuprobe.model.selection import Choice, Indexes
from gpuprobe.model.step_fields import StepKind
from gpuprobe.readers.recording.sealed import frames
from gpuprobe.record.environment import Options, recording_environment
from gpuprobe.record.open_folder import create_or_join
from gpuprobe.upgrade.diff.sides import side_of_analysis
from gpuprobe.util.time_of_day import iso_time, period_text
from tests.support.common import PRELUDE, analysed, as_json, column, python, run, unwrapped
from tests.support.html_pages import charts_for
from tests.support.programs.long_run import (
    EAGER_FROM,
    SLOW_FROM,
    SMALL,
    START_NS,
    STEPS,
    folder_bytes,
    serve,
)

KILLS = 500


@pytest.fixture(scope="module")
def whole(long_run_program, tmp_path_factory):
    serve(long_run_program, folder := tmp_path_factory.mktemp("whole") / "run", 1 << 30)
    return folder


@pytest.fixture(scope="module")
def truth(whole):
    analysis = analysed(whole)
    assert [rank.steps["index"].tolist() for rank in analysis.ranks] == [list(range(STEPS))] * 2
    return analysis


def summary(folder, **choice):
    return Input([folder], None, Choice(**choice)).summary


def counts(report):
    exact = ("steps", "paths", "declared_paths", "reasons", "requests", "kernel_launches")
    kinds = {name: [getattr(kind, field) for field in exact] for name, kind in report.kinds.items()}
    return kinds, report.verdict.checks[0].ranks, [rank.steps for rank in report.ranks]


@pytest.mark.parametrize("kept", ["whole", pytest.param("capped", marks=pytest.mark.slow)])
def test_counts_are_exact_and_percentiles_within_one_percent(request, truth, kept):
    analysis = summary(request.getfixturevalue(kept))
    assert all(len(rank.places) < STEPS / 8 for rank in analysis.ranks), "few are read singly"
    report, known = build_report(analysis), build_report(truth)
    assert counts(report) == counts(known)
    assert report.verdict.message == known.verdict.message and report.verdict.verdict == "failed"
    for name in "graph_launches", "kernel_launches", "captured_launches":
        assert getattr(report.totals, name) == getattr(known.totals, name) > 0
    for kind in "decode", "mixed":
        for field in "period_ns", "duration_ns", "tokens", "padded_tokens":
            found, true = (getattr(one.kinds[kind], field) for one in (report, known))
            for point in "p10", "median", "p90", "p99":
                assert getattr(found, point) == pytest.approx(getattr(true, point), rel=0.01)
    lost, known_lost = (
        next(f.evidence for f in one.findings if f.id == "graphs-lost") for one in (report, known)
    )
    assert lost == known_lost and lost["first_step"] == EAGER_FROM
    assert [(change.what, change.index) for change in report.changes] == [
        ("step_time", pytest.approx(SLOW_FROM, abs=20)),
        ("path", EAGER_FROM),
    ]


def test_a_step_takes_under_32_bytes(whole):
    assert folder_bytes(whole) / (2 * STEPS) < 32


@pytest.mark.slow
def test_the_charts_count_every_step(capped, truth):
    found, known = (charts_for(analysis).timeline for analysis in (summary(capped), truth))
    assert [(lane.kind, lane.path, lane.steps, lane.first_index) for lane in found.lanes] == [
        (lane.kind, lane.path, lane.steps, lane.first_index) for lane in known.lanes
    ]
    assert [int(line.steps.sum()) for line in found.lines] == [STEPS] * 2
    assert (found.lines[0].steps == np.diff(found.edges)).all()


@pytest.mark.slow
def test_at_the_limit_the_oldest_steps_go_and_the_output_says_from_when(capped, truth):
    result = run("steps", capped, "--format", "csv", "--rank", 0)
    indexes = [int(line.split(",")[1]) for line in result.stdout.splitlines()[1:]]
    recording = as_json("report", capped, "--rank", 0)["ranks"][0]["recording"]
    first = recording["single_steps_from_index"]
    assert EAGER_FROM < first < STEPS - 1000 and recording["steps"] == STEPS
    assert indexes == sorted(set(indexes)) and len(indexes) < STEPS - first + 10_000
    assert {*range(100), *range(EAGER_FROM - 5, EAGER_FROM + 5), *range(first, STEPS)} <= {*indexes}
    assert recording["single_steps_from"] == iso_time(int(truth.ranks[0].steps["time"][first]))
    for output in result.stderr, run("verify", capped).stdout, run("report", capped).stdout:
        assert "Per-step records are kept from 2026-09-" in unwrapped(output)


@pytest.mark.slow
def test_ranks_keep_the_same_thinning_choice_of_windows(capped, whole):
    def windows(folder):
        found = {}
        for file in folder.glob("processes/*.gpwindow"):
            process, window = file.stem.split(".")
            found.setdefault(process, set()).add(int(window.split("-")[1]))
        return list(found.values())

    kept = set.intersection(*windows(capped))
    assert 2 <= len(kept) < len(windows(whole)[0]) and max(kept) > 0.8 * STEPS
    assert summary(capped).ranks[0].steps["wall_ns"].max() > 0


@pytest.mark.parametrize(
    ("kept", "count", "kinds"),
    [
        ("whole", 5, ()),
        ("whole", 3000, ("decode",)),
        pytest.param("capped", 5, (), marks=pytest.mark.slow),
        pytest.param("capped", 9, ("decode",), marks=pytest.mark.slow),
    ],
)
def test_the_slowest_steps_of_the_whole_life(request, truth, kept, count, kinds):
    analysis = summary(request.getfixturevalue(kept), slowest=count, kinds=kinds, ranks=(1,))
    steps = truth.ranks[1].steps
    times = np.where((steps["kind"] == StepKind.DECODE) | (not kinds), steps["period_ns"], 0)
    found = column(list(rows_of(analysis)), "index")
    # A timed step's own time differs a little from its period.
    assert len(set(found) & set(np.argsort(-times)[:count].tolist())) >= count * 0.99
    assert len(found) == count


@pytest.mark.slow
def test_a_list_that_may_lack_a_dropped_step_says_so(capped):
    assert "may be missing" in run("steps", capped, "--slowest", 3000).stderr
    assert "may be missing" not in run("steps", capped, "--slowest", 3).stderr


@pytest.mark.parametrize(("first", "last"), [(1234, 77_777), (49_990, 50_010), (60_001, STEPS - 1)])
def test_a_choice_by_index_or_time_counts_just_those(whole, truth, first, last):
    rank = truth.ranks[0]
    chosen = (rank.steps["index"] >= first) & (rank.steps["index"] <= last)
    known = np.bincount(rank.steps["kind"][chosen])
    times = rank.steps["time"]
    for choice in (
        {"indexes": Indexes(first, last)},
        {"since": int(times[first]), "until": int(times[last]) + 1},
    ):
        report = build_report(summary(whole, ranks=(0,), **choice))
        assert report.ranks[0].steps == last - first + 1
        assert report.kinds["decode"].steps == known[StepKind.DECODE]


@pytest.mark.slow
def test_a_time_whose_steps_are_gone_is_counted_by_whole_slices_and_says_so(capped, truth):
    since, until = (iso_time(int(truth.ranks[0].steps["time"][index])) for index in (9001, 20_001))
    report = as_json("report", capped, "--since", since, "--until", until, "--rank", 0)
    assert 11_000 < report["ranks"][0]["steps"] < STEPS
    (caveat,) = (text for text in report["caveats"] if "whole time slices" in text)
    assert f"cover {period_text(**report['covered'])}" in caveat
    assert report["covered"]["first"] <= since < until <= report["covered"]["last"]


def test_a_short_choice_reads_only_its_own_stretches(whole, truth, monkeypatch):
    unpacked, unpack = [], frames.Frame.unpacked
    monkeypatch.setattr(frames.Frame, "unpacked", lambda own: unpacked.append(own) or unpack(own))
    rows = list(rows_of(summary(whole, indexes=Indexes(3990, 4010))))
    stretches = {own.first_step for own in unpacked if own.end_step - own.first_step == 512}
    assert len(stretches & set(range(0, 80_000, 512))) <= 4
    known = [
        row
        for rank in truth.ranks
        for row in rank.take((rank.steps["index"] >= 3990) & (rank.steps["index"] <= 4010)).rows()
    ]
    assert rows == known and any(row["comm_wait_ns"] for row in rows)


def test_the_last_minutes(whole, truth):
    times = truth.ranks[0].steps["time"]
    for span, seconds in ("30s", 30), ("15m", 900):
        found = as_json("report", whole, "--last", span)["ranks"][0]["steps"]
        assert found == pytest.approx((times > times[-1] - seconds * 10**9).sum(), abs=1)


def test_an_empty_choice_says_what_the_whole_run_holds(whole, truth):
    result = run("verify", whole, "--since", "2030-01-01")
    decodes = (truth.ranks[0].steps["kind"] == StepKind.DECODE).sum()
    assert result.returncode == 2 and f"{decodes:,} decode steps (index 0-" in result.stderr


def test_steps_streams_the_rows_that_a_whole_reading_gives(whole, truth):
    parts = list(Input([whole], None, Choice()).ranks_in_parts())
    assert max(len(part.places) for part in parts) < 20_000
    for name in "rank", "index", "path", "period_ns", "duration_ns", "edge", "comm_wait_ns":
        found, known = (
            np.concatenate([rank.steps[name] for rank in ranks]) for ranks in (parts, truth.ranks)
        )
        assert (found == known).all(), name


def test_python_gets_every_step(whole):
    profile = gpuprobe.load(whole, rank=1)
    assert profile.steps["index"].tolist() == list(range(STEPS))
    assert profile.report.ranks[0].steps == STEPS


def test_a_run_is_compared_with_its_own_past(whole, truth):
    at = [iso_time(int(truth.ranks[0].steps["time"][index])) for index in (SLOW_FROM, EAGER_FROM)]
    slower = ["--old-until", at[0], "--new-since", at[0], "--new-until", at[1]]
    result = run("diff", whole, whole, *slower, "--kind", "decode")
    assert result.returncode == 1 and "+50" in result.stdout.replace("+49", "+50"), result.stdout


def test_counts_outlast_deleted_files(whole, truth, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    for file in folder.glob("processes/*.gp[sw]*"):
        file.unlink()
    assert counts(build_report(summary(folder))) == counts(build_report(truth))


@pytest.mark.slow
def test_a_changed_bit_in_a_stretch_is_reported_and_the_rest_is_read(whole, truth, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    file = max(folder.glob("processes/*.gpsteps"), key=lambda file: file.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 4
    file.write_bytes(data)
    report = build_report(summary(folder))
    assert counts(report) == counts(build_report(truth))
    assert f"damaged, in {file.name}" in " ".join(report.caveats)
    source = Input([folder], None, Choice())
    assert sum(len(part.places) for part in source.ranks_in_parts()) in range(
        2 * STEPS - 512, 2 * STEPS
    )
    assert "gone or damaged" in " ".join(source.gaps())


def test_a_lost_slice_is_made_again_from_its_steps_or_blocks_the_proof(whole, truth, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    for file in folder.glob("processes/*.gprec"):
        data = bytearray(file.read_bytes())
        first = next(f for f in frames.find_frames(bytes(data))[0] if f.type == 2)
        data[data.index(first.stored) + 9] ^= 1
        file.write_bytes(data)
    report = build_report(summary(folder))
    assert counts(report) == counts(build_report(truth)) and "damaged" in " ".join(report.caveats)
    for file in folder.glob("processes/*.gpsteps"):
        file.unlink()
    result = run("verify", folder, "--index", f"0-{EAGER_FROM - 1}")
    assert result.returncode == 3 and "nothing is known about" in unwrapped(result.stdout)


@pytest.mark.slow
def test_restarts_share_the_limit_and_the_oldest_starts_go(long_run_program, tmp_path):
    folder = tmp_path / "run"
    for start in range(9):
        assert (
            serve(long_run_program, folder, SMALL, 4000, START_NS + start * 3600 * 10**9) <= SMALL
        )
    result = run("verify", folder, "--format", "json")
    document = json.loads(result.stdout)
    assert (result.returncode, len(document["checks"][0]["ranks"])) == (0, 2)
    assert "were removed, to stay within --max-size" in " ".join(document["caveats"])


@pytest.mark.slow
def test_kills_with_a_small_limit_lose_no_completed_step(standin, tmp_path):
    command = [sys.executable, "-m", "tests.support.programs.killed_sealers", tmp_path, str(KILLS)]
    completed = json.loads(
        subprocess.check_output(command, env=os.environ | {"STANDIN": str(standin)})
    )
    dropped = 0
    for name, steps in completed.items():
        analysis = summary(tmp_path / name)
        (rank,), counted = analysis.ranks, analysis.ranks[0].counted
        # The kill may fall between the end of a step and the worker's note of it.
        assert rank.step_count - steps in (0, 1), name
        for kind, count in enumerate(np.bincount(1 + np.arange(rank.step_count) % 3)):
            assert counted.count(counted.steps["kind"] == kind) == count, name
        assert not (rank.process.ends_early or rank.process.lost_steps), name
        assert "damaged" not in " ".join(analysis.trace.caveats), name
        dropped += bool(rank.process.recording.single_steps_from_index)
    assert len(completed) == KILLS and dropped > KILLS / 5


@pytest.mark.slow
def test_a_verdict_on_dropped_steps_must_hold_whichever_were_chosen(record):
    program = """
        import random
        graph = gpu.graph_of(5)
        for index in range(60_000):
            gpu.advance(random.randrange(10**9))
            with step("decode", requests=random.randrange(4)):
                gpu.kernel() if index in range(5000, 5040, 4) else gpu.replay(graph)
                gpu.advance(random.randrange(10**9))
        """
    folder = record(program, "--timing", "off")
    for file in folder.glob("processes/*.gpsteps"):
        file.unlink()
    result = run("verify", folder, "--index", "5000-5039")
    assert result.returncode == 3 and "may be among the chosen" in unwrapped(result.stdout)
    assert run("verify", folder, "--index", "20000-20039").returncode == 0
    assert run("verify", folder, "--index", "100-").returncode == 0
    for indexes, is_blurred in (Indexes(20_000, 20_039), True), (Indexes(20_000, None), False):
        assert bool(side_of_analysis("run", summary(folder, indexes=indexes)).lacks) == is_blurred


@pytest.mark.slow
def test_ranks_that_end_first_are_not_taken_for_an_earlier_start(long_run_program, tmp_path):
    folder, options = tmp_path / "run", Options("sampled", None, SMALL)
    create_or_join(folder, options)
    variables = recording_environment(os.environ, folder, options)
    ranks = [
        subprocess.Popen(
            [long_run_program, *map(str, [rank, 8, 4000 + 500 * rank, START_NS])], env=variables
        )
        for rank in range(8)
    ]
    assert [rank.wait() for rank in ranks] == [0] * 8
    assert [rank.step_count for rank in summary(folder).ranks] == list(range(4000, 8000, 500))


@pytest.mark.slow
def test_a_process_that_was_removed_whole_blocks_the_proof(record):
    steps = f"""{PRELUDE}if True:
        import random, sys
        graph = gpu.graph_of(5)
        for index in range(3000):
            gpu.advance(random.randrange(10**9))
            with step("decode", requests=random.randrange(50)):
                gpu.kernel() if sys.argv[1] == "eager" else gpu.replay(graph)
        """
    script = 'for how in eager 1 2 3 4 5 6 7 8 9 10 11; do "$@" $how; done'
    folder = record(["sh", "-c", script, "sh", *python(steps)], "--max-size", "1M")
    verdict = as_json("verify", folder)
    assert verdict["verdict"] == "unknown" and "were removed" in " ".join(verdict["caveats"])
