"""Which NCCL variables `allreduce --from` takes from a run, and which it must not."""

import msgspec
import pytest

from gpuprobe.analysis.nccl_settings import settings_of_run
from gpuprobe.engines.arguments import relevant_variables, secrets_of
from gpuprobe.hardware.allreduce.launching import rank_environment
from gpuprobe.hardware.allreduce.run_settings import adopt, changes_to_shell, describe
from gpuprobe.model.engine import Engine
from gpuprobe.model.manifest import describe_run
from gpuprobe.model.nccl_settings import RunSettings
from gpuprobe.model.trace import Configuration
from tests.support.timelines import Timeline, analysis_of

BY_SGLANG = {"NCCL_CUMEM_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}
# What vLLM 0.35 and SGLang 0.5.23 set in their other modes, and what people set.
TUNING = BY_SGLANG | {
    "NCCL_ALGO": "ring,tree;allreduce:tree",
    "NCCL_PROTO": "^LL128",
    "NCCL_LAUNCH_MODE": "GROUP",
    "NCCL_P2P_LEVEL": "SYS",
    "NCCL_BUFFSIZE": "16777216",
    "NCCL_THREAD_THRESHOLDS": "-2 -2 -2 8 8 64",
    **dict.fromkeys(("NCCL_MIN_NCHANNELS", "NCCL_MAX_CTAS", "NCCL_NTHREADS"), "1"),
    **dict.fromkeys(("NCCL_SOCKET_NTHREADS", "NCCL_P2P_NET_DISABLE", "NCCL_MNNVL_ENABLE"), "1"),
    **dict.fromkeys(("NCCL_GRAPH_REGISTER", "NCCL_GRAPH_MIXING_SUPPORT"), "0"),
    **dict.fromkeys(("NCCL_COLLNET_ENABLE", "NCCL_CUMEM_HOST_ENABLE", "NCCL_IB_DISABLE"), "0"),
}


def settings(engine, *configurations, launcher=None, command=()):
    manifest = describe_run([], "off", None)
    manifest = msgspec.structs.replace(manifest, environment=launcher, command=list(command))
    analysis = analysis_of(
        Timeline().label(0, 9).kernels(1, 1),
        engine=Engine(engine),
        configurations=list(configurations),
        manifests=[] if launcher is None else [manifest],
    )
    return settings_of_run(analysis, Engine(engine))


def test_harmless_values_get_from_a_worker_to_the_benchmark_unmasked():
    own = TUNING | {"NCCL_NO_CACHE": ",".join(TUNING), "VLLM_API_KEY": "T3RC3S"}
    recorded = relevant_variables(own, secrets_of([], own))
    run = settings("vllm", Configuration(0, environment=recorded), launcher={"NCCL_PROTO": "LL"})
    found = adopt(run, {})
    assert (found.source, found.taken, found.set_by_engine) == ("workers", TUNING, [])
    assert [(one.name, one.value) for one in found.unused] == [("NCCL_NO_CACHE", ",".join(TUNING))]


def test_workers_that_differ_are_named():
    workers = [Configuration(n, environment={"NCCL_MAX_CTAS": str(n + 1)}) for n in (1, 0)]
    found = adopt(settings("vllm", *workers), {})
    assert found.taken == {"NCCL_MAX_CTAS": "1"}
    assert "The workers differ in NCCL_MAX_CTAS" in " ".join(describe(found))


@pytest.mark.parametrize(
    ("name", "value", "why"),
    [
        ("NCCL_NET_PLUGIN", "1", "library"),
        ("NCCL_TUNER_PLUGIN", "/tmp/own.so", "library"),
        ("NCCL_IBVERBS_LIB", "1", "library"),
        ("VLLM_NCCL_SO_PATH", "/tmp/own.so", "library"),
        ("NCCL_DEBUG_FILE", "1", "diagnostic"),
        ("NCCL_GRAPH_DUMP_FILE", "1", "diagnostic"),
        ("NCCL_GRAPH_FILE", "1", "file"),
        ("NCCL_CONF_FILE", "own.conf", "file"),
        ("NCCL_SOCKET_IFNAME", "eth0", "address"),
        ("NCCL_COMM_ID", "127.0.0.1:1", "address"),
        ("NCCL_PROTO", "***", "masked"),
        ("NCCL_OF_A_LATER_RELEASE", "1", "unrecognised"),
        ("NCCL_P2P_DISABLE", "/tmp/own", "unrecognised"),
        ("NCCL_ALGO", "Ring\0", "unrecognised"),
        ("NCCL_P2P_A=B", "1", "unrecognised"),
        ("LD_PRELOAD", "1", "unrecognised"),
    ],
)
def test_what_is_never_taken(name, value, why):
    found = adopt(RunSettings("workers", {name: value}), {})
    assert (changes_to_shell(found), [one.why for one in found.unused]) == ({}, [why])
    assert f"Not taken from the run: {name} (" in " ".join(describe(found))


def test_what_becomes_of_this_shells_variables(monkeypatch):
    run = RunSettings("workers", BY_SGLANG | {"NCCL_TOPO_FILE": "/theirs.xml"})
    stay = {"NCCL_CUMEM_ENABLE": "0", "NCCL_TOPO_FILE": "/ours.xml", "NCCL_DEBUG": "INFO"}
    shell = stay | {"NCCL_NVLS_ENABLE": "1", "NCCL_PROTO": "LL"}
    found = adopt(run, shell)
    assert (found.overridden, found.dropped) == ({"NCCL_NVLS_ENABLE": "1"}, {"NCCL_PROTO": "LL"})
    assert found.kept == {"NCCL_TOPO_FILE": "/ours.xml"}
    monkeypatch.setattr("os.environ", shell)
    given = rank_environment(None, changes_to_shell(found))
    assert {k: v for k, v in given.items() if "IFNAME" not in k} == stay | BY_SGLANG


def test_a_trace_has_only_what_its_engine_is_known_to_set():
    found = adopt(settings("sglang"), {"NCCL_NVLS_ENABLE": "1", "NCCL_PROTO": "LL"})
    assert (found.source, found.taken, found.kept) == ("engine", BY_SGLANG, {"NCCL_PROTO": "LL"})
    assert "Assumed, because the engine sets them itself: NCCL_CUMEM" in " ".join(describe(found))
    logged = settings("sglang", Configuration(arguments={"enable_symm_mem": True}))
    assert logged.variables == dict.fromkeys(BY_SGLANG, "1")
    unknown = adopt(settings("vllm"), {"NCCL_PROTO": "LL"})
    assert (unknown.source, changes_to_shell(unknown)) == ("unknown", {})
    assert "settings are not known" in next(describe(unknown))


def test_a_run_without_hooks_has_the_launchers_and_the_engines():
    command = ["env", "NCCL_PROTO=LL", "sglang", "serve", "--enable-nccl-nvls"]
    given = {"NCCL_CUMEM_ENABLE": "1", "NCCL_NVLS_ENABLE": "0"}
    run = settings("sglang", launcher=given, command=command)
    assert (run.source, run.set_by_engine) == ("launcher", ["NCCL_NVLS_ENABLE"])
    assert run.variables == dict.fromkeys(BY_SGLANG, "1") | {"NCCL_PROTO": "LL"}
