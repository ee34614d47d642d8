"""The rollback manifest: what the hooks, logs and traces say of how a server was set up."""

import dataclasses
import enum
import json
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace as Fields

import msgspec
import pytest

from gpuprobe.analysis.setup import describe_setup
from gpuprobe.analysis.steps import analyse
from gpuprobe.engines import setup_facts
from gpuprobe.engines.arguments import flatten, relevant_variables
from gpuprobe.model.engine import Engine
from gpuprobe.model.gpu_readings import GpuReadings, Sampled
from gpuprobe.model.gpu_samples import SampledGpu
from gpuprobe.model.log_state import LogState
from gpuprobe.model.trace import Calls, Configuration, Process, Trace
from gpuprobe.readers.logs.configuration import configuration_of
from tests.support.common import (
    PRELUDE,
    analysed,
    as_json,
    pick,
    python,
    real_part,
    real_trace,
    run,
)
from tests.support.engine_hooks import WORKER

COMMIT = "0123456789abcdef" * 2 + "01234567"


def test_arguments_are_flat_and_plain():
    @dataclasses.dataclass
    class Inner:
        mode: enum.Enum
        sizes: tuple
        custom_ops: set
        model: Path
        limit: float
        other: object
        _private: int = 1

    inner = Inner(enum.Enum("Mode", "A")["A"], (2, 1), {"b", "a"}, Path("/m"), 1e999, object())
    loop = {}
    loop["again"] = loop
    found = flatten({"in": inner, "none": None, "odd": "\udcff", "loop": loop, "list": [{"a": 1}]})
    assert found == {
        "in.limit": "inf",
        "in.mode": "A",
        "in.custom_ops": ["a", "b"],
        "in.other": "<object>",
        "in.sizes": [2, 1],
        "in.model": "/m",
        "list": [{"a": 1}],
        "loop" + ".again" * 5: "<dict>",
        "none": None,
        "odd": "***",
    }
    long = [flatten({"template": "x" * 5000 + end})["template"] for end in "aab"]
    assert long[0] == long[1] != long[2] and len(long[0]) < 100


def test_what_differs_at_every_start_is_left_out():
    passing = """port nccl_port data_parallel_master_ip master_addr rank data_parallel_rank_local
        node_rank instance_id engine_id random_seed local_cache_dir num_gpu_blocks"""
    kept = {"max_lora_rank": 16, "seed": 0, "transport": "x", "offload_to_host": True}
    assert flatten(dict.fromkeys(passing.split(), 7) | kept) == kept
    passing = """CUDA_INJECTION64_PATH SGLANG_RUN_ID VLLM_DIST_IDENT VLLM_DP_RANK VLLM_HOST_IP HOME
        TORCHINDUCTOR_CACHE_DIR NCCL_COMM_ID VLLM_PORT_8000_TCP_PROTO GPUPROBE_RUN
        CUDA_CACHE_PATH VLLM_CACHE_ROOT FLASHINFER_WORKSPACE_BASE"""
    kept = {"NCCL_SOCKET_IFNAME": "eth0", "TORCHDYNAMO_DISABLE": "1", "CUDA_VISIBLE_DEVICES": ""}
    assert relevant_variables(dict.fromkeys(passing.split(), "7") | kept, []) == kept


def test_secrets_are_masked_and_settings_are_not():
    secret = {
        "api_key": ["S3CR3T-one", "S3CR3T-two"],
        "model": {"hf_token": "S3CR3T"},
        "extra": {"credentials": {"user": "S3CR3T"}, "headers": {"X-Who": "S3CR3T"}},
        "as_text": '{"aws_secret_access_key": "S3CR3T"}',
        "listed": [{"password": "S3CR3T"}],
        "store": "redis://user:S3CR3T@cache",
        "again": "https://example.com/S3CR3T-two",
        "from_the_environment": "a S3CR3T-three b",
        "options": ["--api-key", "S3CR3T"],
        "password": 73737373,
    }
    plain = {"hf_token": True, "admin_api_key": None, "eos_token_id": 2, "max_tokens": 1 << 20}
    found = flatten(secret | plain, ["S3CR3T-three"])
    assert "S3CR3T" not in json.dumps(found) and found["password"] == "***"
    assert pick(found, plain) == plain
    variables = {"VLLM_API_KEY": "1234", "SGLANG_PER_TOKEN_QUANT": "1"}
    assert relevant_variables(variables, []) == variables | {"VLLM_API_KEY": "***"}


def test_the_revision_is_the_commit_where_that_is_at_hand(tmp_path, monkeypatch):
    resolve, snapshot = setup_facts.resolve_revision, f"/hub/models--a--b/snapshots/{COMMIT}"
    assert resolve("a/b", Fields(resolved=COMMIT), None, None) == COMMIT
    assert resolve("a/b", "main", Fields(_commit_hash=COMMIT), None) == COMMIT
    assert resolve(snapshot, None, None, None) == COMMIT
    assert resolve("a/b", "v1", None, None) == "v1"
    hub = Fields(try_to_load_from_cache=lambda *_, **__: f"{snapshot}/config.json")
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    assert resolve("a/b", "v1", None, None) == COMMIT
    assert resolve(str(tmp_path), None, None, None) is None


def test_the_nccl_version_is_that_of_the_loaded_library(record):
    library = next(real_part("nccl-2.21").rglob("libnccl.so.2"))
    folder = record(f"""
        import ctypes
        from gpuprobe.engines import native, setup_facts
        ctypes.CDLL("{library}")
        setup_facts.record_setup(native.recorder(), dict(), int, dict)
        """)
    assert describe_setup(analysed(folder)).versions["nccl"].startswith("2.21.")


EXTENDING = """
import sys, types
capacity = lambda config, cache: (cache.num_blocks * 16, 1.0)
sys.modules["vllm.v1.core.kv_cache_utils"] = Fields(get_kv_cache_capacity=capacity)
cuda = Fields(is_initialized=lambda: True, get_device_name=lambda: "Stand-in")
sys.modules["torch"] = Fields(__version__="2.0", cuda=cuda, version=Fields(cuda="13.0"))
Runner.kv_cache_config = Fields(num_blocks=1000)
Worker.extend_kv_cache = lambda self, num_blocks: None
"""


def test_a_workers_setup_is_the_same_at_each_start_and_holds_no_secret(standin, site, tmp_path):
    program = """
        import os, sys
        os.environ["VLLM_DIST_IDENT"] = str(os.getpid())
        worker = Worker(gpu.kernel)
        config = worker.vllm_config
        config.instance_id, config.thing = os.getpid(), object()
        config.model_config.model, config.model_config.hf_token = "a/b", "S3CR3T"[::-1]
        config.cache_config = Fields(enable_extensible_kv_cache=True, gpu_memory_utilization=0.5)
        worker.start()
        if os.environ.get("EXTEND"):
            worker.extend_kv_cache(10)
        worker.serve(scheduled(new=[3]), "NONE", 3)
        """
    source = PRELUDE + WORKER + "from types import SimpleNamespace as Fields\n"
    env = site(EXTENDING) | {"STANDIN": str(standin), "NCCL_ALGO": "Ring", "VLLM_API_KEY": "T3RC3S"}
    setups = []
    for name, extends in ("a", "1"), ("b", "1"), ("c", ""):
        command = python(source + textwrap.dedent(program))
        result = run("record", "-o", tmp_path / name, "--", *command, env=env | {"EXTEND": extends})
        assert result.returncode == 0, result.stderr
        setups.append(describe_setup(analysed(tmp_path / name)))
    first, second, unfinished = setups
    assert first == second
    assert (first.kv_capacity_tokens, unfinished.kv_capacity_tokens) == (160, None)
    limits = {"max_num_batched_tokens": 24, "max_num_seqs": 8, "memory_fraction": 0.5}
    assert first.settings == limits | {"model": "a/b"}, "what could not be read is left out"
    assert pick(first.versions, ["vllm", "cuda"]) == {"vllm": "9.9", "cuda": "13.0"}
    assert not any(b"T3RC3S" in file.read_bytes() for file in tmp_path.glob("a/processes/*"))
    assert first.gpus == ["Stand-in"]
    assert first.environment["NCCL_ALGO"] == "Ring"
    assert first.environment["VLLM_API_KEY"] == first.arguments["model_config.hf_token"] == "***"
    assert as_json("report", tmp_path / "a")["setup"] == msgspec.to_builtins(first)


def test_the_kv_capacity_is_known_in_a_worker_that_loads_no_scheduler(record, site, tmp_path):
    env = site()
    (core := tmp_path / "site/vllm/v1/core").mkdir()
    (core / "kv_cache_utils.py").touch()
    program = """
        from types import SimpleNamespace as Fields
        from vllm.v1.worker.gpu_worker import Runner
        worker = Worker(gpu.kernel)
        groups = [Fields(kv_cache_spec=Fields(block_size=size)) for size in (32, 16)]
        Runner.kv_cache_config = Fields(num_blocks=10, kv_cache_groups=groups)
        worker.vllm_config.cache_config = Fields()
        parallel = worker.vllm_config.parallel_config
        parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size = 3, 1
        worker.start()
        """
    folder = record(WORKER + textwrap.dedent(program), env=env)
    assert describe_setup(analysed(folder)).kv_capacity_tokens == 10 // 2 * 16 * 3


def test_the_lowest_rank_speaks_and_nvml_fills_in():
    said = [Configuration(rank, {"torch": "2"}, arguments={"of": rank}) for rank in (None, 1, 0)]
    process = Process(1, "node", calls=Calls.of(1, start=1, end=2, kind=0, count=1))

    def setup(*names):
        gpus = [SampledGpu(index, name) for index, name in enumerate(names)]
        readings = GpuReadings("node", gpus, Sampled, driver="580.1")
        return describe_setup(analyse(Trace([process], configurations=said, gpus=[readings])))

    alike = setup("A", "A")
    assert (alike.arguments, alike.gpus) == ({"of": 0}, ["A"])
    assert alike.versions == {"driver": "580.1", "torch": "2"}
    assert alike.settings is alike.environment is setup("A", "B").gpus is None


@pytest.mark.parametrize(
    ("name", "versions", "gpus"),
    [
        (
            "kineto/vllm-eager-tp8-rank0-b200.json.gz",
            {"cuda": "12.9", "cuda_driver": "13.0", "nccl": "2.27.5"},
            ["NVIDIA B200"],
        ),
        ("kineto/vllm-full-decode-rocm.json.gz", {"nccl": "2.26.6"}, None),
        (
            "nsys/vllm-2gpu-nccl.sqlite",
            {"cuda_driver": "12.8", "driver": "570.195.03"},
            ["NVIDIA H100 80GB HBM3"] * 2,
        ),
        ("logs/vllm-0.27-tp2.log", {"nccl": "2.29.7", "vllm": "0.27.1"}, None),
    ],
)
def test_real_inputs_give_what_they_hold(name, versions, gpus):
    setup = describe_setup(analysed(real_trace(name)))
    assert (setup.gpus, setup.environment) == (gpus, None)
    assert setup.versions == versions


def test_real_logs_give_the_settings_that_are_resolved_in_them():
    vllm = describe_setup(analysed(real_trace("logs/vllm-0.25-downgraded.log")))
    assert vllm.settings == {
        "model": "poolside/Laguna-S-2.1-INT4",
        "revision": "67dbeda456e68139f281c40831f9d12049d8fc11",
        "dtype": "bfloat16",
        "kv_cache_dtype": "bfloat16",
        "quantization": "compressed-tensors",
        "compilation": "VLLM_COMPILE",
        "max_model_len": 262144,
        "max_num_seqs": 32,
        "memory_fraction": 0.89,
        "prefix_caching": True,
    }
    assert (vllm.kv_capacity_tokens, vllm.arguments["speculative_config.method"]) == (
        1018134,
        "dflash",
    )
    sglang = describe_setup(analysed(real_trace("logs/sglang-spec-decode.log")))
    assert pick(sglang.settings, ["max_num_batched_tokens", "memory_fraction"]) == {
        "max_num_batched_tokens": 8192,
        "memory_fraction": 0.85,
    }
    assert sglang.arguments["dtype"] == "auto" and "dtype" not in sglang.settings
    assert not {"port", "random_seed"} & set(sglang.arguments)


def test_a_line_that_is_cut_anywhere_gives_no_wrong_value():
    line = (
        "server_args=ServerArgs(model_path='a, b)', api_key='S3CR3T', sizes=[10, 20], "
        "graph=Graph(mode=<Mode.FULL: (2, 1)>, most=512), extra={'x': 1.25}, context_length=4096)"
    )

    def arguments(text):
        state = LogState(engine=Engine("sglang"), setting_lines=[text])
        return configuration_of(state).arguments or {}

    whole = arguments(line)
    assert whole == {
        "api_key": "***",
        "context_length": 4096,
        "extra.x": 1.25,
        "graph.mode": "FULL",
        "graph.most": 512,
        "model_path": "a, b)",
        "sizes": [10, 20],
    }
    for length in range(len(line)):
        part = arguments(line[:length])
        assert part == pick(whole, part)
