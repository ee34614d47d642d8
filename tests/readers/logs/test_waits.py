"""Lines that report waiting, JIT builds, and what journalctl leaves out."""

import json
import os
import re
import time

import pytest

from gpuprobe.readers.logs.clock import least_age
from tests.support.commands import invoke
from tests.support.server_logs import (
    API,
    CORE,
    SGLANG_LISTENING,
    SGLANG_READY,
    VLLM_CAPTURING,
    VLLM_LOADED,
    VLLM_READY,
    access,
    sglang,
    sglang_opening,
    state_of,
    statistics,
    traceback,
    vllm,
    vllm_opening,
    worker,
)

BROADCAST = "No available shared memory broadcast block found in 60 seconds. This typically"
CHECK = "Health check failed. Server couldn't get a response from detokenizer for last 20 seconds."
DECODE = "Decode batch, #running-req: 2, cuda graph: True, gen throughput (token/s): 9"
BUILD = "2026-08-04 07:01:00,310 - INFO - core.py:5 - flashinfer.jit: Building JIT module topk; x\n"
PLACEMENT = "Waiting for creating a placement group of specs for 70 seconds."
C10D = "[W804 socket.cpp:4] [c10d] The"
CHECKS_PREFILL = "Prefill batch, #new-seq: 1, #new-token: 1, #cached-token: 0, #running-req: 0,"
SOFT = "Scheduler watchdog timeout (self.watchdog_timeout=30, self.soft=True)"


BUSY = SGLANG_READY + sglang(DECODE, second=30)


def broadcasts(*seconds, level="INFO"):
    return "".join(vllm(BROADCAST, CORE, level, second=second) for second in seconds)


def checks(*seconds, path="/health"):
    return "".join(sglang(CHECK, second=n) + access(f"GET {path}", 503, n) for n in seconds)


def status_of(log, tmp_path):
    (path := tmp_path / "server.log").write_text(log)
    result = invoke("status", path, "--format", "json")
    return result.exit_code, json.loads(result.stdout)


@pytest.mark.parametrize(
    ("before", "line", "kind"),
    [
        (VLLM_READY, broadcasts(200), "broadcast"),
        (VLLM_READY, access("GET /health", 503), "health"),
        (VLLM_READY, access("\x1b[1mGET /ping", "\x1b[91m500"), "health"),
        (SGLANG_READY, checks(60), "health"),
        (SGLANG_READY, sglang(SOFT, "TP1", 90), "watchdog"),
        (vllm_opening(), vllm(PLACEMENT, CORE), "placement"),
        (
            vllm_opening(),
            "(autoscaler +6s) Error: No available node types can fulfill\n",
            "placement",
        ),
        (
            vllm_opening(),
            vllm("Waiting for 0 local, 2 remote core engine proc(s) to connect."),
            "engines",
        ),
        (vllm_opening(), "[W804 socket.cpp:4] [c10d] The client socket has timed out\n", "peers"),
        (
            VLLM_LOADED,
            'a.py:9: UserWarning: Waited on lock file "/c/lock" for 9 seconds.\n',
            "lock",
        ),
        (sglang_opening(), sglang("Still waiting to acquire lock on /c/a.lock"), "lock"),
        (VLLM_READY, broadcasts(200, level="DEBUG"), None),
        (VLLM_READY, access("GET /metrics") + access("GET /healthy", 503), None),
        (VLLM_READY, vllm(f"Received request 1: prompt: '{BROADCAST}'", source="logger.py"), None),
        (SGLANG_LISTENING, access("GET /health", 503, 27), None),
        (SGLANG_LISTENING, checks(60), "health"),
        (SGLANG_READY, access("GET /health", 503, 28), None),
        (statistics(0, 70), access("GET /health", 503), "health"),
        (vllm_opening(), f"{C10D} server socket on [::1]:9 has timed out, will retry.\n", "peers"),
        (
            vllm_opening(),
            f"{C10D} client socket has failed to connect to [::1]:9 (errno: 97)\n",
            None,
        ),
    ],
)
def test_waiting_is_noted_and_is_no_progress(before, line, kind):
    state = state_of(before + line)
    assert [(wait.kind, wait.count) for wait in state.waits] == [(kind, 1)] * bool(kind)
    assert state.moves == state_of(before).moves
    assert state_of(before + line, 50) == state


@pytest.mark.parametrize(
    ("log", "exit_code", "cause"),
    [
        (VLLM_READY + statistics(3, 70) + broadcasts(130, 190, 250), 4, "waiting-for-workers"),
        (VLLM_READY + broadcasts(330, 390), 4, "waiting-for-workers"),
        (VLLM_READY + broadcasts(330), 3, "waiting-for-workers"),
        (VLLM_READY + broadcasts(130, 190, 250) + statistics(0, 255), 0, None),
        (VLLM_READY + broadcasts(130, 190) + vllm("Some note", second=900), 0, None),
        (VLLM_READY + statistics(3, 70) + statistics(3, 300, tokens=0.0), 3, None),
        (VLLM_READY + statistics(0, 70) + statistics(0, 300, tokens=0.0), 0, None),
        (SGLANG_READY + checks(60, 120, 180), 4, "health-checks-failing"),
        (SGLANG_READY + checks(60, 120, 180) + access("GET /health", 200, 190), 0, None),
        (SGLANG_READY + checks(60, 120, 180) + sglang(DECODE, second=185), 0, None),
        (
            SGLANG_READY
            + checks(60, 180, path="/health_generate")
            + access("GET /health", 200, 190),
            4,
            "health-checks-failing",
        ),
        (
            # The scheduler runs each check's request, and the detokenizer hangs.
            SGLANG_READY
            + "".join(checks(n) + sglang(DECODE, second=n + 1) for n in (60, 120, 180)),
            4,
            "health-checks-failing",
        ),
        (
            SGLANG_LISTENING + checks(27) + sglang("The server is fired up and ready", second=28),
            0,
            None,
        ),
        (vllm_opening() + vllm(PLACEMENT, CORE, second=200), 4, "waiting-for-placement"),
        (VLLM_LOADED + broadcasts(100, 160, 220), 0, "waiting-for-workers"),
        (VLLM_CAPTURING + BUILD + broadcasts(120, 180, 240), 0, None),
        (vllm_opening() + vllm("vLLM is using nccl==2.28.9", worker(0)), 0, "nccl-start"),
        (sglang_opening() + sglang("sglang is using nccl==2.28.9", "TP0"), 0, "nccl-start"),
        (sglang_opening() + sglang("Init parallel begin.", "TP0"), 0, "joining-ranks"),
        (sglang_opening(tp_size=1) + sglang("Init parallel begin."), 0, None),
        (vllm_opening(early=vllm("vLLM is using nccl==2.28.9", worker(0))), 0, None),
    ],
    ids=range(21),
)
def test_what_a_log_alone_says_of_a_hang(tmp_path, log, exit_code, cause):
    code, status = status_of(log, tmp_path)
    assert (code, [c["id"] for c in status["causes"]]) == (exit_code, [cause] * bool(cause))


def slow_steps(*seconds):
    return "".join(broadcasts(n) + statistics(3, n + 5) for n in seconds)


@pytest.mark.parametrize(
    ("log", "phase"),
    [
        (VLLM_READY + slow_steps(130, 205), "serving"),
        (VLLM_READY + slow_steps(130, 190), "stalled"),  # Another engine makes the tokens.
        (VLLM_READY + slow_steps(130, 190) + statistics(0, 200), "ready"),
        (broadcasts(130, 190, 250), "unknown"),
        (checks(60, 120, 180), "stalled"),
        (SGLANG_LISTENING + checks(60, 120, 180), "stalled"),
        (SGLANG_LISTENING + BUILD + checks(60, 120, 180), "compiling"),
        (BUSY + checks(60, 180) + access("GET /health", 200, 190), "ready"),
        (BUSY + checks(60, 180) + access("GET /health_generate", 200, 190), "ready"),
        (BUSY + access("GET /health_generate", 200, 190), "ready"),
        (BUSY + access("GET /health", 200, 190), "unknown"),  # It may not ask the scheduler.
        (
            SGLANG_READY
            + "".join(checks(n) + sglang(DECODE, second=n + 1) for n in (60, 120, 180))
            + access("POST /generate", 200, 182) * 2,
            "ready",
        ),
        (
            SGLANG_READY
            + "".join(
                checks(n, path="/health_generate") + sglang(CHECKS_PREFILL, second=n + 1)
                for n in (60, 120, 180)
            )
            + access("GET /health", 200, 182),
            "stalled",
        ),
    ],
    ids=range(13),
)
def test_a_recovery_or_the_mere_end_of_a_log(tmp_path, log, phase):
    assert status_of(log, tmp_path)[1]["phase"] == phase


@pytest.mark.parametrize(("after", "exit_code"), [("", 0), (statistics(3, 80, tokens=0.0), 3)])
def test_an_old_copy_of_a_busy_vllms_log_is_no_hang(tmp_path, after, exit_code):
    (path := tmp_path / "server.log").write_text(VLLM_READY + statistics(3, 70) + after)
    os.utime(path, (time.time() - 3600,) * 2)
    assert invoke("status", path).exit_code == exit_code


def test_an_end_is_given_by_how_long_ago_it_was(tmp_path):
    log = VLLM_LOADED + vllm("EngineCore failed to start.", CORE, "ERROR", second=60)
    (path := tmp_path / "server.log").write_text(log)
    os.utime(path, (time.time() - 3000,) * 2)
    assert re.match(r"FAILED 50 min \d+ s ago: ", invoke("status", path).stdout)


@pytest.mark.parametrize(
    "line",
    [
        "2026-08-04 07:36:30  [TileLang:jit:INFO] (kernel.py:133): TileLang begins to compile",
        "[aiter] [pid=7 pname=Worker-1] start build [module_norm] under /c",
    ],
)
def test_newer_builders_lines_count_on_a_running_server(line):
    assert state_of(f"{VLLM_READY}{line}\n").building


def test_sglangs_newer_start_shows_the_rank_that_lags(tmp_path):
    log = "".join(sglang("Init parallel begin.", f"TP{rank}") for rank in (0, 1))
    log += sglang("Init parallel ends. elapsed=2.00 s", "TP0", 2) + sglang(
        "Load weight begin.", "TP0", 3
    )
    assert status_of(sglang_opening() + log, tmp_path)[1]["lagging_ranks"] == [1]
    assert state_of(log).ranks[0].phases[0].duration_ns == 2 * 10**9


@pytest.mark.parametrize(
    ("before", "begins", "ends", "what"),
    [
        (VLLM_CAPTURING, BUILD, vllm("Graph capturing finished in 6 secs"), "FlashInfer (topk)"),
        (VLLM_CAPTURING[:-1], BUILD, "flashinfer.jit: Finished loading\n", "FlashInfer (topk)"),
        (
            VLLM_LOADED,
            "Building extension module fused...\n",
            "Loading extension module fused\n",
            "fused",
        ),
        (
            VLLM_LOADED,
            "DeepGEMM warmup:  50%|# | 1/2 [00:01]\n",
            "DeepGEMM warmup: 100%|# | 2/2 [\n",
            "DeepGEMM",
        ),
        (
            sglang_opening(),
            sglang("Try DeepGEMM JIT Compiling for <GEMM_NT> N=1", "TP0"),
            sglang("Load weight begin.", "TP0"),
            "DeepGEMM (GEMM_NT)",
        ),
    ],
    ids=range(5),
)
def test_a_jit_build_is_a_phase(tmp_path, before, begins, ends, what):
    code, status = status_of(before + begins, tmp_path)
    assert (code, status["phase"]) == (0, "compiling") and what in status["summary"]
    assert state_of(before + begins + ends).building is None


def test_a_build_for_a_request_lasts_until_tokens_come():
    assert state_of(VLLM_READY + BUILD).building == "FlashInfer (topk)"
    assert state_of(VLLM_READY + BUILD + statistics(1, 200)).building is None


NINJA = "RuntimeError: Ninja build failed. Ninja output:\n" + "[1/99] nvcc -c a.cu\n" * 40
NO_HEADER = "a.cu:1:10: fatal error: curand.h: No such file or directory"
UNDEFINED = 'a.cuh(152): error: identifier "x" is undefined'


@pytest.mark.parametrize(
    ("printed", "exception", "cause", "message"),
    [
        (
            "",
            f"{NINJA}nvcc fatal   : Unsupported gpu architecture",
            "build",
            "nvcc fatal   : Unsup",
        ),
        (
            "",
            f"{NINJA}a.cu(3): warning: unused\n{UNDEFINED}\nb.cu(1): error: x",
            "build",
            UNDEFINED,
        ),
        (
            "",
            f"{NINJA}/bin/sh: 1: /cuda/bin/nvcc: not found",
            "build",
            "/bin/sh: 1: /cuda/bin/nvcc",
        ),
        (
            "",
            f"{NINJA}/bin/ld: cannot find -lcuda\ncollect2: error: ld",
            "build",
            "/bin/ld: cannot",
        ),
        ("", f"{NINJA}FAILED: a.o\nKilled", "build_killed", "Killed"),
        ("", f"{NINJA}FAILED: [code=137] a.o\nKilled", "build_killed", "FAILED: [code=137]"),
        ("", f"{NINJA}nvcc error   : 'cicc' died due to signal 9", "build_killed", "nvcc error"),
        ("", f"{NINJA}c++: fatal error: Killed signal terminated program", "build_killed", "c++"),
        (
            "",
            "CalledProcessError: Command '['ninja']' died with <Signals.SIGKILL: 9>.",
            "build_killed",
            "Called",
        ),
        (
            "",
            f"RuntimeError: Error building extension 'f': [1/2] c++\n{NO_HEADER}",
            "build",
            NO_HEADER,
        ),
        (
            f"{NO_HEADER}\n",
            "CalledProcessError: Command '['/bin/gcc', 'a.c']' returned",
            "build",
            NO_HEADER,
        ),
        (
            f"NVCC compilation failed: {UNDEFINED}\n",
            'RuntimeError: false and "NVCC compilation failed"',
            "build",
            "NVCC",
        ),
        (f"{NO_HEADER}\n", "ValueError: no such model", None, "ValueError"),
    ],
    ids=range(13),
)
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_failed_build_gives_the_compilers_words(engine, printed, exception, cause, message):
    if engine == "vllm":
        text = f"EngineCore failed to start.\n{traceback(exception)}"
        log = VLLM_LOADED + printed + vllm(text, CORE, "ERROR")
    else:
        log = SGLANG_READY + printed + sglang(f"Scheduler hit an exception: {traceback(exception)}")
    failure = state_of(log).failure
    assert failure.cause == cause and failure.message.startswith(message)
    assert any(failure.message in line for line in failure.lines)


@pytest.mark.parametrize(
    "error",
    [
        "a.cu:(.text+0x1): undefined reference to `f'",
        "/bin/ld: final link failed: No space left on device",
        "sh: 1: cicc: not found",
        "/bin/sh: 1: c++: Permission denied",
        "Segmentation fault (core dumped)",
    ],
)
def test_a_linker_or_a_tool_that_cannot_run_is_quoted(error):
    text = f"EngineCore failed to start.\n{traceback(NINJA + error)}"
    failure = state_of(VLLM_LOADED + vllm(text, CORE, "ERROR")).failure
    assert (failure.cause, failure.message) == ("build", error)


@pytest.mark.parametrize("zone", [0, 9 * 3600, -8 * 3600, 19_800])
def test_a_lines_age_in_any_zone(zone):
    started = 1_800_000_000
    now, first = started + 90_000, started + 40 + zone
    assert least_age(now - 2000 + zone, now, first, started) == 2000
    assert least_age(now - 2000 + zone, now, None, None) == 200
    assert least_age(now + 3 + zone, now, None, started) == 0
    assert least_age(now - 10**7, now, first - 10**7, started) == 0


@pytest.mark.parametrize("lost_first", [True, False])
def test_lines_that_journalctl_left_out_are_told_of(tmp_path, lost_first):
    lines = [list(line.encode()) for line in VLLM_READY.split("\n")]
    lines.insert(0 if lost_first else 2, None)
    (path := tmp_path / "j.json").write_text(
        "".join(f"{json.dumps({'MESSAGE': m})}\n" for m in lines)
    )
    report = json.loads(invoke("report", path, "--format", "json").stdout)
    assert "left out 1 line" in report["caveats"][0] and "--all" in report["caveats"][0]
    assert (report["log"]["phase"], report["log"]["capture"]["graphs_captured"]) == ("ready", None)
    blob = f"Aug 04 07:38:50 h llm[7]: [4.2K blob data]\n({API}) INFO:     x\n"
    assert "--all" in state_of(VLLM_READY + blob).caveats[0]
