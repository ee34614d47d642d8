import fcntl
import gc
import os
import sys
import tempfile
import textwrap
from functools import partial
from pathlib import Path

import pytest

# The tests start hundreds of interpreters, which would each compile the same modules.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
pytest_plugins = ["tests.support.skips"]
pytest.register_assert_rewrite("tests.support")
from tests.standin.build import build_long_run, build_standin, compile_library, nvidia_folder  # noqa: E402
from tests.support.common import PRELUDE, ROOT, python, real_part, run  # noqa: E402
from tests.support.imitation import build_interpreter  # noqa: E402
from tests.support.programs.long_run import SMALL, serve  # noqa: E402


def pytest_collection_finish():
    gc.freeze()  # Or every collection of garbage would look through all the tests and modules.


@pytest.fixture(scope="session")
def caches(tmp_path_factory):
    """A folder of their own, since `mktemp` lists all the earlier folders each time."""
    return tmp_path_factory.mktemp("caches")


@pytest.fixture(scope="session")
def built_once(request, tmp_path_factory):
    """Has one worker call `build` with a new folder, which all the workers then share."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if hasattr(request.config, "workerinput") else base

    def built_once(name, build):
        with (shared / f"{name}.lock").open("a+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not lock.seek(0, os.SEEK_END):
                (shared / name).mkdir(exist_ok=True)
                build(shared / name)
                lock.write("built")
        return shared / name

    return built_once


@pytest.fixture(autouse=True)
def private_cache(request, caches, monkeypatch):
    """Keeps every test out of the home folder, and away from an nsys that it did not ask for."""
    folder = Path(tempfile.mkdtemp(dir=caches))
    monkeypatch.setenv("GPUPROBE_CACHE", str(folder))
    if "nsys" not in request.fixturenames:
        monkeypatch.setenv("GPUPROBE_NSYS", "no-such-nsys")
    return folder / "exports"


@pytest.fixture(scope="session")
def nvidia():
    return nvidia_folder()


@pytest.fixture(scope="session")
def nsys():
    return {
        "GPUPROBE_NSYS": str(real_part("nsys/nsight-compute-2026.1.0/host/target-linux-x64/nsys"))
    }


@pytest.fixture(scope="session")
def standin(built_once):
    return built_once("standin", build_standin)


@pytest.fixture
def standin_beside_torch(standin, tmp_path):
    """torch loads the real libcupti, so the stand-in's needs a name of its own."""
    real, own = "libcupti.so.13", "libcupti.so.99"
    for name in real, "libcuda.so.1":
        renamed = (standin / name).read_bytes().replace(real.encode(), own.encode())
        (tmp_path / name.replace(real, own)).write_bytes(renamed)
    return {"STANDIN": str(tmp_path), "GPUPROBE_CUPTI_LIBRARY": str(tmp_path / own)}


@pytest.fixture(scope="session")
def long_run_program(standin, built_once):
    return built_once("long_run", partial(build_long_run, standin)) / "long_run"


@pytest.fixture(scope="session")
def capped(long_run_program, built_once):
    """A long recording that has dropped its older steps."""

    def record_within_the_limit(folder):
        assert serve(long_run_program, folder / "run", SMALL) <= SMALL

    return built_once("capped", record_within_the_limit) / "run"


@pytest.fixture(scope="session")
def imitation(standin, built_once):
    """A Python with the imitations of torch and CuPy."""
    return built_once("imitation", partial(build_interpreter, standin)) / "python"


@pytest.fixture(scope="session")
def wall_clock(built_once):
    """A library to preload, through which a test steps the time of day."""
    folder = built_once("clock", lambda new: compile_library("wall_clock.cpp", new / "clock.so"))
    return folder / "clock.so"


@pytest.fixture
def record(request, standin, tmp_path):
    """Records a command, or a snippet that has `gpu` and `step`, and returns the run folder."""

    def record(program, *options, env=None, exit_code=0):
        command = (
            python(PRELUDE + textwrap.dedent(program)) if isinstance(program, str) else program
        )
        folder = tmp_path / "run"
        variables = {"STANDIN": str(standin)} | (env or {})
        if "LD_LIBRARY_PATH" not in variables and "enter" not in request.fixturenames:
            options = ("--nvml-interval", 0, *options)  # There is no NVML for a sampler to read.
        record.result = run("record", "-o", folder, *options, "--", *command, env=variables)
        assert record.result.returncode == exit_code, record.result.stderr
        return folder

    return record


@pytest.fixture(scope="session")
def nvml_folder(built_once):
    return built_once("nvml", lambda new: compile_library("nvml.cpp", new / "libnvidia-ml.so.1"))


@pytest.fixture
def enter(nvml_folder, tmp_path, monkeypatch):
    """Puts this process and its children on one of tests.support.hosts."""

    def enter(host, **variables):
        for name in [name for name in os.environ if name.startswith(("NCCL_", "CUDA_"))]:
            monkeypatch.delenv(name)
        common = {"LD_LIBRARY_PATH": str(nvml_folder), "HOME": str(tmp_path)}
        for name, value in (host.build(tmp_path / "host") | common | variables).items():
            monkeypatch.setenv(name, value)

    return enter


@pytest.fixture
def vllm(request):
    def environment_of(version):
        if version != "0.35" and not request.config.getoption("--old-vllm"):
            pytest.skip("vLLM 0.16 and 0.33: add --old-vllm")
        return real_part(f"vllm-{version}")

    return environment_of


@pytest.fixture
def site(tmp_path):
    """Installs the imitation of vLLM, and returns the variables that lead to it."""

    def site(change=""):
        folder = tmp_path / "site/vllm/v1/worker"
        folder.mkdir(parents=True)
        (tmp_path / "site/vllm/__init__.py").write_text("__version__ = '9.9'")
        source = (ROOT / "tests/support/programs/fake_vllm.py").read_text()
        (folder / "gpu_worker.py").write_text(source + change)
        return {"PYTHONPATH": str(tmp_path / "site")}

    return site
