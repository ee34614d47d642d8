"""A speculative step is its drafts and its verification together, under an engine's labels."""

import re

import pytest

from gpuprobe.analysis.caveats import list_caveats
from tests.support.common import as_json, column, run, steps_of
from tests.support.timelines import DECODE, analysis_of, counts, steps, timeline_of

VERIFY, DRAFT, EXTEND = "step[VERIFY bs=2]", "step[DRAFT bs=2]", "step[EXTEND bs=2 toks=9]"
OLD_VERIFY, OLD_DRAFT = "step[TARGET_VERIFY bs=2]", "step[DECODE bs=2]"
DRAFTS_PREFILL, BATCH = "step[DRAFT bs=2 toks=9]", "scheduler.run_batch"

# A prefill's ranges, a decode step's, and how many of each one's passes are the draft's.
# A name is a pass that launches one kernel, and a tuple is a range around others.
WORKERS = {
    "eager": (
        [EXTEND, ("draft_extend", DRAFTS_PREFILL)],
        [("draft", DRAFT, DRAFT), VERIFY, ("draft_extend", DRAFT)],
        (1, 3),
    ),
    "replayed": ([EXTEND, "draft_extend"], ["draft", VERIFY, "draft_extend"], (1, 2)),
    "frozen cache": ([EXTEND], ["step[DRAFT_LOOP raw_bs=2 bs=4 topk=1]", VERIFY], (None, 1)),
    "dflash": ([EXTEND], [DRAFT, VERIFY], (None, 1)),
    "multi-layer": ([EXTEND, DRAFTS_PREFILL], [VERIFY, "step[DRAFT_EXTEND_V2 bs=2]"], (1, 1)),
    "detailed": (
        [EXTEND, "step[DRAFT bs=2 toks=9 c_sq=9]"],
        ["step[DRAFT bs=2 g_sq=2]", VERIFY, "step[DRAFT bs=2 c_sq=8]"],
        (1, 2),
    ),
}
# These are told apart only by what comes later, or by the scheduler's range.
IN_TRACES_ONLY = {
    "old": (
        [EXTEND, EXTEND],
        [OLD_DRAFT, OLD_DRAFT, OLD_VERIFY, "step[DRAFT_EXTEND bs=2]"],
        (1, 3),
    ),
    "old with stages": (
        [EXTEND, ("draft_extend", EXTEND)],
        [("draft", OLD_DRAFT), OLD_VERIFY, "draft_extend"],
        (1, 2),
    ),
    "uno": ([(BATCH, EXTEND)], [(BATCH, VERIFY, VERIFY)], (None, 1)),
    "eager multi-layer": (
        [(BATCH, EXTEND, DRAFTS_PREFILL)],
        [(BATCH, VERIFY, DRAFT, DRAFT)],
        (1, 2),
    ),
    "pipeline": ([(BATCH, EXTEND)], [(BATCH, VERIFY, "draft_extend", "draft")], (None, 2)),
}


def session(worker):
    prefill, decode, drafts = (WORKERS | IN_TRACES_ONLY)[worker]
    expected = [("prefill", drafts[0] and 1, drafts[0]), *[("decode", 1, drafts[1])] * 3]
    return (prefill + decode * 3) * 2, expected * 2


@pytest.mark.parametrize("pattern", [None, r"step\[", r"step\[(EXTEND|.*VERIFY)|draft"])
@pytest.mark.parametrize("worker", WORKERS | IN_TRACES_ONLY)
def test_a_step_holds_all_its_passes(worker, pattern):
    ranges, expected = session(worker)
    rows = steps(timeline_of(ranges), pattern=pattern and re.compile(pattern))
    assert counts(rows) == expected
    assert set(column(rows, "requests")) == {2}
    assert column(rows, "wall_ns")[1:] == [100 * (1 + (row[2] or 0)) for row in expected[1:]]


def test_the_recorder_joins_them_alike(record):
    ranges, expected = ([x for w in WORKERS for x in session(w)[part]] for part in (0, 1))
    program = f"""
        def play(one):
            with gpu.range(one if isinstance(one, str) else one[0]):
                gpu.kernel() if isinstance(one, str) else [play(inner) for inner in one[1:]]
        for one in {[*ranges, DRAFT]}:
            play(one)
        """
    folder = record(program, "--step", r"step\[")
    rows = steps_of(folder)
    assert counts(rows) == expected and column(rows, "index") == list(range(len(expected)))
    assert list(as_json("report", folder)["kinds"]) == ["decode", "prefill"]


def test_a_replayed_draft_does_not_pass_for_its_eager_target(record):
    program = f"""
        graph = gpu.graph_of(50)
        for _ in range(5):
            with gpu.range({DRAFT!r}):
                gpu.replay(graph)
            with gpu.range({VERIFY!r}):
                gpu.kernel()
        """
    folder = record(program, "--step", r"step\[VERIFY", "--timing", "off")
    assert [(row["path"], row["draft_path"]) for row in steps_of(folder)] == [("eager", "full")] * 5
    assert run("verify", folder).returncode == 1


def test_a_programs_own_range_named_draft_is_a_step_like_any_other(record):
    program = """
        for name in "draft", "step", "draft_extend":
            with gpu.range(name):
                gpu.kernel()
        """
    assert counts(steps_of(record(program, "--step", "."))) == [("unknown", None, None)] * 3


def test_a_drafts_label_owns_the_launches_until_the_next_label():
    line = timeline_of([DRAFT, VERIFY]).call(50)  # Its sampler, after the range has closed.
    assert counts(steps(line)) == [("decode", 1, 2)]


def test_drafts_whose_verification_was_cut_off_are_left_out():
    timeline = timeline_of([DRAFT, VERIFY, DRAFT, DRAFT])
    assert counts(steps(timeline)) == [("decode", 1, 1)]
    assert "still running" in " ".join(list_caveats(analysis_of(timeline)))


def test_a_step_does_not_span_two_captures():
    timeline = timeline_of([DRAFT, VERIFY, DRAFT, VERIFY, DRAFT, VERIFY], resumed_at=[300])
    assert column(steps(timeline), "draft_kernel_launches") == [1, None, 1]


@pytest.mark.parametrize("following", ["step[VERIFY bs=1]", EXTEND])
def test_a_draft_of_the_last_batch_stays_with_it(following):
    rows = steps(timeline_of([VERIFY, DRAFT, following]))
    assert column(rows, "draft_kernel_launches") == [1, None]


def test_an_idle_rank_drafts_too():
    idle = [("draft", "step[DRAFT bs=0]"), "step[IDLE bs=0]", "draft_extend"]
    assert counts(steps(timeline_of(idle * 2))) == [("dummy", 1, 2)] * 2


def test_chunks_of_a_prompt_are_not_drafts_where_no_model_drafts():
    rows = steps(timeline_of([EXTEND, EXTEND, OLD_VERIFY, OLD_VERIFY]))
    assert counts(rows) == [("prefill", None, None)] * 2 + [("decode", None, None)] * 2


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [(r"step\[DRAFT", ("unknown", None, None)), ("scheduler", ("unknown", 1, 1))],
)
def test_other_ranges_can_still_be_the_steps(pattern, expected):
    timeline = timeline_of([(BATCH, DRAFT, VERIFY)] * 2)
    assert counts(steps(timeline, pattern=re.compile(pattern))) == [expected] * 2


def test_vllms_scope_marks_its_draft():
    rows = steps(timeline_of([DECODE, "gpu_model_runner: draft", "gpu_model_runner: eplb"] * 2))
    assert counts(rows) == [("decode", 2, 1)] * 2
