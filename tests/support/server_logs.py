"""Synthetic logs in the engines' words, and the reading of any log."""

from gpuprobe.readers.logs import ServerLog
from tests.support.common import real_trace

CORE, API = "EngineCore pid=20", "APIServer pid=10"
UP = f"({API}) INFO:     Application startup complete.\n"
FIRED_UP = "The server is fired up and ready to roll!"


def state_of(log, size=None):
    data = log.encode() if isinstance(log, str) else log
    reader, size = ServerLog(), size or len(data) or 1
    for at in range(0, len(data), size):
        reader.feed(data[at : at + size])
    return reader.state()


def real_log(name):
    return real_trace(f"logs/{name}.log").read_bytes()


def vllm(message, who=API, level="INFO", source="core.py", second=0):
    head = f"({who}) {level} 08-04 07:{second // 60:02}:{second % 60:02} [{source}:1] "
    return "".join(f"{head}{line}\n" for line in message.split("\n"))


def sglang(message, label="", second=0):
    return f"[2026-08-04 07:{second // 60:02}:{second % 60:02}{label and ' ' + label}] {message}\n"


def worker(rank):
    return f"Worker_TP{rank} pid={30 + rank}"


def bar(kind, done, total):
    return f"\rCapturing CUDA graphs ({kind}): {100 * done // total:3}%|# | {done}/{total} [00:01]"


def traceback(exception, frame="forward", file="model.py"):
    return f'Traceback (most recent call last):\n  File "{file}", line 1, in {frame}\n{exception}'


def statistics(running, second, tokens=5.0, engine=0):
    rates = f"Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: {tokens} tokens/s"
    message = f"Engine {engine:03}: {rates}, Running: {running} reqs, Waiting: 0 reqs"
    return vllm(message, source="loggers.py", second=second)


def vllm_opening(tp=2, mode="<CUDAGraphMode.FULL_AND_PIECEWISE: (2, 1)>", eager=False, early=""):
    settings = (
        f"speculative_config=None, max_seq_len=4096, tensor_parallel_size={tp}, "
        f"pipeline_parallel_size=1, data_parallel_size=1, enforce_eager={eager}, "
        f"compilation_config={{'cudagraph_mode': {mode}, 'cudagraph_capture_sizes': [1, 2, 4, 8]}}"
    )
    return (
        vllm("vLLM server version 0.35.0, serving model m")
        + vllm("non-default args: {'model': 'm', 'max_num_seqs': 4}")
        + early
        + vllm(f"Initializing a V1 LLM engine (v0.35.0) with config: {settings}", CORE, second=5)
    )


VLLM_LOADED = (
    vllm_opening()
    + vllm("Loading model from scratch...", worker(0), second=10)
    + vllm("Model loading took 7.5 GiB memory and 20.0 seconds", worker(0), second=30)
    + vllm("Model loading took 7.5 GiB memory and 22.0 seconds", worker(1), second=32)
)
VLLM_CAPTURING = (
    VLLM_LOADED
    + vllm("torch.compile took 15.0 s in total", worker(0), second=50)
    + vllm("GPU KV cache size: 12,345 tokens", CORE, second=55)
    + bar("PIECEWISE", 0, 4)
    + bar("PIECEWISE", 3, 4)
    + "\n"
)
VLLM_WARM = (
    VLLM_CAPTURING
    + f"{bar('PIECEWISE', 4, 4)}\n{bar('FULL', 3, 3)}\n"
    + vllm("Graph capturing finished in 6 secs, took 0.50 GiB", worker(0), second=62)
    + vllm("init engine (profile, create kv cache, warmup model) took 31.0 s", CORE, second=63)
)
VLLM_READY = VLLM_WARM + vllm("Starting vLLM server on http://[::1]:8000", second=65) + UP


def sglang_opening(**more):
    settings = {"host": "127.0.0.1", "port": 30000, "tp_size": 2, "pp_size": 1, "dp_size": 1}
    settings |= {"node_rank": 0, "speculative_algorithm": None, "disable_cuda_graph": False} | more
    return sglang(f"server_args=ServerArgs({', '.join(f'{k}={v!r}' for k, v in settings.items())})")


SGLANG_CAPTURING = (
    sglang_opening()
    + "".join(sglang("Load weight begin. avail mem=70.00 GB", f"TP{n}", 5) for n in (0, 1))
    + sglang("Load weight end. type=M, avail mem=60.00 GB, mem usage=10.00 GB.", "TP0", 15)
    + sglang("Capture cuda graph begin. This can take a while. avail mem=9.00 GB", "TP0", 20)
    + sglang("Capture cuda graph bs [1, 2, 4]", "TP0", 20)
    + "\rCapturing batches (bs=2 avail_mem=8.50 GB):  33%|# | 1/3 [00:01<00:02]\n"
)
SGLANG_LISTENING = (
    SGLANG_CAPTURING
    + sglang("Capture cuda graph end. Time elapsed: 4.0 s. avail mem=8.00 GB.", "TP0", 24)
    + sglang("max_total_num_tokens=999, max_running_requests=4, context_len=64", "TP0", 25)
    + sglang("INFO:     Application startup complete.", second=26)
    + sglang("Prefill batch, #new-seq: 1, #running-req: 0, cuda graph: True", "TP0", 27)
)
SGLANG_READY = SGLANG_LISTENING + sglang(FIRED_UP, second=28)


def access(request, code=200, second=None):
    """vLLM's, or with a time SGLang's."""
    line = f'INFO:     127.0.0.1:5 - "{request} HTTP/1.1" {code} X'
    return f"({API}) {line}\n" if second is None else sglang(line, second=second)
