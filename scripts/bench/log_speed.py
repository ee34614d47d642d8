"""Times the reading of a large SYNTHETIC server log in each form, beside a bare read of the file.

Run it from the repository's root: python -m scripts.bench.log_speed
"""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from gpuprobe.readers.logs import server_log
from tests.support import server_logs as logs
from tests.support.log_forms import FILE_FORMS, FORMS

_CHUNK_BYTES = 1 << 20
_ACCESS = 'INFO:     192.0.2.1:{} - "POST /v1/chat/completions HTTP/1.1" 200 OK'
_DECODE = (
    "Decode batch, #running-req: {}, #token: 181, token usage: 0.10, cuda graph: True, "
    "gen throughput (token/s): 17.39, #queue-req: 0"
)
_PROMPT = "Received request cmpl-{}: prompt: '{}', params: SamplingParams(n=1, temperature=1.0)"
_WORDS = "Explain this error: the server was Starting and Loading, and then it failed. " * 8


def _access(n: int) -> str:
    return f"({logs.API}) {_ACCESS.format(30_000 + n % 30_000)}\n"


def _statistics(n: int) -> str:
    return str(logs.statistics(n % 7, 100 + n % 3000, float(n % 90)))


def _failed_request(n: int) -> str:
    printed = logs.traceback(f"ValueError: prompt {n} is too long")
    return str(logs.vllm(f"Error in preprocessing\n{printed}", level="ERROR", source="serving.py"))


# How each log begins, and the n-th piece of its bulk.
_BULKS = {
    "mixed": (logs.VLLM_READY, lambda n: _access(n) if n % 4 else _statistics(n)),
    "statistics": (logs.VLLM_READY, _statistics),
    "idle statistics": (logs.VLLM_READY, lambda n: logs.statistics(0, n % 3000, 0.0)),
    "access log": (logs.VLLM_READY, _access),
    "prompts": (logs.VLLM_READY, lambda n: logs.vllm(_PROMPT.format(n, _WORDS))),
    "failed requests": (logs.VLLM_READY, _failed_request),
    "SGLang statistics": (
        logs.SGLANG_READY,
        lambda n: logs.sglang(_DECODE.format(1 + n % 7), "TP0", 100 + n % 3000),
    ),
    "restarts": ("", lambda n: logs.VLLM_READY + _access(n) * 200),
    "one line": (logs.VLLM_READY, lambda n: "x" * 1000),
}
# Only a reader that gets to the end finds this.
_END = "\n" + logs.sglang("INFO:     Shutting down")


def _write(path: Path, bulk: str, form: str, size: int) -> None:
    head, piece = _BULKS[bulk]
    pieces: list[str] = []
    length = 0
    while length < _CHUNK_BYTES:
        pieces.append(piece(len(pieces)))
        length += len(pieces[-1])
    change = (FORMS | FILE_FORMS).get(form, bytes)
    chunk = change("".join(pieces).encode())
    # A compressed log is sized by its content.
    step = length if form.startswith(("gzip", "zstd")) else len(chunk)
    with path.open("wb") as file:
        file.write(change(head.encode()))
        for _ in range(-(-size // step)):
            file.write(chunk)
        file.write(change(_END.encode()))


def _measure(path: Path) -> tuple[float, float, float, str, int]:
    """In a new process. Seconds: the bare read's, the reader's, and the reader's on the CPU."""
    began = time.perf_counter()
    with path.open("rb") as file:
        while file.read(1 << 22):
            pass
    read, on_cpu = time.perf_counter(), time.process_time()
    phase = server_log.read(path).phase
    times = read - began, time.perf_counter() - read, time.process_time() - on_cpu
    return *times, phase, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--only", action="append", help="a form or a bulk; may be repeated")
    options = parser.parse_args()
    size = options.megabytes * 10**6
    cases = [(bulk, "plain") for bulk in _BULKS] + [("mixed", form) for form in FORMS | FILE_FORMS]
    print("| Bulk | Form | Bare read, MB/s | Reader, MB/s | By CPU time | Peak MiB |")
    print("|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "synthetic.log")
        for bulk, form in cases:
            if options.only and not {bulk, form} & set(options.only):
                continue
            _write(path, bulk, form, size)
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                bare, wall, on_cpu, phase, peak = pool.submit(_measure, path).result()
            if phase != "stopped":
                raise SystemExit(f"{bulk}, {form}: the phase is {phase}, and should be stopped")
            speeds = (path.stat().st_size / bare, size / wall, size / on_cpu)
            cells = " | ".join(f"{speed / 1e6:,.0f}" for speed in speeds)
            print(f"| {bulk} | {form} | {cells} | {peak} |", flush=True)


if __name__ == "__main__":
    main()
