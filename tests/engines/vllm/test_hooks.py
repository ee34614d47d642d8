"""The hooks and the library together, around an imitation of vLLM."""

import textwrap

import pytest

from gpuprobe.engines.vllm.batch import (
    ANY_WIDTH,
    Batch,
    Captured,
    GraphLimits,
    read_batch,
    reason_for,
)
from tests.support.common import PRELUDE, as_json, column, pick, python, run, steps_of, unwrapped
from tests.support.engine_hooks import WORKER
from tests.support.programs.fake_vllm import scheduled
from tests.support.recordings import rewrite_header


@pytest.fixture
def serve(record, site):
    return lambda program, change="": record(WORKER + textwrap.dedent(program), env=site(change))


SESSION = """
    graph = gpu.graph_of(9)
    def forward():
        gpu.replay(graph) if worker.choice.cg_mode == Mode.FULL else gpu.kernel()
    worker = Worker(forward, sample=gpu.kernel)
    worker.start()
    worker.serve(scheduled(new=[30]), "NONE", 30)
    for _ in range(3):
        worker.serve(scheduled(cached=[(1, 2)] * 3), "FULL", 4)
    worker.serve(scheduled())
    """


def test_a_served_session(serve):
    folder = serve(SESSION)
    names = ["kind", "requests", "tokens", "padded_tokens", "declared_path", "reason", "path"]
    rows = steps_of(folder)
    assert [tuple(pick(row, names).values()) for row in rows] == [
        ("prefill", 1, 30, 30, "eager", "above-capture-size", "eager"),
        *[("decode", 3, 3, 4, "full", "graph-matches", "full")] * 3,
        ("empty", 0, 0, None, None, None, "empty"),
    ]
    assert column(rows, "kernel_launches") == [2, 1, 1, 1, 0], "the sampler is part of the step"
    assert run("verify", folder).returncode == 0

    report = as_json("report", folder)
    facts = {"version": "9.9", "attention_backend": "FLASH_ATTN", "captured_sizes": [1, 4, 8]}
    facts |= {"full_graph_sizes": [1, 4], "max_requests": 8, "tokens_per_request": 1}
    assert pick(report["engine"], facts) == facts
    assert report["engine"]["capture_finished"] is True
    assert column(report["ranks"][0]["phases"], "name") == [
        *("init_device", "load_model", "profile_and_compile", "capture"),
        *("kv_cache", "warm_up", "capture"),
    ]
    assert "could not record" not in " ".join(report["caveats"])
    assert "warning" not in column(as_json("verify", folder)["findings"], "severity")


def test_steps_that_go_straight_to_the_runner_are_seen_once_each(serve):
    folder = serve("""
        worker = Worker(gpu.kernel, gpu.kernel, draft=gpu.kernel).start()
        worker.serve(scheduled(new=[30]), "NONE", 30, directly=True)
        worker.execute_dummy_batch()
        worker.serve(scheduled(cached=[(1, 2)] * 3), "PIECEWISE", 4, directly=True)
        gpu.kernel()
        worker.serve(scheduled(), directly=True)
        """)
    names = ["kind", "tokens", "declared_path", "kernel_launches", "draft_kernel_launches"]
    assert [tuple(pick(row, names).values()) for row in steps_of(folder)] == [
        ("prefill", 30, "eager", 3, 1),
        ("dummy", 0, None, 1, None),
        ("decode", 3, "piecewise", 3, 1),
        ("empty", 0, None, 0, None),
    ]


def test_the_runner_is_left_alone_once_steps_come_through_the_worker(serve):
    folder = serve("""
        own = Runner.execute_model
        worker = Worker(gpu.kernel).start()
        ours = Runner.sample_tokens
        Runner.sample_tokens = plugins = lambda *arguments: ours(*arguments)
        for _ in range(2):
            worker.serve(scheduled(new=[3]), "NONE", 3)
        assert (Runner.execute_model, Runner.sample_tokens) == (own, plugins)
        """)
    assert column(steps_of(folder), "kernel_launches") == [1, 1]


def test_a_step_has_the_tokens_that_ran_and_its_own_ranks_reason(serve):
    folder = serve("""
        worker = Worker(gpu.kernel, sizes=(1, 1, 2)).start()
        for requests in 4, 5:
            worker.serve(scheduled(cached=[(1, 2)] * requests), "PIECEWISE", 8)
        for verified, mode, padded in (3, "FULL", 4), (7, "PIECEWISE", 8):
            worker.model_runner.verified_tokens = verified
            worker.serve(scheduled(cached=[(4, 2)] * 3, drafts=3), mode, padded)
        """)
    assert [(row["tokens"], row["reason"]) for row in steps_of(folder)] == [
        *((4, "data-parallel"), (5, "no-graph-for-batch")),
        *((3, "graph-matches"), (7, "no-graph-for-batch")),
    ]


def test_a_trial_capture_is_not_the_capture(serve):
    folder = serve("w = Worker(); w.init_device(); w.determine_available_memory()")
    assert as_json("report", folder)["engine"]["capture_finished"] is False


def test_time_with_no_request_waiting_belongs_to_no_step(serve):
    folder = serve("""
        worker = Worker(gpu.kernel).start()
        for output in (scheduled(new=[2]), scheduled(new=[2]), scheduled(cached=[(2, 0)])):
            gpu.advance(5_000_000)
            worker.serve(output, "NONE", 2)
        """)
    rows = steps_of(folder)
    assert column(rows, "kind") == ["prefill"] * 3
    assert [row["between_steps_ns"] > 4_000_000 for row in rows] == [False, False, True]


@pytest.mark.parametrize(
    "change",
    [
        "",
        # As the V1 runner has it.
        "Runner.propose_draft_token_ids = lambda self, draft: draft()\n"
        "Worker.sample_tokens = lambda self, _: "
        "[self.model_runner.propose_draft_token_ids(self.draft)] and 'an output'",
    ],
)
def test_a_drafters_launches_are_its_own(serve, change):
    program = """
        graph = gpu.graph_of(3)
        worker = Worker(lambda: gpu.replay(graph), draft=lambda: [gpu.kernel() for _ in range(9)])
        worker.start().serve(scheduled(cached=[(4, 2)] * 2, drafts=3), "FULL", 8)
        """
    folder = serve(program, change)
    names = ["kind", "tokens", "path", "draft_path", "draft_kernel_launches"]
    assert [list(pick(row, names).values()) for row in steps_of(folder)] == [
        ["decode", 8, "full", "eager", 9]
    ]
    # The budget of 24 tokens holds fewer requests than max_num_seqs allows.
    facts = {"speculative_method": "eagle", "tokens_per_request": 4, "max_requests": 6}
    assert pick(as_json("report", folder)["engine"], facts) == facts


def test_a_hook_that_raises_in_every_step_is_reported_once(serve):
    broken = """
    import sys
    native = sys.modules["_gpuprobe_engines.native"].Recorder
    native.decide_step = lambda *_: 1 / 0
    """
    folder = serve(broken + SESSION)
    assert column(steps_of(folder), "path") == ["eager", "full", "full", "full", "empty"]
    assert " ".join(as_json("report", folder)["caveats"]).count("ZeroDivisionError") == 1


def test_an_idle_replica_has_dummy_steps_and_its_own_rank(serve):
    folder = serve("Worker(gpu.kernel, replica=1, sizes=(1, 1, 2)).start().execute_dummy_batch()")
    assert [(row["rank"], row["kind"]) for row in steps_of(folder)] == [(1, "dummy")]
    verdict = as_json("verify", folder)
    assert verdict["missing_ranks"] == [0] and "the replica was idle" in verdict["message"]
    assert as_json("report", folder)["dispatch_includes_waits"] is True
    assert "TP=1, DP=2" in unwrapped(run("report", folder).stdout)


def test_replicas_of_a_dense_model_are_told_that_they_are_alone(record, site, tmp_path):
    program = "Worker(gpu.kernel, replica={}).start().serve(scheduled(new=[2]), 'NONE', 2)"
    variables = site()
    first = record(WORKER + program.format(0), env=variables).rename(tmp_path / "first")
    second = record(WORKER + program.format(1), env=variables)
    assert "lacks rank 0 of 2" in " ".join(as_json("report", second)["caveats"])
    # As on another node, whose clock says nothing.
    rewrite_header(next(first.glob("processes/*.gprec")), host="another")
    assert column(steps_of(first, second), "rank") == [0, 1]


TWO_GROUPS = """
    import os
    def timed(microseconds):
        start = gpu.time + 4_000
        return {"ran": (start, start + 1_000 * microseconds)}
    def forward():
        gpu.allreduce(64, communicator=100 + number // 2, **timed(10 + 10 * number))
        gpu.advance(100_000)
        gpu.kernel("ncclDevKernel_AllGather_RING_LL", **timed(1 + number))
        gpu.advance(100_000)
        # With the like rank of the other group, as replicas agree on their batch size.
        gpu.allreduce(8, communicator=200 + number % 2, **timed(50 + number))
        gpu.advance(100_000)
    number = int(os.environ["NUMBER"])
    sizes = eval(os.environ["SIZES"])
    replica, rank = divmod(number, sizes[0] * sizes[1])
    worker = Worker(forward, rank=rank, replica=replica, sizes=sizes).start()
    for _ in range(3):
        worker.serve(scheduled(cached=[(1, 2)]), "NONE", 1)
    """


@pytest.mark.parametrize(
    ("sizes", "transfer", "unsplit"),
    [
        ((2, 2, 1), [10 + 1, 10 + 1, 30 + 3, 30 + 3], [50, 51, 52, 53]),
        ((2, 1, 2), [10, 10, 30, 30], [1 + 50, 2 + 51, 3 + 52, 4 + 53]),
    ],
    ids=["pipeline", "data"],
)
def test_collectives_are_matched_within_their_tp_group(record, site, sizes, transfer, unsplit):
    program = PRELUDE + WORKER + textwrap.dedent(TWO_GROUPS)
    command = ["sh", "-c", 'for n in 0 1 2 3; do NUMBER=$n "$@" & done; wait', "sh"]
    folder = record([*command, *python(program)], env=site() | {"SIZES": str(sizes)})
    rows = [row for row in steps_of(folder) if row["index"] == 1]
    assert column(rows, "rank") == [0, 1, 2, 3]
    assert [row["comm_transfer_ns"] / 1_000 for row in rows] == transfer
    assert [row["comm_unsplit_ns"] / 1_000 for row in rows] == unsplit
    assert [row["comm_wait_ns"] >= 10_000 for row in rows] == [False, True, False, True]


@pytest.mark.parametrize(
    ("change", "missing", "lost_fields"),
    [
        (
            "Runner.renamed = Runner.prepare_inputs; del Runner.prepare_inputs\n"
            "Runner.__getattr__ = lambda self, name: self.renamed",
            "the dispatcher's choice (this version has no Runner.prepare_inputs)",
            ["padded_tokens", "declared_path", "reason"],
        ),
        (
            "real = scheduled\n"
            "def scheduled(**batch):\n"
            "    output = real(**batch); del output.scheduled_cached_reqs; return output",
            "the kind of steps (AttributeError",
            ["requests", "tokens"],
        ),
        (
            "real = Runner.__init__\n"
            "def __init__(self, config): real(self, config); del self.attn_groups\n"
            "Runner.__init__ = __init__",
            "the attention backend",
            [],
        ),
    ],
)
def test_a_moved_hook_point_is_reported_and_the_rest_works(serve, change, missing, lost_fields):
    folder = serve(SESSION, change)
    rows = steps_of(folder)
    assert column(rows, "path") == ["eager", "full", "full", "full", "empty"]
    assert pick(rows[1], lost_fields) == dict.fromkeys(lost_fields)
    assert f"could not record {missing}" in unwrapped(run("report", folder).stdout)


@pytest.mark.parametrize(
    ("batch", "kind", "uniform"),
    [
        ({"new": [1]}, "prefill", False),
        ({"cached": [(1, 0)]}, "prefill", False),  # a chunked prompt's last token
        ({"cached": [(40, 7)]}, "prefill", False),  # recomputed after preemption
        ({"new": [9], "cached": [(1, 3)]}, "mixed", False),
        ({"cached": [(4, 3), (4, 1)], "drafts": 3}, "decode", True),
        ({"cached": [(4, 3), (2, 1)], "drafts": 3}, "decode", False),
        # On a decode instance, requests arrive with all but one of their tokens computed.
        ({"new": [1], "computed": 99}, "decode", True),
        ({"new": [1, 1], "computed": 99, "cached": [(1, 3)]}, "decode", True),
        ({"new": [1], "computed": 99, "cached": [(4, 3)], "drafts": 3}, "decode", False),
        ({"new": [4], "computed": 9, "cached": [(4, 3)], "drafts": 3, "padded": 1}, "decode", True),
        ({"new": [4], "computed": 99, "cached": [(4, 3)], "drafts": 3}, "mixed", False),
        ({"new": [1, 2], "computed": 99}, "mixed", False),
        ({"new": [1], "cached": [(1, 3)]}, "mixed", False),  # a prompt of one token
    ],
)
def test_kinds_of_batch(batch, kind, uniform):
    found = read_batch(scheduled(**batch))
    assert (found.kind, found.uniform_decode) == (kind, uniform)


@pytest.mark.parametrize(
    ("choice", "batch", "limits", "reason"),
    [
        ("NONE", {}, {"mode": "NONE", "enforce_eager": True}, "enforce-eager"),
        ("NONE", {}, {"mode": "NONE"}, "graphs-off"),
        ("NONE", {"tokens": 33}, {}, "above-capture-size"),
        ("PIECEWISE", {}, {"mode": "PIECEWISE"}, "piecewise-mode"),
        ("PIECEWISE", {"uniform_decode": False}, {}, "not-uniform-decode"),
        ("NONE", {"uniform_decode": False}, {"mode": "FULL_DECODE_ONLY"}, "not-uniform-decode"),
        ("PIECEWISE", {"encoder_input": True}, {"encoder_decoder": True}, "encoder-input"),
        ("NONE", {}, {"follows_other_ranks": True}, "data-parallel"),
        ("PIECEWISE", {"tokens": 32}, {}, "no-graph-for-batch"),
    ],
)
def test_reasons(choice, batch, limits, reason):
    batch = Batch("decode", 4, 4, True, uniform_decode=True)._replace(**batch)
    limits = GraphLimits("FULL_AND_PIECEWISE", False, 32, False, False)._replace(**limits)
    assert reason_for(choice, batch, limits, cascade=False) == reason


def test_a_pooling_request_never_decodes():
    output = scheduled(new=[1], computed=16)
    output.scheduled_new_reqs[0].pooling_params = object()
    assert read_batch(output).kind == "prefill"


@pytest.mark.parametrize(
    ("choice", "batch", "captured", "reason"),
    [
        ("PIECEWISE", (16, 16), {}, "data-parallel"),
        ("PIECEWISE", (17, 17), {}, "no-graph-for-batch"),
        ("NONE", (17, 17), {}, "data-parallel"),  # Alone, it would have run piecewise.
        ("NONE", (17, 17), {"piecewise": 0}, "no-graph-for-batch"),
        ("PIECEWISE", (4, 4), {"full": {4: 16}}, "no-graph-for-batch"),  # No request has drafts.
        ("PIECEWISE", (4, 16), {"full": {4: 16}}, "data-parallel"),
        ("NONE", (2, 21), {"piecewise": 16}, "no-graph-for-batch"),
        ("PIECEWISE", (2, 7), {}, "not-uniform-decode"),
        ("PIECEWISE", (2, 7), {"full": {ANY_WIDTH: 8}, "uneven_drafts": True}, "data-parallel"),
        ("PIECEWISE", (2, 9), {"full": {ANY_WIDTH: 8}, "uneven_drafts": 1}, "no-graph-for-batch"),
    ],
)
def test_a_peer_is_blamed_only_for_what_this_rank_could_replay(choice, batch, captured, reason):
    requests, tokens = batch
    batch = Batch("decode", requests, tokens, True, uniform_decode=tokens % requests == 0)
    limits = GraphLimits("FULL_AND_PIECEWISE", False, 32, False, follows_other_ranks=True)
    captured = Captured({1: 16}, 32, False)._replace(**captured)
    assert reason_for(choice, batch, limits, False, captured) == reason
