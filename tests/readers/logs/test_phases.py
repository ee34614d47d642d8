"""What the reader makes of a clean log."""

import re

import msgspec
import pytest

from gpuprobe.readers.logs import ServerLog
from tests.support.server_logs import (
    API,
    CORE,
    SGLANG_CAPTURING,
    SGLANG_LISTENING,
    SGLANG_READY,
    UP,
    VLLM_CAPTURING,
    VLLM_LOADED,
    VLLM_READY,
    VLLM_WARM,
    bar,
    real_log,
    sglang,
    sglang_opening,
    state_of,
    statistics,
    vllm,
    vllm_opening,
    worker,
)

BOTH, SGLANGS = "FULL_AND_PIECEWISE", "decode=full,prefill=breakable"
# Engine, version, TP, requested and effective mode, whether captured and ready, and last phase.
REAL = {
    "vllm-0.25-downgraded": ("vllm", "0.25.1", 1, BOTH, "PIECEWISE", True, "stopped"),
    "vllm-0.25-cut-off": ("vllm", "0.25.1", 1, BOTH, None, False, "compiling"),
    "vllm-0.15-tp8": ("vllm", "0.15.1", 8, BOTH, BOTH, True, "failed"),
    "vllm-0.27-tp2": ("vllm", "0.27.1", 2, BOTH, BOTH, True, "stopped"),
    "vllm-fork-piecewise": (
        "vllm",
        "0.3.1.dev10+g67df3dcbd",
        1,
        *["PIECEWISE"] * 2,
        True,
        "serving",
    ),
    "sglang-spec-decode": ("sglang", None, 1, SGLANGS, SGLANGS, True, "stopped"),
}
# The first line that holds a phase's sign begins it.
SIGNS = {
    "loading": rb"Starting to load model|Load weight begin|checkpoint shards",
    "compiling": rb"for vLLM's torch\.compile",
    "capturing": rb"Capturing CUDA graphs|CUDA graph begin",
    "ready": rb"pid=\d+\)\S* INFO: +Application startup complete|fired up",
    "stopped": rb"shutdown triggered|SIGTERM received\. ",
    "failed": rb"encountered a fatal error",
}


@pytest.mark.parametrize("name", REAL)
def test_real_logs(name):
    state = state_of(real_log(name))
    engine = state.engine
    facts = engine.name, engine.version, engine.tensor_parallel
    modes = engine.requested_mode, engine.effective_mode
    assert (*facts, *modes, engine.capture_finished, state.phase) == REAL[name]
    assert state.was_ready == engine.capture_finished
    assert (state.starts, state.caveats) == (1, [])


@pytest.mark.parametrize("name", REAL)
@pytest.mark.slow_after_first
def test_the_phase_is_true_at_every_line(name):
    lines = real_log(name).splitlines(keepends=True)
    reader, signs, phase, running, moves = ServerLog(), dict(SIGNS), "starting", 0, 0
    for number, line in enumerate(lines):
        reader.feed(line)
        if begun := next((p for p, sign in signs.items() if re.search(sign, line)), None):
            phase = begun
            del signs[begun]
        if count := re.search(rb"Running: (\d+) reqs", line):
            running = int(count[1])
        state = reader.state()
        allowed = {"serving" if phase == "ready" and running else phase}
        allowed |= {"unknown"} if phase == "starting" and not state.moves else set()
        allowed |= {"serving"} if phase == "ready" and "sglang" in name else set()
        assert state.phase in allowed, (number, line)
        assert state.moves >= moves
        moves = state.moves
    assert state == state_of(b"".join(lines))


def test_real_captures_and_capacity():
    state = state_of(real_log("sglang-spec-decode"))
    (rank,) = state.ranks
    assert [c.name for c in rank.captures] == ["target prefill", "target verify", "draft verify"]
    first = rank.captures[0]
    assert first.end_ns - first.start_ns == 216_190_000_000
    assert (first.free_before_gib, first.free_after_gib, first.took_gib) == (12.52, 7.27, 5.24)
    assert state.engine.captured_sizes == [16 * size for size in range(1, 9)]
    assert (state.resources.kv_cache_tokens, state.engine.max_requests) == (185_897, 48)
    # Ray passes this rank's last line on long after the server is ready.
    first = state_of(real_log("vllm-0.15-tp8")).ranks[0]
    assert (first.pid, first.graphs_captured, first.captures[0].finished) == (1401, 30, True)


def test_a_whole_start():
    state = state_of(VLLM_READY)
    timeline = [(p.name, p.start_ns / 1e9, p.duration_ns / 1e9) for p in state.timeline]
    assert timeline == [
        ("starting", 0, 10),
        ("loading", 10, 25),
        ("compiling", 35, 20),
        ("capturing", 55, 10),
    ]
    assert (state.address, state.pids) == (("::1", 8000), [10, 20, 30, 31])
    assert (state.engine.captured_sizes, state.engine.full_graph_sizes) == ([1, 2, 4, 8], [1, 2, 4])
    assert [phase.name for phase in state.ranks[0].phases] == ["load_model", "compile", "capture"]


def test_progress_within_a_capture():
    assert state_of(VLLM_LOADED).engine.effective_mode is None
    state = state_of(VLLM_CAPTURING)
    assert (state.engine.capture_finished, state.engine.captured_sizes) == (False, None)
    ranks = [(rank.phase, rank.graphs_captured, rank.graphs_planned) for rank in state.ranks]
    assert ranks == [("capturing", 3, 4), ("unknown", None, None)]
    ranks = [(rank.phase, rank.graphs_captured) for rank in state_of(SGLANG_CAPTURING).ranks]
    assert ranks == [("capturing", 1), ("loading", None)]


def test_a_trial_capture_is_not_the_capture():
    finished = vllm("Graph capturing finished in 2 secs, took 0.1 GiB", worker(0), second=40)
    trial = f"{VLLM_LOADED}{bar('FULL', 2, 2)}\n{finished}"
    assert state_of(trial).engine.capture_finished is False
    rank = state_of(trial + VLLM_READY.removeprefix(VLLM_LOADED)).ranks[0]
    assert ([c.trial for c in rank.captures], rank.graphs_captured) == ([True, False], 7)


def test_a_missing_line_proves_nothing():
    engine = state_of(VLLM_LOADED + UP).engine
    assert (engine.capture_finished, engine.effective_mode) == (None, None)
    state = state_of(VLLM_READY.replace(bar("FULL", 3, 3), ""))
    assert state.engine.effective_mode is None
    assert "only PIECEWISE graphs" in state.caveats[0]


def test_a_downgrade_in_the_front_end():
    early = vllm(
        "Pooling models do not support full cudagraphs. Overriding cudagraph_mode to PIECEWISE."
    )
    engine = state_of(vllm_opening(mode="<CUDAGraphMode.PIECEWISE: 1>", early=early)).engine
    assert (engine.requested_mode, engine.downgrades[0].cause) == (BOTH, "pooling")
    off = sglang("Cuda graph is disabled because of using torch native attention backend")
    engine = state_of(off + sglang_opening(disable_cuda_graph=True)).engine
    assert engine.requested_mode == "decode=full,prefill=disabled"
    assert (engine.effective_mode, engine.enforce_eager) == (
        "decode=disabled,prefill=disabled",
        False,
    )
    assert state_of(sglang_opening(disable_cuda_graph=True)).engine.enforce_eager


def test_the_first_engine_of_vllm():
    head = "INFO 08-19 07:51:03 model_runner.py:732] "
    state = state_of(
        f"{head}vLLM API server version 0.5.4\n"
        f"{head}Initializing an LLM engine (v0.5.4) with config: tensor_parallel_size=1, a=b\n"
        f"{head}Loading model weights took 2.3463 GB\n{head}# GPU blocks: 22982, # CPU blocks: 6\n"
        f"{head}Capturing the model for CUDA graphs. This may lead to\n"
        f"{head}Graph capturing finished in 9 secs.\nINFO:     Application startup complete.\n"
    )
    assert (state.phase, state.engine.version, state.engine.capture_finished) == (
        "ready",
        "0.5.4",
        True,
    )


def test_ready_only_once_requests_are_taken():
    assert state_of(VLLM_WARM + vllm("Starting vLLM server on http://h:1")).phase == "capturing"
    several = vllm_opening(early=vllm("Started 2 API server processes")) + UP
    assert (state_of(several).phase, state_of(several + UP).phase) == ("starting", "ready")
    assert (state_of(SGLANG_LISTENING).phase, state_of(SGLANG_READY).phase) == (
        "capturing",
        "ready",
    )


def test_headless_nodes():
    launch = vllm("Launching 1 data parallel engine(s) in headless mode, with head node address a.")
    engine = VLLM_WARM[VLLM_WARM.index(f"({CORE})") :]
    state = state_of(launch + engine)
    assert (state.phase, state.headless, state.starts) == ("ready", True, 1)
    dummy = sglang("Dummy health check server started in background thread at h:1")
    assert state_of(sglang_opening(node_rank=1) + dummy).phase == "ready"
    both = state_of(sglang_opening() + sglang_opening(node_rank=1) + dummy)
    assert (both.phase, both.starts) == ("starting", 1)


def test_serving_follows_the_statistics():
    log = VLLM_READY + statistics(2, 70) + statistics(3, 80)
    state = state_of(log)
    assert (state.phase, state.running_requests) == ("serving", 3)
    assert state.last_line_time - state.phase_began == 10
    hung = state_of(log + statistics(3, 90, tokens=0.0) + f'({API}) INFO:     h - "GET /health"\n')
    assert (hung.moves, hung.last_move_time) == (state.moves, state.last_move_time)
    assert state_of(log + statistics(0, 90)).phase == "ready"
    assert state_of(log + statistics(4, 90) + statistics(0, 90, engine=1)).running_requests == 4
    # A rotated file holds no start.
    assert state_of(statistics(1, 0) + statistics(1, 10)).phase == "serving"


def test_sglang_says_nothing_when_it_falls_idle():
    log = SGLANG_READY + sglang("Decode batch, #running-req: 1, cuda graph: True", "TP0", 30)
    assert state_of(log).phase == "serving"
    assert state_of(log + sglang('INFO:     h - "POST /generate" 200', second=31)).phase == "ready"
    later = state_of(log + sglang('INFO:     h - "GET /health" 200', second=200))
    assert (later.phase, later.running_requests) == ("ready", None)


@pytest.mark.parametrize("count", [2, 3, 9])
@pytest.mark.parametrize("size", [None, 700])
def test_the_last_of_several_starts(count, size):
    earlier = [SGLANG_READY, VLLM_READY, "vllm: error: unrecognized arguments: -x\n"] * 3
    state = state_of("".join(earlier[: count - 1]) + VLLM_LOADED, size)
    assert state.caveats == [f"The log holds {count} starts, and only the last was read."]
    assert msgspec.structs.replace(state, starts=1, caveats=[]) == state_of(VLLM_LOADED)


def test_the_next_file_keeps_the_state():
    reader = ServerLog()
    reader.feed(VLLM_WARM.rstrip().encode())
    reader.next_file()
    reader.feed(VLLM_READY.removeprefix(VLLM_WARM).encode())
    assert reader.state() == state_of(VLLM_READY)


def test_time_runs_on_into_a_new_year():
    log = VLLM_LOADED.replace("08-04 07:00", "12-31 23:59") + UP
    state = state_of(log + vllm("Shutting down FastAPI").replace("08-04 07", "01-01 00"))
    assert state.last_line_time - state_of(log).last_line_time == 28
