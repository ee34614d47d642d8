"""Real vLLM servers with random weights, on loopback and offline, for the benchmarks."""

import asyncio
import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from gpuprobe.upgrade.accept.address import find_address
from gpuprobe.upgrade.accept.client import Client, Endpoint, RequestError
from gpuprobe.util.errors import GpuprobeError

sys.path.append(str(Path(__file__).resolve().parents[2]))
from tests.support.real_servers import free_port, own_network
from tests.support.vllm_cpu import serve as cpu_fixture

GPUPROBE = (sys.executable, "-m", "gpuprobe")
MODEL_NAME = "m"
GIB = 1 << 30
GPU_CONTEXT_TOKENS = 2048
# vLLM's default, which replays one full graph for a decode step, and its piecewise mode.
GRAPH_MODES = {"full": "FULL_AND_PIECEWISE", "piecewise": "PIECEWISE"}

_VOCABULARY = 128_256
_KV_CACHE_BYTES = GIB // 2
# An allowance for the CUDA context, graphs, activations, workspaces and NCCL's buffers.
_WORKING_BYTES = 5 * GIB // 2
_REQUEST_SECONDS, _GRACE_SECONDS = 300, 30
_SET_PARENT_DEATH_SIGNAL = 1
_ASK_FOR_GPUS = """
import json, torch
gpus = range(torch.cuda.device_count())
print(json.dumps([[torch.cuda.get_device_name(n), *torch.cuda.mem_get_info(n)] for n in gpus]))
"""


class Gpu(NamedTuple):
    name: str
    free_bytes: int
    total_bytes: int


class Shape(NamedTuple):
    """Of a Llama with 8 key-value heads, so that it splits over 1, 2, 4 or 8 GPUs."""

    layers: int
    hidden: int
    intermediate: int
    heads: int
    ties_embeddings: bool

    @property
    def parameters(self) -> int:
        attention = 2 * self.hidden + 2 * 8 * self.hidden // self.heads
        embeddings = _VOCABULARY * (1 if self.ties_embeddings else 2)
        return self.hidden * (self.layers * (attention + 3 * self.intermediate) + embeddings)

    def bytes_on_each_gpu(self, tp: int) -> int:
        return 2 * self.parameters // tp + _KV_CACHE_BYTES + _WORKING_BYTES

    def config(self) -> dict[str, object]:
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": 8,
            "vocab_size": _VOCABULARY,
            "tie_word_embeddings": self.ties_embeddings,
            "max_position_embeddings": GPU_CONTEXT_TOKENS,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-5,
            "bos_token_id": 1,
            "eos_token_id": 2,
            "torch_dtype": "bfloat16",
        }


SHAPES = {
    "8b": Shape(32, 4096, 14336, 32, ties_embeddings=False),
    "3b": Shape(28, 3072, 8192, 24, ties_embeddings=True),
    "1b": Shape(16, 2048, 8192, 32, ties_embeddings=True),
}


@dataclass(frozen=True)
class Host:
    """What every server of one run shares."""

    description: str
    has_gpu: bool
    command: list[str]
    environment: dict[str, str]
    compilation: dict[str, object]

    def command_for(self, path: str) -> list[str]:
        """A server whose decode steps take that path."""
        if path == "eager":
            return [*self.command, "--enforce-eager", "-cc", json.dumps(self.compilation)]
        compilation = self.compilation | {"cudagraph_mode": GRAPH_MODES[path]}
        # vLLM cannot warm up the kernels of Triton's interpreter. --enforce-eager skips that too.
        skipping = [] if self.has_gpu else ["--kernel-config", '{"enable_jit_warmup": false}']
        return [*self.command, *skipping, "-cc", json.dumps(compilation)]


def cpu_host(vllm: Path, tp: int) -> Host:
    _, *arguments = cpu_fixture.command_of("", "--tensor-parallel-size", str(tp))
    return Host(
        description=f"the tests' two-layer model on the CPU, at TP={tp}",
        has_gpu=False,
        command=[str(vllm), *map(str, arguments)],
        environment=cpu_fixture.environment() | cpu_fixture.NO_COMPILER,
        compilation={"mode": 0, "custom_ops": ["none"]},
    )


def find_gpus(python: Path) -> list[Gpu]:
    """As vLLM's own torch sees them, so that CUDA_VISIBLE_DEVICES holds."""
    asked = subprocess.run([python, "-c", _ASK_FOR_GPUS], capture_output=True, text=True)
    if asked.returncode:
        reason = asked.stderr.strip().rpartition("\n")[2]
        raise GpuprobeError(f"{python} cannot list the GPUs ({reason}); give vLLM's --python")
    return [Gpu(*fields) for fields in json.loads(asked.stdout.splitlines()[-1])]


def choose_model(gpus: list[Gpu], servers: int, wanted: str | None) -> str:
    """The largest of which that many servers fit on the GPUs together."""
    free = min(gpu.free_bytes for gpu in gpus)
    for name in [wanted] if wanted else SHAPES:
        needed = servers * SHAPES[name].bytes_on_each_gpu(len(gpus))
        if needed <= free:
            return name
    raise GpuprobeError(
        f"{servers} servers of the {name} model need {needed / GIB:.0f} GiB on each GPU, and "
        f"{free / GIB:.0f} GiB are free; free the GPUs, raise --tp, or choose a smaller --model"
    )


def gpu_host(vllm: Path, gpus: list[Gpu], model: str, folder: Path) -> Host:
    shape, tp = SHAPES[model], len(gpus)
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(shape.config(), indent=2))
    # With the cache's size given, this share is only what vLLM wants to find free as it starts.
    share = shape.bytes_on_each_gpu(tp) / max(gpu.total_bytes for gpu in gpus)
    command = [
        *(str(vllm), "serve", str(folder / "model"), "--served-model-name", MODEL_NAME),
        *("--load-format", "dummy", "--skip-tokenizer-init", "--tensor-parallel-size", str(tp)),
        *("--max-model-len", str(GPU_CONTEXT_TOKENS), "--max-num-seqs", "8"),
        *("--max-num-batched-tokens", str(GPU_CONTEXT_TOKENS)),
        *("--kv-cache-memory-bytes", str(_KV_CACHE_BYTES)),
        *("--gpu-memory-utilization", f"{share:.3f}"),
    ]
    environment = dict(os.environ) | {
        "HF_HUB_OFFLINE": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # Kernels that are built on first use need the environment's own ninja.
        "PATH": f"{vllm.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
    }
    description = f"a Llama of {shape.parameters / 1e9:.1f} billion random weights"
    return Host(f"{description} on {gpus[0].name}, at TP={tp}", True, command, environment, {})


def enter_own_network() -> None:
    """Runs this program again with loopback alone. Returns if it has that, or cannot have it."""
    if not os.environ.get("OWN_NETWORK") and (prefix := own_network()):
        os.execvp(prefix[0], [*prefix, sys.executable, *sys.argv])


@contextlib.contextmanager
def serving(
    host: Host, path: str, timing: str | None, run: Path, start_seconds: float
) -> Iterator[Endpoint]:
    """A server that is ready. It is recorded into `run`, unless `timing` is None."""
    port, log = free_port(), run.with_suffix(".log")
    command = [*host.command_for(path), "--host", "127.0.0.1", "--port", str(port)]
    if timing:
        command = [*GPUPROBE, "record", "-o", str(run), "--timing", timing, "--", *command]
    prctl = ctypes.CDLL(None).prctl
    with log.open("wb") as output:
        server = subprocess.Popen(
            command,
            env={name: v for name, v in host.environment.items() if name != "VLLM_API_KEY"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            # Should we be killed outright, no server stays behind on the GPU.
            preexec_fn=lambda: prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM, 0, 0, 0),
        )
    try:
        deadline = time.monotonic() + start_seconds
        while not (endpoint := _endpoint_if_ready(server, port)):
            if server.poll() is not None:
                raise GpuprobeError(f"a server exited with {server.returncode}; see {log}")
            if time.monotonic() > deadline:
                raise GpuprobeError(f"a server was not ready within --start-timeout; see {log}")
            time.sleep(1)
        yield endpoint
    finally:
        _stop(server)


def _family_of(server: subprocess.Popen[bytes]) -> list[psutil.Process]:
    if server.poll() is not None:
        return []
    parent = psutil.Process(server.pid)
    return [parent, *parent.children(recursive=True)]


def _endpoint_if_ready(server: subprocess.Popen[bytes], port: int) -> Endpoint | None:
    async def list_models(endpoint: Endpoint) -> None:
        async with Client(endpoint) as client:
            await client.models()

    if address := find_address([process.pid for process in _family_of(server)], port):
        with contextlib.suppress(RequestError):
            asyncio.run(list_models(Endpoint(address.url, None, timeout=5)))
            return Endpoint(address.url, None, _REQUEST_SECONDS)
    return None


def _stop(server: subprocess.Popen[bytes]) -> None:
    family = _family_of(server)
    server.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.wait(_GRACE_SECONDS)
    # Workers outlive a server that crashed, and would keep their share of the GPU.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(family, timeout=5)
