"""NVML samples, through the real pynvml and a stand-in for its library."""

import json

import pytest

from tests.support.common import as_json, pick, python, run


@pytest.fixture(scope="module")
def nvml(nvml_folder):
    return {"LD_LIBRARY_PATH": str(nvml_folder)}


def sampled(folder, lines, env):
    """Records a program that ends once the samples file has so many lines."""
    program = python(f"""
        import pathlib, time
        file = pathlib.Path({str(folder)!r}, "gpu-samples.jsonl")
        while not file.exists() or file.read_text().count("\\n") < {lines}:
            time.sleep(0.05)
        assert "nvidia-ml" not in open("/proc/self/maps").read()
        exit(5)
        """)
    result = run("record", "-o", folder, "--nvml-interval", "0.1", *program, env=env)
    assert result.returncode == 5, result.stderr
    assert "NVML" not in result.stderr
    return [json.loads(line) for line in (folder / "gpu-samples.jsonl").read_text().splitlines()]


def test_each_gpu_is_sampled_and_what_it_does_not_support_is_null(nvml, tmp_path):
    host, first, second, again, *_ = sampled(tmp_path, 5, nvml)
    assert [gpu["max_pcie_width"] for gpu in host["gpus"]] == [16, 16]
    limits_and_links = [(gpu["default_power_limit_mw"], gpu["nvlinks"]) for gpu in host["gpus"]]
    assert limits_and_links == [(300_000, 2), (None, None)]
    known = {
        "gpu": 0,
        "sm_clock_mhz": 1000,
        "memory_clock_mhz": 2000,
        "power_mw": 250_000,
        "throttle_reasons": ["power_cap", "hardware_thermal"],
        "memory_used_bytes": 30,
        "pcie_generation": 4,
        "pcie_width": 16,
        "pcie_tx_kb_per_s": 10,
        "pcie_rx_kb_per_s": 20,
        "temperature_c": None,
    }
    assert pick(first, known) == pick(again, known) == known
    assert again["time_ns"] > first["time_ns"]
    unlike = {"pcie_width": 8, "power_mw": None, "pcie_tx_kb_per_s": None, "throttle_reasons": []}
    assert pick(second, unlike) == unlike


@pytest.mark.parametrize(
    ("index", "found", "words"),
    [
        (0, "throttled", "GPU 0 (rank 0) was throttled by heat in "),
        (1, "slow-link", "GPU 1 (rank 0) ran at PCIe Gen4 x8 in "),
    ],
)
@pytest.mark.slow_after_first
def test_a_report_has_the_fault_of_its_own_gpu_only(nvml, record, tmp_path, index, found, words):
    program = f"""
        import os, pathlib, time
        pathlib.Path(os.environ["STANDIN_NVML_PIDS"], "{index}").write_text(str(os.getpid()))
        samples = pathlib.Path({str(tmp_path)!r}, "run/gpu-samples.jsonl")
        lines = lambda: samples.exists() and samples.read_text().count("\\n")
        until = lines() + 26
        gpu.set_time(time.time_ns())
        while lines() < until:
            with step("decode", requests=1):
                gpu.allreduce(1024)
                time.sleep(0.02)
                gpu.set_time(time.time_ns())
        """
    variables = nvml | {"STANDIN_NVML_PIDS": str(tmp_path)}
    folder = record(program, "--nvml-interval", "0.1", env=variables)
    findings = as_json("report", folder)["findings"]
    (finding,) = (f for f in findings if f["id"] in ("throttled", "slow-link"))
    assert (finding["id"], finding["severity"], finding["rank"]) == (found, "warning", 0)
    assert finding["message"].startswith(words)
    assert finding["cost"]["kind"] == "upper_bound"


def test_a_deleted_file_is_begun_again(nvml, tmp_path):
    script = """cd "$GPUPROBE_RUN"; sampled() {
        until grep -qs '"sample"' gpu-samples.jsonl; do sleep 0.05; done
    }; sampled; rm gpu-samples.jsonl; sampled"""
    result = run("record", "-o", tmp_path, "--nvml-interval", "0.1", "sh", "-c", script, env=nvml)
    assert result.returncode == 0
    lines = (tmp_path / "gpu-samples.jsonl").read_text().splitlines()
    assert [json.loads(line)["record"] for line in lines[:3]] == ["host", "gap", "sample"]


def test_no_driver_is_not_an_error(nvml, tmp_path):
    (host,) = sampled(tmp_path, 1, nvml | {"STANDIN_NO_DRIVER": "1"})
    assert (host["gpus"], host["unavailable"]) == (None, "Driver Not Loaded")


@pytest.mark.slow
def test_a_hung_nvml_call_holds_up_nothing(nvml, tmp_path):
    assert len(sampled(tmp_path, 1, nvml | {"STANDIN_NVML_HANGS": "1"})) == 1


def test_sampling_can_be_turned_off(tmp_path):
    assert run("record", "-o", tmp_path, "--nvml-interval", "0", "sleep", "0.5").returncode == 0
    assert not (tmp_path / "gpu-samples.jsonl").exists()
    assert run("record", "-o", tmp_path / "x", "--nvml-interval", "nan", "true").returncode == 2
