import importlib.util
import os
import subprocess
import textwrap
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")
from tests.support import ROOT, python, run  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--old-vllm", action="store_true", help="also serve with vLLM 0.16 and 0.33")


@pytest.fixture(scope="session")
def nvidia():
    """The folder of NVIDIA's header and library wheels."""
    folders = importlib.util.find_spec("nvidia").submodule_search_locations
    return next(p for f in folders if (p := Path(f, "cu13")).joinpath("include/cupti.h").exists())


@pytest.fixture(scope="session")
def standin(nvidia, tmp_path_factory):
    folder = tmp_path_factory.mktemp("standin")
    compiler = [os.environ.get("CXX", "g++"), "-std=c++17", "-O1", "-Wall", "-Wextra", "-Werror"]
    compiler += ["-shared", "-fPIC", "-pthread", "-isystem", nvidia / "include"]
    for name, source, libraries in (
        ("libcupti.so.13", "cupti.cpp", []),
        ("libcuda.so.1", "driver.cpp", [folder / "libcupti.so.13", "-Wl,-rpath,$ORIGIN", "-ldl"]),
    ):
        output = ["-o", folder / name, f"-Wl,-soname,{name}"]
        subprocess.run(
            [*compiler, ROOT / "tests/standin" / source, *output, *libraries], check=True
        )
    return folder


@pytest.fixture
def record(standin, tmp_path):
    """Records a command, or a snippet that has `gpu` and `step`, and returns the run folder."""
    prelude = "from gpuprobe import step\nfrom tests.standin.gpu import *\ngpu = Gpu()\n"

    def record(program, *options, env=None, exit_code=0):
        command = (
            python(prelude + textwrap.dedent(program)) if isinstance(program, str) else program
        )
        folder = tmp_path / "run"
        variables = {"STANDIN": str(standin)} | (env or {})
        record.result = run("record", "-o", folder, *options, "--", *command, env=variables)
        assert record.result.returncode == exit_code, record.result.stderr
        return folder

    return record
