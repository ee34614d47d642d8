"""What is a failure, what is its cause, and what only looks like one."""

import pytest

from tests.support.server_logs import (
    API,
    CORE,
    FIRED_UP,
    SGLANG_CAPTURING,
    SGLANG_LISTENING,
    SGLANG_READY,
    UP,
    VLLM_CAPTURING,
    VLLM_LOADED,
    VLLM_READY,
    VLLM_WARM,
    sglang,
    state_of,
    traceback,
    vllm,
    worker,
)

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
UNSUPPORTED = "RuntimeError: CUDA error: operation not permitted when stream is capturing"
AFTERMATH = "RuntimeError: CUDA error: operation failed due to a previous error during capture"
CHAINED = "\n\nDuring handling of the above exception, another exception occurred:\n\n"
FATAL = vllm("EngineCore encountered a fatal error.", CORE, "ERROR")


def uncaught(exception, file="/env/bin/vllm"):
    return traceback(exception, "<module>", file) + "\n"


@pytest.mark.parametrize(
    ("printed", "cause", "message"),
    [
        (traceback(OOM) + CHAINED + traceback(AFTERMATH), "out_of_memory", OOM),
        (traceback(UNSUPPORTED), "unsupported_operation", UNSUPPORTED),
        (
            traceback("ValueError: no", file="v1/attention/backends/a.py"),
            "backend",
            "ValueError: no",
        ),
        (traceback("KeyError: 3"), None, "KeyError: 3"),
        (traceback(AFTERMATH), None, AFTERMATH),
        (traceback("OSError: /opt/triton/a.so"), None, "OSError: /opt/triton/a.so"),
        *(
            (traceback("KeyError: 3", file=file), cause, "KeyError: 3")
            for file, cause in (
                ("/opt/my-backend/vllm/worker.py", None),
                ("/opt/triton/model.py", None),
                ("/vllm/nccl/site-packages/torch/a.py", None),
                ("/vllm/env/dist-packages/flashinfer/a.py", "backend"),
                ("/src/vllm/v1/attention/backends/a.py", "backend"),
            )
        ),
    ],
)
def test_a_failed_capture(printed, cause, message):
    log = VLLM_CAPTURING + vllm(f"WorkerProc hit an exception.\n{printed}", worker(1), "ERROR")
    log += vllm(f"EngineCore failed to start.\n{traceback('RuntimeError: x')}", CORE, "ERROR")
    other = SGLANG_CAPTURING + sglang(f"Scheduler hit an exception: {printed}", "TP1")
    for failure in state_of(log).failure, state_of(other).failure:
        assert (failure.phase, failure.rank) == ("capturing", 1)
        assert (failure.cause, failure.message) == (cause, message)
        assert any("hit an exception" in line for line in failure.lines)
        assert any("Capturing" in line for line in failure.lines)


def test_only_a_capture_is_classed():
    printed = vllm(f"WorkerProc failed to start.\n{traceback(OOM)}", worker(0), "ERROR")
    failure = state_of(VLLM_LOADED + printed).failure
    assert (failure.phase, failure.cause, failure.message) == ("loading", None, OOM)
    # With no progress bars, the frames show where it was.
    failure = state_of(VLLM_LOADED + printed.replace("forward", "capture_model")).failure
    assert (failure.phase, failure.cause) == ("capturing", "out_of_memory")


def test_the_cause_may_be_in_another_process():
    log = VLLM_CAPTURING + vllm(traceback(OOM), worker(0), "ERROR", "engine.py")
    assert state_of(log).phase == "capturing"
    log += uncaught(
        "RuntimeError: Engine process failed to start. See stack trace for the root cause."
    )
    assert state_of(log).failure.message == OOM


@pytest.mark.parametrize(
    ("log", "engine", "message"),
    [
        ("usage: vllm [-h]\nvllm: error: unrecognized arguments: -x", "vllm", "arguments: -x"),
        ("sglang serve: error: argument --tp: invalid int value\n", "sglang", "invalid int"),
        (uncaught("OSError: [Errno 98] Address already in use"), "vllm", "already in use"),
        (uncaught("OSError: no such model", "/a/sglang/launch_server.py"), "sglang", "such model"),
        (
            vllm("vLLM server version 0.35.0")
            + uncaught("ValidationError: 1 validation error for ModelConfig\n  Value error, long"),
            "vllm",
            "ModelConfig: Value error, long",
        ),
        (
            # SGLang goes on to announce that it is ready.
            SGLANG_LISTENING
            + sglang("ERROR:    [Errno 98] error while attempting to bind: address already in use")
            + f"{traceback('TimeoutError: timed out')}\n{sglang(FIRED_UP)}",
            "sglang",
            "already in use",
        ),
        (VLLM_READY + FATAL + f"({API}) INFO:     Shutting down\n", "vllm", "fatal error"),
        (
            SGLANG_READY + sglang("Scheduler watchdog timeout (self.watchdog_timeout=300)", "TP0"),
            "sglang",
            "watchdog timeout",
        ),
        (SGLANG_READY + sglang("DetokenizerManager hit an exception: x"), "sglang", "Detokenizer"),
    ],
)
def test_fatal_messages(log, engine, message):
    state = state_of(log)
    assert (state.is_server_log, state.engine.name, state.phase) == (True, engine, "failed")
    assert message in state.failure.message


@pytest.mark.parametrize(
    "lines",
    [
        vllm(f"Chat template warmup failed\n{traceback('ValueError: x')}", level="WARNING"),
        vllm(f"Error in preprocessing\n{traceback(OOM)}", level="ERROR", source="serving.py"),
        traceback("ModuleNotFoundError: No module named 'torchcodec'") + "\n",
        f"({API}) ERROR:    Exception in ASGI application\n{traceback('KeyError: 1')}\n",
        'Stack (most recent call last):\n  File "/bin/vllm", line 8, in <module>\nNote: none\n',
        vllm("EngineCore failed to start.", level="ERROR", source="exception.py"),
        vllm("Shutting down FastAPI HTTP server.", level="ERROR", source="exception.py"),
    ],
)
def test_errors_that_are_not_fatal(lines):
    assert state_of(VLLM_WARM + lines).phase == "capturing"
    assert state_of(VLLM_READY + lines).phase == "ready"


@pytest.mark.parametrize(
    "words",
    [
        "Fatal Python error: Bus error",
        "terminate called after throwing an instance of 'std::runtime_error'",
        "[rank1]:[E804 07:01:00.5 ProcessGroupNCCL.cpp:9] [Rank 1] "
        "Watchdog caught collective operation timeout: WorkNCCL()",
    ],
)
def test_a_death_outside_python(words):
    for log in VLLM_CAPTURING, VLLM_READY, SGLANG_READY:
        assert state_of(log + words).failure.message in words
    for signal in "API server: shutdown triggered", "EngineCore: trigger received signal":
        assert state_of(VLLM_READY + vllm(signal) + words).phase == "stopped"
    assert not state_of(words).is_server_log


def test_sglangs_quiet_ends():
    printed = traceback(OOM, "run_scheduler_process", "/a/sglang/srt/managers/scheduler.py")
    failure = state_of(SGLANG_CAPTURING + sglang(printed, "TP1")).failure
    assert (failure.phase, failure.cause, failure.rank) == ("capturing", "out_of_memory", 1)
    failed = SGLANG_READY + sglang(printed)
    kill = sglang("kill_process_tree called: parent_pid=7, include_parent=True, pid=7")
    assert state_of(failed + kill).phase == "failed"
    assert state_of(SGLANG_READY + kill).phase == "stopped"
    assert state_of(SGLANG_READY + kill.replace("True", "False")).phase == "ready"


@pytest.mark.parametrize(
    ("message", "phase"),
    [
        (f"INFO:     {FIRED_UP}", "ready"),
        ("ERROR:    Scheduler hit an exception: x", "failed"),
        ("WARNING:  SIGTERM received.", "stopped"),
    ],
)
def test_sglang_in_uvicorns_format(message, phase):
    assert state_of(SGLANG_LISTENING + sglang(message, second=200)).phase == phase


@pytest.mark.parametrize("file", ["benchmark/serve.py", "openai.py"])
def test_a_clients_error_is_not_the_servers(file):
    printed = uncaught(f'  File "/a/vllm/entrypoints/cli/{file}", line 2, in cmd\nOSError: refused')
    assert state_of(VLLM_READY + printed).phase == "ready"
    # The server imports the same files.
    assert state_of(printed.replace("in cmd", "in <module>")).phase == "failed"
    for size in None, 50:
        state = state_of(SGLANG_READY * 2 + "vllm: error: no such flag\n" * 4, size)
        assert (state.phase, state.starts) == ("ready", 2)


def test_a_failure_after_the_warm_up_is_not_in_a_phase_that_ended():
    assert state_of(VLLM_WARM + FATAL).failure.phase == "starting"
    assert state_of(SGLANG_LISTENING + sglang("SIGQUIT received.")).failure.phase == "starting"


def test_a_header_alone_makes_no_server_ready():
    log = "INFO 08-04 07:00:00 [train.py:1] epoch 1\nINFO:     Application startup complete.\n"
    assert state_of(log).phase == "unknown"
    assert state_of(UP).phase == "ready"


@pytest.mark.parametrize(
    "text",
    [
        UP,
        FATAL,
        "Cuda graph is disabled",
        sglang(FIRED_UP),
        sglang("SIGQUIT received."),
        vllm("vLLM server version 1.0"),
    ],
)
def test_a_prompt_is_not_the_engine_speaking(text):
    prompt = repr(text)
    for log in VLLM_WARM, VLLM_READY:
        for line in (
            f"Received request a: prompt: {prompt}",
            f"Request a details: prompt: '\n{text}",
        ):
            assert state_of(log + vllm(line, source="logger.py")).phase == state_of(log).phase
    for log in SGLANG_LISTENING, SGLANG_READY:
        for line in f"Receive: obj=GenerateReqInput(text={prompt})", f"Bad template {prompt}":
            assert state_of(log + sglang(line)).phase == state_of(log).phase


def test_what_follows_a_signal_is_no_failure():
    stop = vllm("[shutdown] API server: shutdown triggered", source="launcher.py")
    assert state_of(VLLM_READY + stop + FATAL + uncaught("RuntimeError: x")).phase == "stopped"
    assert state_of(VLLM_LOADED + uncaught("KeyboardInterrupt: terminated")).phase == "stopped"
    crash = sglang(
        "Subprocess detokenizer (pid=3) crashed with exit code -15. Triggering", second=40
    )
    assert state_of(SGLANG_READY + crash).phase == "failed"
    assert (
        state_of(SGLANG_READY + crash + sglang("SIGTERM received.", second=40)).phase == "stopped"
    )


def test_the_lines_around_a_failure_hold_no_key_and_no_prompt():
    private = vllm("non-default args: {'api_key': ['secret']}") + vllm("Received request: 'secret'")
    lines = state_of(VLLM_READY + private + FATAL + private).failure.lines
    assert sum(line.endswith("[core.py:1] …") for line in lines) == 2
    assert "secret" not in "".join(lines)


@pytest.mark.parametrize(
    "line",
    [
        "+ HF_TOKEN=hidden vllm serve m --api-key hidden\n",
        "+ serve --apikey hidden --api-keys hidden --api_keys=hidden\n",
        f"{'x' * 380} --api-key 'hidden{'x' * 30}'\n",
        vllm("Request 7 prompt: 'hidden'"),
        vllm("ValueError: bad message 'hidden'", level="ERROR", source="serving_chat.py"),
        f'({API}) INFO:     [::1]:5 - "GET /v1/models?a=hidden HTTP/1.1" 200 OK\n',
    ],
)
def test_secrets_are_masked_in_a_failure(line):
    fatal = vllm("EngineCore failed to start: --api-key hidden", CORE, "ERROR")
    failure = state_of(VLLM_READY + line + fatal + line).failure
    assert failure.message.endswith("--api-key ***")
    assert "hidden" not in "".join(failure.lines)


def test_a_failing_front_end_stops_its_engine():
    log = VLLM_WARM + vllm("[shutdown] EngineCore: trigger received signal=SIGTERM", CORE)
    assert state_of(log + uncaught("KeyError: 'parser'")).phase == "failed"


@pytest.mark.parametrize(
    "text",
    [
        "INFO:     Application startup complete.\nINFO:     Shutting down\n",
        "Wait until vLLM prints `Application startup complete` or SGLang is fired up and ready.\n",
        uncaught("ValueError: x", "train.py"),
        sglang("a line of some other program"),
        "git: error: unrecognized arguments\n",
    ],
)
def test_other_programs(text):
    state = state_of(text)
    assert (state.is_server_log, state.phase) == (False, "unknown")
