"""The hooks and the library together, around an imitation of SGLang."""

import pytest

from gpuprobe.engines.sglang.config import Place
from tests.support.common import as_json, column, pick, steps_of
from tests.support.engine_hooks import DECISION, both_layouts, server_of, table
from tests.support.recordings import caveats

SESSION = """
    for batch in prefill(30, 2), decode(3), decode(257), batch_of("MIXED", 4, 65):
        scheduler.serve(batch)
    """


@pytest.fixture
def serve(record):
    return server_of(record)


@both_layouts
def test_a_served_session(serve, old):
    folder = serve(SESSION, old=old)
    assert table(folder, DECISION) == [
        ("prefill", 2, 30, 64, "piecewise", "piecewise-mode", "piecewise"),
        ("decode", 3, 3, 4, "full", "graph-matches", "full"),
        ("decode", 257, 257, 257, "eager", "above-capture-size", "eager"),
        ("mixed", 4, 65, 65, "eager", "above-capture-size", "eager"),
    ]
    report = as_json("report", folder)
    mode = "decode=full,prefill=" + ("piecewise" if old else "breakable")
    facts = {
        "name": "sglang",
        "version": "9.9",
        "enforce_eager": False,
        "requested_mode": mode,
        "effective_mode": mode,
        "attention_backend": "fa3, flashinfer",
        "capture_sizes": [1, 4, 8, 256, 512],
        "captured_sizes": [1, 4, 8, 256],
        "capture_finished": True,
        "max_requests": 280,
        "tokens_per_request": 1,
        "overlap_scheduling": True,
        "capture_option": "cuda_graph_bs" if old else "cuda_graph_max_bs_decode",
        "speculative_method": None,
    }
    assert pick(report["engine"], facts) == facts
    phases = report["ranks"][0]["phases"]
    captures = ["capture"] * (2 if old else 1)
    assert column(phases, "name") == ["init_device", "load_model", "kv_cache", *captures]
    assert None not in column(phases, "duration_ns")
    assert "could not record" not in " ".join(report["caveats"])
    assert "declared-mismatch" not in column(report["findings"], "id")


@both_layouts
@pytest.mark.parametrize(
    ("options", "reasons", "enforce_eager"),
    [
        ({"flag": True}, ["enforce-eager"] * 2, True),
        ({"decode": "disabled", "prefill": "disabled"}, ["graphs-off"] * 2, False),
        ({"prefill": "disabled"}, ["not-uniform-decode", "graph-matches"], False),
    ],
)
@pytest.mark.slow_after_first
def test_graphs_that_are_off_by_flag_or_by_the_engine(serve, old, options, reasons, enforce_eager):
    folder = serve("scheduler.serve(prefill(4)); scheduler.serve(decode(1))", old=old, **options)
    assert column(steps_of(folder), "reason") == reasons
    engine = as_json("report", folder)["engine"]
    decodes = reasons[1] == "graph-matches"
    assert engine["enforce_eager"] is enforce_eager
    assert engine["requested_mode"].startswith(f"decode={'disabled' if enforce_eager else 'full'}")
    assert (
        engine["effective_mode"] == f"decode={'full' if decodes else 'disabled'},prefill=disabled"
    )
    assert engine["capture_finished"] is decodes


# The reason, the layouts that have it, what the decode runner is like, and the batch it refuses.
REFUSALS = [
    ("input-embeddings", "new", {}, "decode(2, replace_embeds=Tensor(1)"),
    ("not-uniform-decode", "new old", {}, "batch_of('TARGET_VERIFY', 2, 7"),
    ("no-encoder-input", "new old", {"is_encoder_decoder": 1}, "decode(1, encoder_lens_cpu=[0]"),
    ("hidden-states", "old", {}, "decode(2, capture_hidden_mode=2"),
    ("data-parallel", "new", {"require_mlp_sync": 1}, "decode(2, can_run_decode_cuda_graph=False"),
    ("data-parallel", "old", {"require_mlp_sync": 1}, "decode(2, can_run_dp_cuda_graph=False"),
    (
        *("data-parallel", "new old", {"require_mlp_tp_gather": 1}),
        "decode(2, original_global_num_tokens_cpu=[2, 300]",
    ),
    ("no-graph-for-batch", "new old", {"disable_padding": 1}, "decode(3"),
    ("two-batch-overlap", "new old", {"enable_two_batch_overlap": 1}, "decode(2, can_run_tbo=0"),
    (None, "new old", {}, "decode(2"),
    ("prompt-logprobs", "old", {}, "prefill(9, return_logprob=True"),
    ("input-embeddings", "new", {}, "prefill(9, input_embeds=Tensor(9)"),
    ("hidden-states", "new", {}, "prefill(9, capture_hidden_mode=2"),
    ("too-much-padding", "new", {}, "prefill(7"),
    (
        *("data-parallel", "new", {}),
        "prefill(9, global_num_tokens_cpu=[9, 99], can_run_dp_prefill_cuda_graph=False",
    ),
    (None, "new old", {}, "prefill(8"),
]


@both_layouts
def test_each_reason_and_none_where_no_rule_explains_it(serve, old):
    cases = [case for case in REFUSALS if ("old" if old else "new") in case[1]]
    program = "graphs = scheduler.tp_worker.model_runner.for_decode\nusual = dict(vars(graphs))\n"
    for _, _, runner, batch in cases:
        program += f"graphs.__dict__ = usual | {runner}\nscheduler.serve({batch}, refused=True))\n"
    folder = serve(program, old=old)
    assert table(folder, ["declared_path", "reason"]) == [("eager", case[0]) for case in cases]
    assert "could not record" not in caveats(folder)


def test_a_graph_that_fetches_its_own_inputs(serve):
    folder = serve(
        "scheduler.serve(batch := decode(3)); batch.input_ids = None; scheduler.serve(batch)"
    )
    assert table(folder, DECISION[2:5]) == [(3, 4, "full")] * 2


def test_a_breakable_decode_graph_is_declared_piecewise(serve):
    folder = serve("scheduler.serve(decode(5))", decode="breakable")
    assert table(folder, DECISION[3:6]) == [(8, "piecewise", "piecewise-mode")]


def test_a_decode_step_that_a_peer_turns_into_a_prefill(serve):
    folder = serve("""
        DecodeGraphs.require_mlp_sync = True
        for tokens in 10, 70:
            scheduler.serve(decode(2, can_run_decode_cuda_graph=False, synchronised_tokens=tokens))
        """)
    assert table(folder, DECISION) == [
        ("decode", 2, 2, 16, "piecewise", "data-parallel", "piecewise"),
        ("decode", 2, 2, 70, "eager", "data-parallel", "eager"),
    ]


def test_a_decode_batch_that_the_scheduler_recasts_as_an_extend_is_still_decode(serve):
    folder = serve("""
        for batch in prefill(3, 3), recast(3), recast(3, refused=True), recast(300):
            scheduler.serve(batch)
        """)
    assert table(folder, DECISION) == [
        ("prefill", 3, 3, 4, "piecewise", "piecewise-mode", "piecewise"),
        ("decode", 3, 3, 4, "piecewise", "data-parallel", "piecewise"),
        ("decode", 3, 3, 3, "eager", "data-parallel", "eager"),
        ("decode", 300, 300, 300, "eager", "above-capture-size", "eager"),
    ]


def test_graphs_captured_after_start_up_are_followed(serve):
    program = """
        settings.decode = "full"
        scheduler.tp_worker.model_runner.init_decode_cuda_graph()
        scheduler.serve(decode(3))
        """
    assert table(serve(program, decode="disabled"), DECISION[3:6]) == [(4, "full", "graph-matches")]


def test_a_capture_that_fails_is_not_finished(serve):
    report = as_json("report", serve("", "DecodeGraphs.__init__ = lambda _: 1 / 0", exit_code=1))
    assert report["engine"]["capture_finished"] is False
    last = report["ranks"][0]["phases"][-1]
    assert (last["name"], last["duration_ns"]) == ("capture", None)


def test_a_late_sampler_belongs_to_its_step_and_other_work_to_none(serve):
    folder = serve("""
        for has_grammar in True, False:
            scheduler.serve(decode(1, has_grammar=has_grammar))
            launch(5)
        """)
    assert column(steps_of(folder), "kernel_launches") == [1, 1]


def test_time_with_no_request_waiting_belongs_to_no_step(serve):
    folder = serve("""
        def later(batch, **state):
            gpu.advance(5_000_000)
            vars(scheduler).update(state)
            scheduler.serve(batch)
        later(prefill(4))
        later(prefill(64), chunked_req=object())
        later(prefill(4), chunked_req=None)
        later(decode(1))
        later(prefill(4), running_batch=decode(1))
        later(prefill(4), running_batch=Fields(reqs=[Fields(finished=lambda: True)]))
        later(decode(1), last_batch=None)
        later(decode(1), last_batch=batch_of("PREBUILT", 1, 0))
        """)
    waited = [row["between_steps_ns"] > 4_000_000 for row in steps_of(folder)]
    assert waited == [False, False, True, True, True, False, False, False]


@both_layouts
def test_an_idle_rank_has_one_dummy_step_for_each_of_its_peers_steps(serve, old):
    program = """
        idle = batch_of("IDLE", 0, 0)
        scheduler.serve(idle)
        scheduler.serve(batch_of("PREBUILT", 2, 0))
        scheduler.serve(batch_of("PREBUILT", 2, 0, inner_idle_batch=idle))
        """
    folder = serve(program, old=old, attention_dp=True, tp_size=2, dp_size=2, tp_rank=1, dp_rank=1)
    assert table(folder, ["rank", *DECISION[:5]]) == [(1, "dummy", 0, 0, 1, "full")] * 2
    assert as_json("verify", folder)["missing_ranks"] == [0]
    assert "attention group" not in caveats(folder)


@both_layouts
def test_a_later_stage_of_a_second_replica(serve, old):
    sizes = {"tp_size": 2, "pp_size": 3, "dp_size": 4}
    folder = serve(SESSION, old=old, tp_rank=1, pp_rank=2, dp_rank=1, **sizes)
    assert set(column(steps_of(folder), "rank")) == {11}
    assert len(as_json("verify", folder)["missing_ranks"]) == 23
    engine = as_json("report", folder)["engine"]
    assert [engine[f"{kind}_parallel"] for kind in ("tensor", "pipeline", "data")] == [2, 3, 4]


@pytest.mark.parametrize(("replicas", "attention_groups"), [(3, 1), (1, 2)])
def test_ranks_are_unique_and_a_group_is_one_stage_of_one_replica(replicas, attention_groups):
    groups = {}
    for replica in range(replicas):
        for stage in range(2):
            for tp_rank in range(4):
                dp_rank = replica if replicas > 1 else tp_rank // 2
                facts = Place(tp_rank, stage, dp_rank, 4, 2, replicas, attention_groups).facts()
                groups.setdefault(facts["group"], []).append(facts["rank"])
                assert facts["world_size"] == 8 * replicas
    assert list(groups.values()) == [list(range(i, i + 4)) for i in range(0, 8 * replicas, 4)]


def test_attention_groups_of_several_ranks_bring_a_caveat(serve):
    folder = serve(SESSION, attention_dp=True, tp_size=4, dp_size=2, dp_rank=0)
    assert "allreduces within an attention group" in caveats(folder)


@pytest.mark.parametrize(
    ("change", "missing", "lost_fields"),
    [
        (
            "DecodeGraphs.__getattr__ = lambda self, name: self.run if name == 'execute' else "
            "object.__getattribute__(self, name)\ndel DecodeGraphs.execute",
            "the graph decision (this version has no DecodeGraphs.execute)",
            ["padded_tokens", "declared_path", "reason"],
        ),
        (
            "DecodeGraphs.execute = lambda self, batch: launch(graphs=[self.graphs[4]])",
            "padded tokens (AttributeError",
            ["padded_tokens"],
        ),
        (
            "Scheduler.serve = lambda self, b: delattr(b, 'reqs') or self.run_batch(b)",
            "the kind of steps (AttributeError",
            ["requests"],
        ),
        ("del Scheduler.chunked_req", "whether a request was waiting", []),
        (
            "del PrefillGraphs.max_num_tokens\n"
            "PrefillGraphs.accepts = lambda self, batch: batch.input_ids.shape[0] < 65",
            "the reason for the graph decision",
            [],
        ),
        (
            "del MODULES['sglang.srt.runtime_context']['get_exec']",
            "the effective graph mode",
            ["declared_path", "reason"],
        ),
        ("del MODULES['sglang.srt.runtime_context']['get_parallel']", "the scheduler's rank", []),
        ("del MODULES['sglang.srt.model_executor.model_runner']", "start-up phases", []),
        ("del ServerArgs.cuda_graph_backend_decode", "the requested graph mode", []),
        ("del ModelRunner.decode_attention_backend_str", "the attention backend", []),
    ],
)
@pytest.mark.slow_after_first
def test_a_moved_hook_point_is_reported_and_the_rest_works(serve, change, missing, lost_fields):
    folder = serve(SESSION, change)
    rows = steps_of(folder)
    assert column(rows, "path") == ["piecewise", "full", "eager", "eager"]
    whole = {"requests": 3, "tokens": 3, "padded_tokens": 4}
    whole |= {"declared_path": "full", "reason": "graph-matches"}
    assert pick(rows[1], whole) == whole | dict.fromkeys(lost_fields)
    assert f"could not record {missing}" in caveats(folder)
