"""`graphs-never-replayed`, and the hooks that say what each graph was captured for."""

import textwrap

import numpy as np
import pytest

from gpuprobe.model.engine import Engine
from gpuprobe.model.recording_format import GRAPH
from gpuprobe.model.trace import Graph
from gpuprobe.readers.common.facts import CaptureSpan
from gpuprobe.readers.recording.graphs import read_graphs
from tests.support.common import as_json, pick
from tests.support.engine_hooks import ON_GPU_CLOCK, WORKER
from tests.support.served_steps import Served, report_of, vllm

CHOSE_FULL = {"declared_path": "full", "reason": "graph-matches"}


def graph(tokens, replays=0, **fields):
    usual = {"draft": False, "piecewise": False}
    return Graph(1, 300, 300, 0, 0, 0, 1000, replays, tokens, **usual | fields)


def unused(served, engine=None):
    findings = report_of(served, engine=engine or vllm()).findings
    return {f.evidence["model"]: f for f in findings if f.id == "graphs-never-replayed"}


def test_only_the_size_that_the_batches_needed_is_named():
    served = Served(graphs=[graph(1, replays=3), graph(4), graph(8)])
    served.steps(3).steps(5, "eager", requests=3, **CHOSE_FULL)
    (found,) = unused(served).values()
    assert found.message == (
        "On rank 0, 1 graph for 4 tokens was captured but never launched, although 5 steps from "
        "step 3 on could have used it."
    )
    assert "vLLM than 0.35.0" in found.advice


def test_full_graphs_that_lie_idle_beside_replayed_pieces():
    served = Served(graphs=[graph(4), graph(4, replays=5, piecewise=True)])
    served.steps(5, "piecewise", requests=3, reason="no-graph-for-batch")
    assert unused(served)["target"].evidence["graphs"] == 1
    assert not unused(served, Engine(name="sglang")), "there, that reason is a rule"


def test_pieces_count_once_a_mixed_batch_has_come():
    served = Served(graphs=[graph(1, replays=5), graph(32, piecewise=True)]).steps(5)
    assert not unused(served)
    served.steps(2, "eager", kind="mixed", tokens=20, declared_path="piecewise")
    assert unused(served)["target"].evidence["sizes"] == [32]


def test_the_draft_has_a_finding_of_its_own():
    def served(target, replays, draft="eager"):
        graphs = [graph(4, replays=5 * (target == "full")), graph(4, replays, draft=True)]
        return Served(graphs=graphs).steps(5, target, tokens=4, draft=draft, **CHOSE_FULL)

    assert list(unused(served("full", 0))) == ["draft"]
    assert list(unused(served("eager", 0))) == ["target", "draft"]
    assert list(unused(served("eager", 5, "full"))) == ["target"]
    assert not unused(served("full", 1))


def test_a_recording_without_sizes_goes_by_the_engines_list():
    def served(replays, requests):
        graphs = [graph(None, replays, draft=None, piecewise=None)]
        return Served(graphs=graphs).steps(5, "eager", requests=requests)

    assert unused(served(0, 32))["target"].evidence["sizes"] is None
    assert not unused(served(0, 33)) and not unused(served(1, 32))
    assert not unused(served(0, 32), Engine())


@pytest.mark.parametrize(
    ("graphs", "steps", "process"),
    [
        ([graph(4, discarded=True)], CHOSE_FULL, {}),
        ([graph(4, instantiated_ns=10**15)], CHOSE_FULL, {}),
        ([graph(4), graph(4, replays=1)], CHOSE_FULL, {}),
        ([graph(2)], {}, {}),
        ([graph(4)], {"reason": "data-parallel"}, {}),
        ([graph(4)], {"kind": "prefill"}, {}),
        ([graph(4)], CHOSE_FULL, {"watched": False}),
    ],
    ids=["discarded", "made later", "a variant ran", "too small", "excused", "prefill", "a claim"],
)
def test_near_misses(graphs, steps, process):
    assert not unused(Served(graphs=graphs, **process).steps(5, "eager", requests=3, **steps))


def test_graphs_destroyed_at_exit_still_count_and_inner_spans_say_more():
    records = np.zeros(3, GRAPH)
    records["capture_start"], records["capture_end"] = [10, 30, 70], [20, 40, 80]
    records["destroyed"] = [90, 200, 0]
    spans = [CaptureSpan(25, 20, tokens=8, draft=True), CaptureSpan(5, 50, draft=False)]
    assert [(g.tokens, g.draft, g.discarded) for g in read_graphs(records, spans, 100)] == [
        *[(None, False, True), (8, True, False), (None, None, False)]
    ]


def purposes(report):
    names = ["draft", "piecewise", "tokens", "discarded"]
    return [tuple(pick(g, names).values()) for g in report["ranks"][0]["recording"]["graphs"]]


def test_vllms_captures_reach_the_finding(record, site):
    program = """
        graphs = {}
        def keep(model, descriptor):
            graphs[model, descriptor.cg_mode, descriptor.num_tokens] = gpu.graph_of(9)
        capture.graph = keep
        before = vars(GraphManager)["capture"], vars(Speculator)["capture"]
        worker = Worker(lambda: gpu.replay(graphs["target", Mode.FULL, 4]), draft=gpu.kernel)
        worker.start().serve(scheduled(cached=[(4, 2)], drafts=3), "FULL", 4)
        assert before == (vars(GraphManager)["capture"], vars(Speculator)["capture"])
        """
    folder = record(ON_GPU_CLOCK + WORKER + textwrap.dedent(program), env=site())
    report = as_json("report", folder)
    sizes = [(True, 1), (True, 4), (True, 8), (False, 1), (False, 4)]
    assert purposes(report) == [
        *[(None, None, None, True)] * 10,
        *[(draft, *size, False) for draft in (False, True) for size in sizes],
    ]
    (found,) = [found for found in report["findings"] if found["id"] == "graphs-never-replayed"]
    assert pick(found["evidence"], ["model", "graphs"]) == {"model": "draft", "graphs": 5}


def test_the_v1_runners_captures(record, site):
    change = textwrap.dedent("""
        class Drafter:
            def dummy_run(self):
                capture.graph()
        def _dummy_run(self, num_tokens, cudagraph_runtime_mode=None):
            capture.graph()
            self.drafter.dummy_run()
        Runner._dummy_run, Runner.drafter = _dummy_run, Drafter()
        Runner.cudagraph_dispatcher = Fields(cudagraph_keys={})
        Runner.capture_model = lambda self: self._dummy_run(8, cudagraph_runtime_mode=Mode.FULL)
        Worker.determine_available_memory = lambda self: None
        """)
    program = "capture.graph = lambda: gpu.graph_of(2)\nWorker().start()"
    folder = record(ON_GPU_CLOCK + WORKER + program, env=site(change))
    assert purposes(as_json("report", folder)) == [
        (False, False, 8, False),
        (True, False, 8, False),
    ]


def test_sglangs_captures_are_counted_in_tokens(record):
    program = "from tests.support.programs.fake_sglang import *\n"
    program += "start(gpu=gpu, algorithm='NGRAM', prefill='disabled').serve(decode(1))"
    found = purposes(as_json("report", record(ON_GPU_CLOCK + program)))
    assert found[:4] == [(False, False, 4 * size, False) for size in (1, 4, 8, 256)]


@pytest.mark.parametrize(("draft", "cause"), [(False, "graphs-never-replayed"), (True, None)])
def test_only_the_targets_unused_graphs_explain_eager_decode(draft, cause):
    served = Served(graphs=[graph(1, draft=draft)]).steps(9, "eager", draft="eager")
    found = {finding.id: finding for finding in report_of(served, engine=vllm()).findings}
    assert "graphs-never-replayed" in found and found["eager-decode"].explained_by == cause
