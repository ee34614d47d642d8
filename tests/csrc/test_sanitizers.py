"""The library, the stand-in and a threaded program, all built with sanitizers."""

import os
import platform
import subprocess
import sys

import pytest

from gpuprobe.record.environment import INJECTION_VARIABLES, Options, recording_environment
from tests.standin.build import build_standin, compile_program
from tests.support.common import ROOT, only_in_a_full_run, steps_of


@pytest.fixture(scope="module", params=["address,undefined", "thread"])
def built(request, tmp_path_factory):
    only_in_a_full_run("builds with sanitizers")
    folder = tmp_path_factory.mktemp("sanitized")
    flags = [f"-fsanitize={request.param}", "-fno-sanitize-recover=all", "-O1", "-g1"]
    build = [sys.executable, "setup.py", "-q", "build_ext", "-b", folder, "-t", folder]
    subprocess.run(build, env=os.environ | {"CXXFLAGS": " ".join(flags)}, cwd=ROOT, check=True)
    library = folder / "gpuprobe/libgpuprobe.so"
    assert b"san_" in subprocess.check_output(["nm", "-D", library]), "it must be instrumented"
    driver = build_standin(folder, *flags) / "libcuda.so.1"
    source = ROOT / "tests/support/programs/native_stress.cpp"
    linked = [library, driver, f"-Wl,-rpath,{folder}"]
    return compile_program(source, folder / "stress", *flags, *linked), library


def test_no_sanitizer_objects(built, tmp_path):
    """One test for all the runs, so that parallel workers do not each make the build."""
    runs = [
        ("sampled", "exits", None, 1 << 30),
        ("full", "steps-aside", None, 1 << 30),
        ("full", "cupti-dies", None, 1 << 30),
        ("off", "exits", None, 1 << 30),
        ("full", "exits", None, 900_000),
        ("sampled", "exits", "a range", 1 << 30),
    ]
    for number, run in enumerate(runs):
        assert_clean_run(built, tmp_path / str(number), *run)


def assert_clean_run(built, folder, timing, ending, step, max_size):
    program, library = built
    (folder / "processes").mkdir(parents=True)
    variables = recording_environment(os.environ, folder, Options(timing, step, max_size))
    variables |= dict.fromkeys(INJECTION_VARIABLES, str(library)) | {"STANDIN_WALL_CLOCK": "1"}
    # Older sanitizers cannot cope with the address randomisation of newer kernels.
    command = ["setarch", platform.machine(), "-R", program, ending]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and not result.stderr, result.stderr

    file = max(folder.glob("processes/*.gprec"), key=lambda file: file.stat().st_size)
    rows = steps_of(file)
    assert rows
    if not step and max_size == 1 << 30:
        counts = [(r["kernel_launches"], r["graph_launches"], r["allreduce_bytes"]) for r in rows]
        assert counts == [(16 * 11, 16, 1600)] * 40
