"""What the HTML report says, read with no browser."""

import re

import pytest

from gpuprobe.analysis.steps import analyse
from gpuprobe.analysis.steps.choosing import choose
from gpuprobe.model.selection import Choice
from gpuprobe.model.step_fields import StepKind
from gpuprobe.model.trace import CallKind, Trace
from gpuprobe.readers.recording import gpu_samples
from gpuprobe.render.html import embedding, wording
from gpuprobe.util.errors import GpuprobeError
from tests.support.commands import invoke
from tests.support.common import analysed, real_trace
from tests.support.gpu_samples import gpu, lines_of, serving
from tests.support.html_pages import (
    HOSTILE_AS_SHOWN,
    Sections,
    finding,
    hostile_page,
    page_of,
    series_of,
)
from tests.support.long_runs import LongRun, trace_of
from tests.support.served_steps import Served, in_lockstep, vllm
from tests.support.timelines import Timeline

SECTIONS = [
    *("verdict", "findings", "breakdown", "kinds", "compute", "stack", "timeline", "ranks"),
    *("waiting", "sizes", "graphs", "startup", "caveats", "manifest"),
]
WHERE_THEY_APPLY = ("plan", "bandwidth", "layers", "step")


def untimed():
    return analyse(Trace([Served().steps(5).build()]))


def test_every_real_trace_gives_every_section_with_its_flags_as_code():
    paths = [*real_trace("nsys").iterdir(), *real_trace("kineto").iterdir()]
    # A report is its export by another route, and needs nsys.
    paths = [path for path in paths if path.suffix != ".nsys-rep"]
    assert len(paths) > 20
    for path in paths:
        text = Sections(page := page_of(analysed(path), target=100)).text
        assert [name for name in text if name not in (None, *WHERE_THEY_APPLY)] == SECTIONS, path
        assert not re.search(r"\b(None(?! of)|nan|inf|SYNTHETIC)\b", " ".join(text.values())), path
        assert not re.search(r"</(span|code)>|&(lt|gt|amp|#\d+);", " ".join(text.values())), path
        prose = re.sub(r"(?s)<(code|pre|style|script)\b.*?</\1>|<[^>]*>", " ", page)
        assert not re.findall(r"(?<![\w-])--[a-z]\S*", prose), path


def test_the_command_writes_the_page_of_what_was_chosen(tmp_path):
    trace, output = real_trace("kineto/vllm-full-decode-rtx3090.json.gz"), tmp_path / "r.html"
    invoke("report", trace, "-o", output, "--index", "4-9", "--target", "200")
    page = output.read_text()
    verdict = Sections(page).text["verdict"]
    assert (
        "Proven 6 of 6 decode steps" in verdict
        and ("200 tokens/s NEEDS MORE than cutting") in verdict
    )
    assert series_of(page)["timeline"]["edges"] == list(range(4, 11))


def test_hidden_time_is_shown_as_not_known():
    text = Sections(page_of(analysed(real_trace("nsys/mamba-graph-level.sqlite")))).text
    assert re.search(r"Communication [a-z, ]+ not known hidden inside graphs", text["breakdown"])
    assert re.search(r"Compute [a-z, ]+ ≥ 0\.06", text["breakdown"])
    assert "--cuda-graph-trace=node" in text["waiting"]


def test_a_section_without_data_says_how_to_get_it_and_draws_nothing():
    page = page_of(untimed())
    text = Sections(page).text
    for name in ("breakdown", "compute", "stack", "startup", "manifest"):
        assert "gpuprobe record" in text[name] and "0.00" not in text[name]
    assert re.findall(r'id="chart-(\w+)"', page) == ["timeline", "kernels", "graphs"]


@pytest.mark.parametrize(
    ("steps", "padding"),
    [(19, "not checked, since the replayed steps are too few: 19, where it needs 20"),
     (20, "checked on 20 replayed steps")],
)  # fmt: skip
def test_with_no_finding_it_says_what_was_checked_and_what_was_not(steps, padding):
    page = page_of(analyse(Trace([Served().steps(steps).build()], engine=vllm())))
    text = Sections(page).text["findings"]
    assert "found nothing to act on" in text and f"Padding: {padding}." in text
    assert f"Graph replay: checked on {steps} decode steps." in text
    assert "Time in communication: not checked, since no step was timed." in text
    assert "straggler" not in text, "one rank has none"


@pytest.mark.parametrize(("steps", "said"), [(5, "not checked"), (6, "checked on 20 collectives")])
def test_a_straggler_is_said_to_be_checked_just_where_its_rule_can_raise_it(steps, said):
    ranks = in_lockstep({}, {"compute": 2000}, steps=steps)
    text = Sections(page_of(analyse(Trace([rank.build() for rank in ranks])))).text["findings"]
    assert f"A straggler rank: {said}" in text and ("straggler-rank" in text) == (steps == 6)


def findings_text(lines, choice=None, **trace):
    analysis = analyse(Trace([line.build() for line in lines], **trace))
    return Sections(page_of(choose(analysis, choice or Choice()))).text["findings"]


def test_ranks_of_two_groups_are_not_said_to_be_checked_for_a_straggler():
    lines = [*in_lockstep({}, {}), *in_lockstep({}, {"compute": 2000})]
    for number, line in enumerate(lines):
        line.process |= {"pid": number, "rank": number, "group": number // 2}
    assert "A straggler rank: checked" in findings_text(lines, Choice(ranks=(0, 1)))
    text = findings_text(lines, Choice(ranks=(0, 3)))
    assert "A straggler rank: not checked, since no two of the ranks chosen" in text


def test_a_large_share_that_may_be_waiting_for_another_stage_is_no_all_clear():
    line = Timeline()
    for start in range(0, 10**7, 10**6):
        line.label(start).call(start + 500_000, kind=CallKind.GRAPH)
        line.ran(start + 500_002, start + 10**6)
    assert "launches: checked on 9 timed steps" in findings_text([line])
    text = findings_text([line], engine=vllm(pipeline_parallel=2))
    assert "launches: not checked, since its 50% may be" in text and "launch-bound" not in text


def test_a_reading_that_the_gpu_does_not_give_is_not_said_to_be_checked(tmp_path):
    (path := tmp_path / "samples").write_bytes(b"".join(lines_of(gpu(pcie_width=None))))
    text = findings_text([serving()], gpus=gpu_samples.read(path, {}))
    assert "PCIe links: not checked" in text and "Throttling: checked on" in text


def test_hidden_time_is_not_said_to_be_checked():
    text = Sections(page_of(analysed(real_trace("nsys/mamba-graph-level.sqlite")))).text
    assert "Time in communication: not checked" in text["findings"]
    assert "a mean of 15.64 ms more. Slower steps lift the mean step" in text["compute"]


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("such as --last 5m.", ["--last 5m"]),
        ("(--enforce-eager), or --model PATH", ["--enforce-eager", "--model PATH"]),
        ("nsys --cuda-graph-trace=node shows", ["--cuda-graph-trace=node"]),
        ("`record -o run -- CMD` and --all", ["record -o run -- CMD", "--all"]),
        ("models--org--name, or a -- dash", []),
    ],
)
def test_flags_in_prose_are_set_as_code(text, code):
    assert re.findall("<code>(.*?)</code>", wording.with_code(text)) == code


def test_findings_stand_under_their_cause_and_none_is_lost():
    causes = {"b": "a", "a": None, "x": None, "c": "a"}
    findings = [finding(*pair) for pair in causes.items()]
    findings[0].advice = "Pass `--other`."
    page = page_of(untimed(), findings=findings)
    shown = re.findall(r'class="finding( follows)? warning".*?<code>(\w+)', page, re.DOTALL)
    assert [(name, bool(follows)) for follows, name in shown] == [
        ("a", False),
        ("b", True),
        ("c", True),
        ("x", False),
    ]
    assert page.count("Pass <code>--fast</code>.") == page.count("9.3 ms a step") == 2
    assert "Pass <code>--other</code>." in page


def test_an_input_s_text_stays_text():
    page = hostile_page()
    sections = Sections(page)
    for name in set(SECTIONS) - {"breakdown", "kinds", "stack", "ranks", "sizes", "graphs"}:
        assert HOSTILE_AS_SHOWN in sections.text[name], name
    assert "img" not in sections.tags and page.count("</script>") == 3
    assert not set(page) & set("\u2028\u202e\ud800") and "<!--" not in page
    assert "SYNTHETIC DATA" in sections.text[None]


@pytest.mark.slow
def test_the_page_stays_small_when_nothing_repeats_and_keeps_one_rank_s_rare_steps():
    """Its series are folded long before a million steps, and then grow no more."""
    runs = [LongRun.erratic(40_000, seed=rank) for rank in range(8)]
    runs[5].kind[31_415] = StepKind.DUMMY
    runs[6].kind[27_182], runs[6].period[27_182] = StepKind.DECODE, 5 * 10**9
    page = page_of(analyse(trace_of([run.process(r, names=3000) for r, run in enumerate(runs)])))
    assert len(page.encode()) < 8_000_000
    timeline = series_of(page)["timeline"]
    assert {27_182, 27_183, 31_415, 31_416} < set(timeline["edges"])
    assert len(timeline["edges"]) < 10_000
    text = Sections(page).text["timeline"]
    assert "dummy · eager 1 31,415 31,415 rank 5" in text and "median 27,182 6 full" in text


def test_a_recording_shows_its_graphs_and_its_command(record):
    folder = record("""
        graph = gpu.graph_of(5)
        for _ in range(30):
            with step("decode"):
                gpu.replay(graph)
        """)
    text = Sections(page_of(analysed(folder))).text
    assert "1 graph of which 0 never replayed" in text["graphs"]
    assert "gpu.replay(graph)" in text["manifest"] and "exit code 0" in text["manifest"]


def test_a_missing_chart_library_is_explained(monkeypatch):
    monkeypatch.setattr(embedding, "find_spec", lambda _: None)
    monkeypatch.setattr(embedding, "_plotly", embedding._plotly.__wrapped__)
    with pytest.raises(GpuprobeError, match="pip install"):
        page_of(untimed())
