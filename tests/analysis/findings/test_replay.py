"""Findings on decode that is not fully replayed."""

import pytest

from gpuprobe.model.engine import Engine
from gpuprobe.model.manifest import describe_run
from gpuprobe.render.text.report import render_report
from tests.support.common import unwrapped
from tests.support.served_steps import US, Served, findings_of, report_of, vllm

MS = 1e6
EAGER = vllm(enforce_eager=True, effective_mode="NONE", captured_sizes=[], capture_finished=False)
SGLANG = Engine(name="sglang", version="0.5.9", captured_sizes=[4, 8, 32], tokens_per_request=4)


def started_by(*command):
    return [describe_run(command, "sampled", None)]


def test_a_healthy_run_with_piecewise_mixed_batches_has_no_finding():
    run = Served().steps(1, "eager", kind="prefill", tokens=900).steps(50, requests=8)
    run.steps(20, "piecewise", 9, kind="mixed", tokens=30, padded_tokens=32).steps(50, requests=8)
    assert findings_of(run, engine=vllm()) == {}


@pytest.mark.parametrize(
    ("command", "by_wrapper"),
    [
        (["vllm", "serve", "--enforce-eager"], False),
        (["bash", "-c", "vllm serve --enforce_eager"], False),
        (["./serve.sh"], True),
        ([], False),
    ],
)
def test_eager_decode_names_the_flag_and_who_set_it(command, by_wrapper):
    run = Served().steps(30, "eager", reason="enforce-eager")
    found = findings_of(run, engine=EAGER, manifests=started_by(*command))
    assert list(found) == ["eager-decode"]
    finding = found["eager-decode"]
    assert finding.severity == "warning" and "`--enforce-eager`" in finding.message
    assert ("wrapper" in finding.advice) == by_wrapper
    assert finding.cost.total_ns is None and "not known" in finding.cost.description


def test_the_engines_word_is_never_given_as_proof():
    run = Served(watched=False).steps(30, "empty", declared_path="eager", reason="enforce-eager")
    finding = findings_of(run, engine=EAGER)["eager-decode"]
    assert finding.message.startswith("According to the engine (not proven)")
    assert finding.evidence["declared_only"] and finding.evidence["kernel_launches"] is None


def test_eager_decode_states_no_cause_that_it_cannot_see():
    finding = findings_of(Served().steps(30, "eager"), engine=Engine(name="vllm"))["eager-decode"]
    assert finding.message == "30 of 30 decode steps ran eager, at 310 kernel launches each."
    assert "gpuprobe record" in finding.advice and finding.explained_by is None


def test_one_eager_step_in_hundreds_is_no_warning():
    run = Served().steps(1, "eager", reason="kv-scales").steps(200)
    assert [(f.id, f.severity) for f in findings_of(run, engine=vllm()).values()] == [
        ("eager-decode", "info")
    ]


def test_eager_decode_on_one_rank_names_it():
    ranks = Served(0).steps(30), Served(1).steps(30, "partial", reason="data-parallel")
    finding = findings_of(*ranks, engine=vllm())["eager-decode"]
    assert finding.rank == 1
    assert "on rank 1 ran mostly eager" in finding.message and "data-parallel" in finding.message


def test_piecewise_decode_asks_for_full_graphs_in_the_engines_spelling():
    engine = vllm(requested_mode="PIECEWISE", effective_mode="PIECEWISE")
    found = findings_of(Served().steps(30, "piecewise", reason="piecewise-mode"), engine=engine)
    assert list(found) == ["piecewise-decode"]
    assert "30 graph launches and 40 kernel launches" in found["piecewise-decode"].message
    assert "FULL_AND_PIECEWISE" in found["piecewise-decode"].advice


def test_a_few_steps_of_unknown_kind_may_be_prefills():
    run = Served().steps(40, kind="unknown").steps(8, "piecewise", kind="unknown")
    run.steps(8, "eager", kind="unknown", tokens=99).steps(40, kind="unknown")
    (finding,) = findings_of(run, engine=vllm()).values()
    assert (finding.id, finding.severity) == ("eager-decode", "info")
    assert "may be prefills" in finding.message


def test_the_batch_outgrows_the_graphs():
    run = Served().steps(1204, requests=32, period=12_000)
    run.steps(300, "eager", 67, period=21_300, reason="above-capture-size")
    report = report_of(run, engine=vllm(max_requests=128))
    cause, lost, eager = report.findings
    assert (cause.id, lost.id, eager.id) == ("batch-above-capture", "graphs-lost", "eager-decode")
    assert lost.explained_by == eager.explained_by == cause.id
    assert cause.message == (
        "Decode has run eager since step 1,204: batch 67 is above the largest captured graph, 32."
    )
    # Some of it is the larger batch's own work.
    assert (cause.cost.kind, cause.cost.ns_per_step) == ("upper_bound", 9.3 * MS)
    assert cause.cost.share == pytest.approx(300 * 9.3 / (1204 * 12 + 299 * 21.3))
    assert "`--max-cudagraph-capture-size 72`" in cause.advice
    assert "`--max-num-seqs 32`" in cause.advice
    assert "went from 32 to 67 requests" in lost.message
    assert "follow from it: graphs-lost, eager-decode." in unwrapped(render_report(report))
    assert "Replay stopped" in render_report(report, whole=True)


def test_a_batch_above_the_full_graphs_may_still_have_pieces():
    engine = vllm(captured_sizes=[8, 64, 72], full_graph_sizes=[8, 64], max_requests=67)
    found = findings_of(Served().steps(9, requests=64).steps(9, "piecewise", 66), engine=engine)
    assert found["batch-above-capture"].message == (
        "Decode has run piecewise since step 9: batch 66 is above the largest full graph, 64."
    )
    assert found["piecewise-decode"].explained_by == "batch-above-capture"
    assert "`--cudagraph-capture-sizes 8 64 67 72`" in found["batch-above-capture"].advice


def test_steps_that_fell_back_in_two_ways_are_not_all_said_to_be_one():
    run = Served().steps(9).steps(9, "piecewise", 40).steps(8, "eager", 99)
    engine = vllm(captured_sizes=[32, 64], full_graph_sizes=[32])
    assert "eager or piecewise" in findings_of(run, engine=engine)["batch-above-capture"].message


def test_draft_tokens_count_against_the_largest_graph():
    def run(requests, path):
        return Served().steps(30, path, requests, tokens=4 * requests)

    finding = findings_of(run(9, "eager"), engine=SGLANG)["batch-above-capture"]
    assert "9 requests, 36 tokens with drafts" in finding.message
    assert "`--cuda-graph-max-bs 16`" in finding.advice
    assert "`--max-running-requests 8`" in finding.advice
    assert findings_of(run(8, "full"), engine=SGLANG) == {}


@pytest.mark.parametrize(
    ("admitted", "width", "raised"), [(32, 1, 0), (33, 1, 1), (8, 4, 0), (9, 4, 1)]
)
def test_an_admission_limit_above_the_graphs_is_worth_knowing(admitted, width, raised):
    engine = vllm(max_requests=admitted, tokens_per_request=width)
    found = findings_of(Served().steps(10, tokens=width), engine=engine).values()
    assert [(f.id, f.severity) for f in found] == [("batch-above-capture", "info")] * raised


def test_graphs_lost_for_good_at_the_same_batch_has_a_measured_cost():
    # The early steps were faster, as their contexts were short.
    run = Served().steps(900, period=8_000).steps(300).steps(50, "eager", period=17_000)
    finding = findings_of(run, engine=vllm())["graphs-lost"]
    assert finding.message == (
        "Replay stopped at step 1,200, where the batch stayed at 1 request. Replay did not "
        "resume: 50 decode steps ran eager."
    )
    assert (finding.cost.kind, finding.cost.ns_per_step) == ("measured", 7 * MS)
    assert finding.evidence["came_back"] is False


def timed_eager(run, count, requests, idle):
    for _ in range(count):
        start = run.now
        run.steps(1, "empty", requests, declared_path="eager", traced=1)
        run.call(start + idle * US).ran(start + idle * US + 1, run.now)
    return run


@pytest.mark.parametrize(("requests", "bound"), [(256, None), (1, pytest.approx(0.2 * MS, abs=2))])
def test_a_larger_batchs_idle_time_bounds_nothing(requests, bound):
    run = timed_eager(Served(), 30, requests, idle=200).steps(300, "eager")
    assert findings_of(run, engine=EAGER)["eager-decode"].cost.ns_per_step == bound


def test_the_bound_covers_the_largest_batches_too():
    run = Served().steps(30, requests=32).steps(30, "eager", 40, period=12_000)
    run.steps(21, "eager", 200, period=60_000)
    cost = findings_of(run, engine=vllm())["batch-above-capture"].cost
    assert cost.ns_per_step == pytest.approx((30 * 2 + 20 * 50) / 50 * MS)


def test_a_later_cause_is_not_pinned_on_the_first_loss():
    run = Served().steps(50, requests=8).steps(20, "eager", 8, reason="hidden-states")
    found = findings_of(run.steps(60, "eager", 40, reason="above-capture-size"), engine=vllm())
    assert "hidden states" in found["graphs-lost"].message
    assert found["graphs-lost"].explained_by is None
    assert "from step 50" in found["eager-decode"].message
    assert "in 75% of them the batch is above" in found["eager-decode"].message
    assert found["batch-above-capture"].message.startswith("60 of 130 decode steps ran eager")


def test_a_larger_graph_is_not_advised_for_uneven_drafts():
    run = Served().steps(30, "piecewise", 20, tokens=50, reason="not-uniform-decode")
    found = findings_of(run, engine=vllm(captured_sizes=[32, 128], full_graph_sizes=[32]))
    assert list(found) == ["piecewise-decode"]


def test_following_a_replica_that_prefills_is_normal_and_its_prefill_is_not_the_cost():
    run = Served().steps(50).steps(9, "eager", period=150_000, reason="data-parallel").steps(50)
    found = findings_of(run, engine=vllm(data_parallel=2)).values()
    assert {(f.severity, f.cost.total_ns) for f in found} == {("info", None)}


@pytest.mark.parametrize(
    ("path", "beside", "raised"),
    [("eager", "decode", True), ("full", "decode", False), ("eager", "prefill", False)],
)
def test_an_idle_replica_that_lost_its_graph_is_named(path, beside, raised):
    ranks = Served(0).steps(60, kind=beside), Served(1).steps(60, path, 0, kind="dummy")
    found = findings_of(*ranks, engine=vllm(data_parallel=2))
    assert [(f.id, f.rank) for f in found.values()] == [("eager-decode", 1)] * raised


def test_graphs_that_come_back_and_are_lost_again():
    run = Served().steps(20).steps(10, "eager").steps(1, "eager", kind="prefill").steps(20)
    finding = findings_of(run.steps(6, "eager").steps(9), engine=vllm())["graphs-lost"]
    assert "Replay resumed at step 31, and stopped 1 more time: 16 decode" in finding.message
    assert (finding.evidence["first_step"], finding.evidence["lost_at_end"]) == (20, False)


@pytest.mark.parametrize(
    "paths", [[(20, "eager"), (20, "full")], [(20, "full"), (4, "eager"), (20, "full")]]
)
def test_warm_up_and_a_few_eager_steps_are_no_loss(paths):
    run = Served()
    for count, path in paths:
        run.steps(count, path)
    assert list(findings_of(run, engine=vllm())) == ["eager-decode"]


def test_idle_time_is_not_charged_to_the_step_before_it():
    run = Served().steps(30)
    for _ in range(4):
        run.steps(1, "eager", period=13_000, request_waiting=0).steps(1, "eager", period=9_000_000)
    cost = findings_of(run, engine=vllm())["eager-decode"].cost
    assert cost.ns_per_step == 3 * MS


@pytest.mark.parametrize(
    ("path", "declared", "raised"),
    [("eager", "full", True), ("full", "eager", True), ("piecewise", "full", False)],
)
def test_declared_mismatch(path, declared, raised):
    found = findings_of(Served().steps(9).steps(3, path, declared_path=declared), engine=vllm())
    assert ("declared-mismatch" in found) == raised
    assert all(f.explained_by == "declared-mismatch" for f in list(found.values())[1:])


def padded(*batches, size):
    run = Served()
    for count, requests in batches:
        run.steps(count, requests=requests, padded_tokens=size)
    return run


def test_padding_waste_works_out_better_sizes():
    engine = vllm(captured_sizes=[1, 64, 128], max_requests=128)
    run = padded((60, 70), (30, 90), (1, 100), size=128)
    finding = findings_of(run, engine=engine)["padding-waste"]
    assert finding.severity == "warning" and "70 tokens are padded to 128" in finding.message
    assert finding.evidence["padding_share"] == pytest.approx(4648 / (91 * 128))
    assert finding.evidence["added_sizes"] == [70, 90]
    assert "`--cudagraph-capture-sizes 1 64 70 90 128`" in finding.advice
    assert finding.cost.kind == "upper_bound"
    assert finding.cost.ns_per_step == pytest.approx(10 * MS * 4620 / (90 * 128))


@pytest.mark.parametrize(
    ("count", "requests", "size"),
    [(90, 30, 32), (90, 3, 4), (19, 17, 32), (90, 2, 32)],
    ids=["a small share", "one token", "few steps", "to another rank's batch"],
)
def test_padding_that_is_no_finding(count, requests, size):
    assert findings_of(padded((count, requests), size=size), engine=vllm()) == {}
