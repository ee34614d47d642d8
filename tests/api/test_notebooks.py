"""How results display, and the headlines of each step."""

import re

import pandas as pd
import pytest

import gpuprobe
from gpuprobe.analysis.summary.headlines import HEADLINES, NEED_KERNELS, headlines_of_row
from gpuprobe.model.trace import CallKind, OperationKind
from tests.support.commands import give_input, json_of, text_of
from tests.support.common import real_trace, unwrapped
from tests.support.served_steps import Served, in_lockstep, vllm
from tests.support.timelines import Timeline


def test_a_profile_and_its_report_display_as_a_summary(monkeypatch):
    give_input(monkeypatch, *in_lockstep({}, {"compute": 2000}), engine=vllm(), synthetic=True)
    run = gpuprobe.load("in")
    for shown in (run, run.report):
        assert str(shown) == repr(shown) and len(repr(shown).splitlines()) < 20
        for text in (unwrapped(repr(shown)), shown._repr_html_()):
            facts = "SYNTHETIC DATA", "vllm 0.35.0", "PROVEN: 8 of 8", "2.06 ms", "straggler-rank"
            assert [fact for fact in facts if fact not in text] == []
    assert not {"steps", "kernels", "collectives"} & set(vars(run))
    report = run.report
    assert repr(report.verdict).startswith("<Verdict proven: '8 of 8")
    assert "<Finding straggler-rank (warning): 'Rank 1" in repr(report.findings)
    assert repr(report.kinds["decode"]) == (
        "<KindSummary 8 steps (path: full), 7 timed with a median of 2.1 ms>"
    )


def test_an_inputs_text_stays_text_and_short(monkeypatch):
    give_input(monkeypatch, Timeline(), engine=vllm(version="<b>$x$\x1b" + "long " * 5000))
    run = gpuprobe.load("in")
    page = run._repr_html_()
    assert r"&lt;b&gt;$x$\x1b" in page and page.startswith('<div class="tex2jax_ignore mathjax_')
    assert len(repr(run)) < 1500 and "\x1b" not in repr(run)


def test_the_headlines_are_columns(monkeypatch):
    give_input(monkeypatch, *in_lockstep({}, {"compute": 2000}))
    steps = gpuprobe.load("in").steps.set_index(["rank", "index"])
    assert steps.loc[(1, 3), "compute"] == pytest.approx(2_000_000, abs=4)
    assert steps.loc[(0, 3), "communication"] == pytest.approx(1_040_000, abs=4)
    assert steps.loc[(0, 0), "host"] is pd.NA, "nothing comes before the first step"
    assert (steps[list(HEADLINES)].sum(axis=1) == steps["wall_ns"]).all()
    assert not steps["compute_is_lower_bound"].any(skipna=False)


def test_a_step_that_was_not_timed_has_no_headlines(monkeypatch):
    give_input(monkeypatch, Served().steps(3))
    steps = gpuprobe.load("in").steps
    assert len(steps) == 3 and steps[[*HEADLINES, "compute_is_lower_bound"]].isna().all(axis=None)


def test_a_graph_that_hides_its_kernels_leaves_a_bound_and_no_zero(monkeypatch):
    line = Timeline().label(0).call(1, kind=CallKind.GRAPH)
    give_input(
        monkeypatch, line.ran(10, 90, "", kind=OperationKind.OPAQUE_GRAPH).call(5).ran(90, 97)
    )
    step = gpuprobe.load("in").steps.iloc[0]
    assert (step["compute"], step["compute_is_lower_bound"]) == (7, True)
    assert step["communication"] is pd.NA and step["not_visible"] >= 80


def test_the_text_of_steps_marks_a_lower_bound_too(monkeypatch):
    line = Timeline().label(0).call(1, kind=CallKind.GRAPH)
    line.ran(10, 900_000, "", kind=OperationKind.OPAQUE_GRAPH).call(5).ran(900_000, 970_000)
    give_input(monkeypatch, line)
    assert re.search(r" >=0\.07 +\? ", text_of("steps", "in"))


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["kineto/*", "nsys/*.sqlite", "nsys/*.csv"])
def test_real_headlines_add_up_and_agree_with_the_commands(pattern):
    compared = 0
    for path in real_trace("").glob(pattern):
        run = gpuprobe.load(path)
        timed = run.steps[run.steps["wall_ns"].notna()]
        columns = timed[list(HEADLINES)]
        assert (columns.sum(axis=1) == timed["wall_ns"]).all(), path
        rows = [row for row in json_of("steps", path)["steps"] if row["wall_ns"] is not None]
        found = columns.astype(object).where(columns.notna(), None).to_dict("records")
        assert found == list(map(headlines_of_row, rows)), path
        for label, kind in run.report.kinds.items():
            own = timed[(timed["kind"] == label) & (timed["edge"] == kind.rests_on_edge_steps)]
            for name, headline in (kind.headlines or {}).items():
                if headline.ns is None or kind.timed_steps < len(own) / own["rank"].nunique():
                    continue
                assert own.groupby("rank")[name].median().median() == headline.ns.median, path
                if name in NEED_KERNELS:
                    assert own[f"{name}_is_lower_bound"].any() == headline.lower_bound, path
                compared += 1
    assert compared
