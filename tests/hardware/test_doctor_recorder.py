"""Whether recording will work, and that `doctor` names the CUPTI that the library loads."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpuprobe.readers.recording import process
from gpuprobe.record.environment import LIBRARY
from tests.standin.build import compile_program
from tests.support.common import ROOT, python, run, unwrapped
from tests.support.doctor_output import Seen
from tests.support.hosts import Card, Host


@pytest.fixture
def doctor(enter, standin, imitation):
    enter(Host([Card()]))

    def doctor(interpreter=None, **variables):
        interpreter = interpreter or imitation
        result = run("doctor", "--python", interpreter, "--format", "json", env=variables)
        seen = Seen(json.loads(result.stdout))
        seen.exit_code = result.returncode
        return seen

    return doctor


def test_the_recorder_is_really_attached(doctor, standin, imitation):
    seen = doctor(GPUPROBE_NSYS=sys.executable)
    recorder = seen["recorder"]
    assert (seen.exit_code, recorder["works"], recorder["cupti_version"]) == (0, True, 130001)
    assert (recorder["cupti"], recorder["nsys"]) == (f"{standin}/libcupti.so.13", sys.executable)
    text = unwrapped(run("doctor", "--python", imitation).stdout)
    assert text.startswith("NO FAULT FOUND: Recording will work.") and "torch 0.imitation" in text


@pytest.mark.parametrize(
    ("variables", "name", "words"),
    [
        ({"STANDIN_TAKEN": "1"}, "not-attached", "Another profiler or debugger holds CUPTI"),
        ({"GPUPROBE_CUPTI_LIBRARY": "/nowhere"}, "not-attached", "libcupti did not load"),
        ({"CUDA_INJECTION64_PATH": "/other.so"}, "other-profiler", "CUDA_INJECTION64_PATH"),
        ({"NSYS_PROFILING_SESSION_ID": "1"}, "other-profiler", "runs under nsys"),
        ({"IMITATION_FAULT": "no-driver"}, "no-driver", "No CUDA driver"),
    ],
)
@pytest.mark.slow_after_first
def test_what_would_stop_a_recording_is_a_fault(doctor, variables, name, words):
    seen = doctor(**variables)
    assert (seen.exit_code, seen["recorder"]["works"], seen.ids()) == (1, False, [name])
    assert words in seen.finding(name)["message"]


@pytest.mark.parametrize(
    ("interpreter", "variables", "name"),
    [
        (None, {"IMITATION_HAS": ""}, "no-framework"),
        (None, {"IMITATION_FAULT": "cpu-torch"}, "no-framework"),
        ("false", {}, "trial-failed"),
    ],
)
@pytest.mark.slow_after_first
def test_another_interpreter_than_the_servers_proves_nothing(doctor, interpreter, variables, name):
    seen = doctor(interpreter, **variables)
    assert (seen.exit_code, seen["recorder"]["works"], seen.ids()) == (3, None, [name])
    assert len(seen["topology"]["gpus"]) == 1


@pytest.mark.parametrize(
    ("loaded", "present", "expected"),
    [
        ("a/libcupti-1a2b.so.12", ["a/libcupti.so.13"], "a/libcupti-1a2b.so.12"),
        ("a/libcudart.so.13", ["a/libcupti.so.12", "a/libcupti.so.13"], "a/libcupti.so.13"),
        ("rt/lib/libcudart.so.12", [wheel := "cuda_cupti/lib/libcupti.so.12"], wheel),
        ("cupy_backends/x.so", [wheel := "nvidia/cu13/lib/libcupti.so.13"], wheel),
        ("a/other.so", ["lib64/libcupti.so.13"], None),
    ],
)
def test_the_search_for_cupti_is_the_librarys(tmp_path, loaded, present, expected):
    """Any library will do: the recorder names the one that it chose when it refuses it."""
    empty = compile_program("-xc++", tmp_path / "empty.so", "-shared", os.devnull)
    for name in (loaded, *present):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(empty, tmp_path / name)
    program = python(f"""
        import ctypes
        from gpuprobe.hardware.workload import probe
        ctypes.CDLL({str(tmp_path / loaded)!r})
        print(probe.recorders_cupti(probe._loaded_libraries()))
        ctypes.CDLL({str(LIBRARY)!r}).InitializeInjection()
        """)
    (tmp_path / "run/processes").mkdir(parents=True)
    variables = {"CUDA_HOME": str(tmp_path), "GPUPROBE_RUN": str(tmp_path / "run")}
    ours = subprocess.check_output(program, env=variables, cwd=ROOT, text=True).strip()
    (refusal,) = process.read(*(tmp_path / "run/processes").glob("*.gprec")).caveats
    if expected:
        assert Path(ours).resolve() == (tmp_path / expected).resolve()
        assert f"{ours} lacks cuptiSubscribe" in refusal
    else:
        assert ours == "None" and "none was found" in refusal
