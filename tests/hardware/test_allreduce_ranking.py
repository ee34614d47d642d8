"""The benchmark's choices and conclusions, on made-up figures."""

import os
import subprocess
import sys

import numpy as np
import pytest

from gpuprobe.analysis.findings.floor import RunAllreduces
from gpuprobe.hardware.allreduce import trials
from gpuprobe.hardware.allreduce.launching import Ending, Measured, Probe
from gpuprobe.hardware.allreduce.plan import Plan, Size, choose_sizes
from gpuprobe.hardware.allreduce.ranking import rank_settings
from gpuprobe.hardware.allreduce.readiness import find_obstacle, gpu_caveats
from gpuprobe.hardware.allreduce.result import BenchmarkGpu
from gpuprobe.hardware.allreduce.settings import as_commands, describe_own, list_settings
from gpuprobe.util.errors import GpuprobeError
from gpuprobe.util.student_t import student_t
from tests.support import hosts
from tests.support.commands import invoke
from tests.support.common import real_part, real_trace


def plan_of(backend="nccl", ranks=None, share=False):
    sizes = [Size("decode", 1, 12288)]
    return Plan(sizes, 157, [], backend, "bfloat16", ranks, True, 3, 1, 60, share)


def ending(rank=0, samples=(1,), host_ns=0, **fields):
    measured = [Measured(12288, "eager", 20, list(samples), host_ns)]
    given = {"exit_code": 0, "survivor": None, "stage": "starting", "still_seconds": 0} | fields
    return Ending(rank, "here", measured=measured, **given)


def swept(rounds_of_each, plan=None, default="measured"):
    settings = list_settings({}, True)
    settings[0].status = default
    for setting, rounds in zip(settings, rounds_of_each, strict=False):
        if len(rounds):
            setting.timings = trials.summarise(plan_of(), [[ending(samples=[ns])] for ns in rounds])
    return rank_settings(plan or plan_of(), settings)[0]


def test_a_timing_is_the_slowest_ranks():
    ranks = [ending(rank, np.arange(101) + 100 * rank, host_ns=300) for rank in range(4)]
    (timing,) = trials.summarise(plan_of(), [ranks])
    assert (timing.median_ns, timing.p99_ns, timing.host_bound) == (350, 399, True)
    assert timing.bus_gb_per_s == pytest.approx(12288 / 350 * 1.5)
    (few,) = trials.summarise(plan_of(), [[ending(samples=[500] * 99, host_ns=100)]])
    assert (few.p99_ns, few.host_bound) == (None, False)


@pytest.mark.parametrize(
    ("limit", "still", "found"),
    [(60, 0.5, "time-limit"), (15, 14, "time-limit"), (60, 50, "deadlock"), (600, 50, "deadlock")],
)
def test_a_slow_run_or_start_is_not_called_a_deadlock(limit, still, found):
    ranks = [ending(exit_code=None, still_seconds=still)]
    assert trials.find_fault(ranks, limit, "nccl", False).id == found


def test_students_t_matches_the_tables():
    found = [student_t(*case) for case in ((0.95, 2), (0.95, 16), (0.99, 8))]
    assert found == pytest.approx([4.303, 2.120, 3.355], abs=0.002)


def test_noise_between_processes_seldom_names_a_winner_and_a_real_gain_is_found():
    random = np.random.default_rng(0)
    alike = [random.lognormal(np.log(48_000), 0.08, (8, 3)) for _ in range(60)]
    assert sum(swept(times).best is not None for times in alike) <= 3
    for times in alike[:10]:
        times[2] *= 26 / 48
        assert swept(times).best == "NCCL_P2P_LEVEL=SYS"
    assert swept(alike[0], plan_of("gloo")).best is None


def test_of_equals_the_simplest_is_named_and_a_tiny_gain_is_none():
    sweep = swept([[1000] * 3, [], [502] * 3, [], [], [500] * 3])
    assert (sweep.best, sweep.as_good) == (
        "NCCL_P2P_LEVEL=SYS",
        ["NCCL_P2P_LEVEL=SYS NCCL_PROTO=LL"],
    )
    assert swept([[1000] * 3, [990] * 3]).best is None


def test_a_noisy_sweep_rules_nothing_out():
    assert swept([[1000, 1010, 990]] * 2).is_conclusive
    noisy = swept([[1000, 500, 2000], [600, 300, 1200]])
    assert noisy.best is None and not noisy.is_conclusive


def test_when_the_default_hangs_the_setting_that_works_is_named():
    rounds = [[], [70, 71, 72]]
    assert swept(rounds, default="deadlock").commands == ["export NCCL_P2P_DISABLE=1"]
    assert swept(rounds, default="time-limit").best is None


def test_what_nccl_ignores_or_lets_overrule_a_setting():
    own = {"NCCL_P2P_LEVEL": "sys", "NCCL_MIN_NRINGS": "8"}
    settings = {setting.name: setting for setting in list_settings(own, True)}
    assert settings["NCCL_P2P_LEVEL=SYS"].status == "measured"
    assert "unset NCCL_MIN_NRINGS" in as_commands(settings["NCCL_MAX_NCHANNELS=2"].variables)


def asked_of_the_libraries(question, **variables):
    script = f"from gpuprobe.hardware.allreduce.worker.libraries import *; print({question})"
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, env=os.environ | variables, text=True).split()


def test_the_nccl_that_was_loaded_is_named():
    library = real_part("nccl-2.21/nvidia/nccl/lib/libnccl.so.2")
    assert asked_of_the_libraries("loaded_nccl_version()", LD_PRELOAD=str(library)) == ["2.21.5"]
    unloaded = asked_of_the_libraries("loaded_nccl_version()", LD_LIBRARY_PATH=str(library.parent))
    assert unloaded == ["None"]


def test_nvml_gives_the_free_memory(enter):
    enter(hosts.two_sockets())
    question = f"*map(free_bytes_by_nvml, {[hosts.uuid(3), 'GPU-other']})"
    assert asked_of_the_libraries(question) == ["70", "None"]
    assert asked_of_the_libraries(question, STANDIN_NO_DRIVER="1") == ["None", "None"]


def test_the_users_own_variables():
    own = {"NCCL_P2P_DISABLE": "1", "NCCL_PROTO": "LL128"}
    settings = {setting.name: setting for setting in list_settings(own, True)}
    assert settings["NCCL_P2P_DISABLE=1"].note == "already set"
    commands = as_commands(settings["NCCL_P2P_LEVEL=SYS"].variables)
    assert commands == ["unset NCCL_P2P_DISABLE", "export NCCL_P2P_LEVEL=SYS"]
    assert settings["without your settings"].variables == dict.fromkeys(own)
    assert "LL128" not in str([setting.variables for setting in settings.values()])
    assert "Already set" in (said := " ".join(describe_own(own, True))) and "corrupt" in said
    assert "corrupt" not in " ".join(describe_own({"NCCL_PROTO": "^LL128"}, True))
    script = as_commands({"A": "$(echo no); 'x"})[0] + '; printf %s "$A"'
    assert subprocess.check_output(["sh", "-c", script]) == b"$(echo no); 'x"


@pytest.mark.parametrize(
    ("free", "options", "found"),
    [
        ([], {}, "no-gpu"),
        ([23], {}, "one-gpu"),
        ([23], {"ranks": 1}, None),
        ([23, 23], {"ranks": 8}, "too-few-gpus"),
        ([23, 0.2], {"share": True}, "memory"),
        ([23, 3], {}, "in-use"),
        ([23, 3], {"share": True}, None),
    ],
)
def test_what_keeps_it_from_running(free, options, found):
    gpus = [
        BenchmarkGpu(index, "made up", 24 << 30, int(gib * 2**30)) for index, gib in enumerate(free)
    ]
    probes = [ending(probe=Probe(visible=len(gpus), gpus=gpus))]
    obstacle = find_obstacle(plan_of(**options), probes, False)
    assert (obstacle and obstacle.id) == found


def test_a_mistyped_uuid_is_named(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a,GPU-b,GPU-typo,GPU-c")
    assert "'GPU-typo'" in gpu_caveats([ending(probe=Probe(visible=2))])[0]


def test_sizes_come_from_the_run_unless_options_outrank_it():
    def sizes(size, hidden=None, batches=(), sweep=False):
        run = [RunAllreduces("decode", 81, size, 4, 8, "graph", ["NCCL"])]
        found = choose_sizes(run, hidden, batches, None, None, "bfloat16", sweep)
        assert (found.allreduces, found.caveats) == (81, [])
        return [size.bytes for size in found.sizes]

    assert sizes(32768, sweep=True) == [32768, 2048 * 8192]
    assert sizes(32768, batches=[1, 1, 64]) == [8192, 64 * 8192]
    assert sizes(None, hidden=1000) == [8000]
    with pytest.raises(GpuprobeError, match="add --hidden"):
        sizes(None)


@pytest.mark.parametrize(
    "options",
    [
        "--batch 1,,8",
        "--batch 0",
        "--timeout nan",
        "--rounds 3",
        "-o no/such/file",
        "--prefill 99999999",
    ],
)
def test_bad_options(options):
    with pytest.raises(GpuprobeError):
        invoke("allreduce", *options.split())


def test_a_run_with_no_allreduce():
    with pytest.raises(GpuprobeError, match="none of its steps shows an allreduce"):
        invoke("allreduce", "--from", real_trace("kineto/torch-graph.json"))
