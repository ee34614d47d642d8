"""Whatever happened to a log on its way, and in whatever pieces it comes, it reads the same."""

import json
import random
import tracemalloc

import msgspec
import pytest

from gpuprobe.readers.logs import ServerLog
from tests.support.log_forms import FORMS, TIME, docker_json
from tests.support.server_logs import (
    CORE,
    SGLANG_CAPTURING,
    SGLANG_READY,
    VLLM_LOADED,
    VLLM_READY,
    real_log,
    sglang,
    state_of,
    statistics,
    traceback,
    vllm,
    worker,
)

SERVING = VLLM_READY + "".join(statistics(n // 3 % 2, 70 + n, float(n % 4)) for n in range(11))
SYNTHETIC = [
    SERVING,
    SERVING.removeprefix(VLLM_READY),
    SGLANG_READY + sglang("Decode batch, #running-req: 2, é", "TP0", 30),
    SGLANG_CAPTURING + sglang(f"Scheduler hit an exception: {traceback('KeyError: 1')}", "TP1"),
    "usage: vllm [-h]\n       ...\nvllm: error: unrecognized arguments: -x\n",
    traceback("OSError: in use", "<module>", "/bin/vllm") + "\n",
]
REAL = ["vllm-0.25-downgraded", "vllm-0.15-tp8", "sglang-spec-decode"]


@pytest.mark.parametrize("form", FORMS)
def test_synthetic_logs_in_every_form(form):
    for log in SYNTHETIC:
        clean, changed = state_of(log), FORMS[form](log.encode())
        assert clean.is_server_log
        for size in None, 61, 1 if len(changed) < 8000 else 17:
            assert state_of(changed, size) == clean, size


@pytest.mark.parametrize("form", FORMS)
def test_real_logs_in_every_form(form):
    for log in map(real_log, REAL):
        assert state_of(FORMS[form](log), 4099) == state_of(log)


def test_lines_that_end_in_carriage_returns_alone():
    log = VLLM_LOADED + "step\n" * 900_000 + SERVING.removeprefix(VLLM_LOADED)
    for size in None, 100_000:
        assert state_of(log.replace("\n", "\r"), size) == state_of(SERVING)


def test_ranks_that_write_into_each_others_lines():
    one, other = VLLM_LOADED.splitlines(keepends=True)[-2:]
    start, clean = VLLM_LOADED.removesuffix(one + other), state_of(VLLM_READY)
    for cut in range(one.index(")") + 2, len(one)):
        log = start + one[:cut] + other + one[cut:] + VLLM_READY.removeprefix(VLLM_LOADED)
        state = state_of(log)
        assert (state.ranks, state.resources) == (clean.ranks, clean.resources), cut
    assert state_of(VLLM_READY.replace("[00:01]\n", "[00:01]")) == clean
    assert state_of(SGLANG_READY.replace("00:02]\n", "00:02]")) == state_of(SGLANG_READY)


def test_streams_that_interrupt_each_others_long_lines():
    line = vllm("GPU KV cache size: 12,345 tokens", CORE)
    cri = f"{TIME} stdout P {line[:70]}\n{TIME} stderr F noise\n{TIME} stdout F {line[70:]}"
    parts = ("stdout", line[:70]), ("stderr", "noise\n"), ("stdout", line[70:])
    docker = "".join(json.dumps({"log": text, "stream": name}) + "\n" for name, text in parts)
    for log in cri, docker:
        assert state_of(log).resources.kv_cache_tokens == 12_345


def test_rays_prefixes():
    ray = f"({CORE}) \x1b[36m(RayWorkerWrapper pid=7, ip=192.0.2.1)\x1b[0m INFO 08-04 07:00:09 "
    state = state_of(
        f"{VLLM_LOADED}{ray}[parallel_state.py:1] world_size=4 rank=3 local_rank=1\n"
        f"{ray}[cuda.py:1] Using FLASHMLA backend.\x1b[32m [repeated 3x across cluster]\x1b[0m\n"
    )
    assert (state.ranks[-1].rank, state.engine.attention_backend) == (3, "FLASHMLA")
    assert 7 not in state.pids  # It is another host's.


def test_vllms_own_json():
    entry = {"asctime": "08-04 07:00:00", "levelname": "INFO", "processName": "APIServer"}
    entry |= {"process": 5, "message": "vLLM server version 0.35.0, serving model m"}
    assert state_of(json.dumps(entry)).engine.version == "0.35.0"


def test_damaged_json_entries_spare_the_others():
    lines = docker_json(SERVING.encode()).splitlines(keepends=True)
    lines[2:2] = b'{"log": [1]}\n', b"-- Boot 1 --\n", b'{"MESSAGE": [999]}\n', b'{"lo\n'
    log = b"".join(lines).replace(b"loggers", b"log\xffgers")
    assert state_of(log) == state_of(log, 200) == state_of(SERVING)


def test_a_line_cut_short_gives_no_wrong_value():
    whole = msgspec.to_builtins(state_of(VLLM_READY.replace("size=2", "size=16")))
    for width in range(60, 340):
        lines = VLLM_READY.replace("size=2", "size=16").split("\n")
        state = state_of("".join(line[:width] + "\n" for line in lines))
        assert state.phase == "ready"
        for part in "engine", "resources":
            for name, value in msgspec.to_builtins(getattr(state, part)).items():
                assert value in (None, whole[part][name]), (width, name)


def test_a_downgrade_cut_short_leaves_the_mode_unknown():
    cut = "CUDAGraphMode.FULL_AND_PIECEWISE is not supported with X; setting cudagraph_mode=PIE"
    log = VLLM_LOADED + vllm(cut, worker(0), "WARNING") + vllm("init engine (profile) took", CORE)
    assert state_of(log).engine.effective_mode is None


@pytest.mark.parametrize("filler", [b"x", b"\0"])
def test_an_endless_line_takes_bounded_memory(filler):
    reader, piece = ServerLog(), filler * (1 << 20)
    reader.feed(VLLM_LOADED.encode())
    tracemalloc.start()
    for _ in range(200):
        reader.feed(piece)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    reader.feed(b"\n" + SERVING.removeprefix(VLLM_LOADED).encode())
    assert peak < 16 << 20
    assert reader.state() == state_of(SERVING)


def test_mangled_logs_never_raise():
    chance = random.Random(1)
    for _ in range(300):
        log = bytearray(FORMS[chance.choice(list(FORMS))](chance.choice(SYNTHETIC).encode()))
        for _ in range(12):
            at, source = chance.randrange(len(log)), chance.randrange(len(log))
            log[at : at + chance.randrange(4)] = log[source : source + chance.randrange(1, 60)]
        assert state_of(bytes(log), 500).phase != "stalled"
