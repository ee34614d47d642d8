"""`gpuprobe.diff`, against the command."""

import pandas as pd
import pytest

import gpuprobe
from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import Scenario, build_schedule
from tests.support.commands import json_of, text_of
from tests.support.common import ROOT, unwrapped

SAMPLES = ROOT / "docs/guides/samples"
RESULTS = SAMPLES / "old.json", SAMPLES / "new.json"


def write(path, graphs):
    write_nsys(build_schedule(Scenario(graphs, ranks=2, steps=12, layers=2)), path)
    return path


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traces")
    return [write(folder / f"{graphs}.sqlite", graphs) for graphs in ("full", "eager")]


def test_saved_results_give_the_commands_answers():
    found = gpuprobe.diff(*RESULTS, max_regression=25, allow="batch=eager")
    command = "diff", *RESULTS, "--max-regression", "25%", "--allow", "batch=eager"
    assert isinstance(found, gpuprobe.Comparison) and found.report_dict() == json_of(*command)
    assert found.report_text(whole=True) == text_of(*command, "--all")
    assert found.report_markdown() == text_of(*command, "--format", "markdown")
    assert found.report_html() == text_of(*command, "--format", "html")


def test_paths_and_profiles_give_the_commands_answers(traces):
    old, new = traces
    expected = json_of("diff", old, new, "--rank", 1, "--index", "2-9")
    assert expected["verdict"] == "failed"
    loaded = gpuprobe.load(old)
    for sides in ((str(old), new), (loaded, new), (loaded, gpuprobe.load(new))):
        assert gpuprobe.diff(*sides, rank=1, index=range(2, 10)).report_dict() == expected
    assert len(loaded.steps) == 24, "the filters leave the profile as it was"


@pytest.mark.slow
def test_a_run_is_compared_with_its_own_past():
    run, moment = SAMPLES / "run", "2026-12-31 13:39:18 UTC"
    expected = json_of("diff", run, run, "--old-until", moment, "--new-since", moment)
    loaded = gpuprobe.load(run)
    found = gpuprobe.diff(loaded, loaded, old_until=moment, new_since=moment)
    assert not found.same_run and found.report_dict() == expected
    overlapping = gpuprobe.diff(gpuprobe.load(run, until=moment), loaded)
    assert "overlap" in [judgement.subject for judgement in overlapping.judgements]


def test_only_the_same_steps_are_the_same_run(tmp_path):
    path = write(tmp_path / "t.sqlite", "full")
    whole = gpuprobe.load(path)
    assert gpuprobe.diff(whole, path).same_run
    halves = gpuprobe.diff(*(gpuprobe.load(path, index=s) for s in (slice(6), slice(6, None))))
    assert not halves.same_run and halves.old.name.endswith("[steps with index 0-5]")
    path.unlink()
    replaced = gpuprobe.diff(whole, write(path, "eager"))
    assert (replaced.same_run, replaced.verdict) == (False, "failed")


def test_it_displays_as_a_summary_and_has_a_frame():
    found = gpuprobe.diff(*RESULTS)
    assert len(repr(found).splitlines()) < 20
    for text in (unwrapped(repr(found)), found._repr_html_()):
        assert "SYNTHETIC DATA" in text and "FAILED, mean of like steps 22.63 to 29.69 ms" in text
        # That is what fails the mixed row, whose steps are no slower.
        assert "mean TPOT 24.16 to 28.96 ms, +19.9%" in text
    batch = found.changes.set_index(["row", "metric"]).loc["batch"]
    assert batch.loc["launches", "change"] == pytest.approx(7.211e6, abs=1e3)
    assert batch.loc[["launches", "compute"], "measurable"].tolist() == [True, False]
    assert batch.loc["tpot_ms", "new"] == pytest.approx(30.11, abs=0.01)


def test_what_could_not_be_compared_is_missing(traces):
    nothing = gpuprobe.diff(SAMPLES / "hung.log", SAMPLES / "crashed.log")
    assert nothing.verdict == "unknown" and nothing.changes.empty
    few = gpuprobe.diff(*traces, index=range(1, 3)).changes
    assert list(few) == list(nothing.changes) and few["measurable"][0] is few["low"][0] is pd.NA


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"new": "absent"}, "no such file"),
        ({"new": ["a", "b"]}, "`new` is of type list; give one path, or a Profile"),
        ({"max_regression": 0.05}, "may mean 0.05% or 5%"),
        ({"max_regression": None}, "give a percentage"),
        ({"allow": ["batch"]}, "write ROW=PATH"),
        ({"rank": "first"}, "give a rank's number"),
        ({"rank": 1}, "it was loaded with only steps on rank 0"),
        ({"step": "x"}, "give `step` to `load`"),
        ({"kind": "mixed"}, "full.sqlite: there are no mixed steps"),
    ],
)
def test_errors(traces, options, words):
    sides = {"old": gpuprobe.load(traces[0], rank=0), "new": traces[1]}
    with pytest.raises(gpuprobe.GpuprobeError, match=words):
        gpuprobe.diff(**sides | options)
