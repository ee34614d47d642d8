import os
import textwrap

import pytest

pytest.register_assert_rewrite("tests.support")
from tests.standin.build import build_standin, compile_library, nvidia_folder  # noqa: E402
from tests.support.common import PRELUDE, ROOT, python, real_part, run  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--old-vllm", action="store_true", help="also serve with vLLM 0.16 and 0.33")
    parser.addoption("--sanitizers", action="store_true", help="also build with sanitizers")
    parser.addoption("--packaging", action="store_true", help="also build, install and run it")


@pytest.fixture(autouse=True)
def private_cache(request, tmp_path_factory, monkeypatch):
    """Keeps every test out of the home folder, and away from an nsys that it did not ask for."""
    folder = tmp_path_factory.mktemp("cache")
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
def standin(tmp_path_factory):
    return build_standin(tmp_path_factory.mktemp("standin"))


@pytest.fixture
def record(standin, tmp_path):
    """Records a command, or a snippet that has `gpu` and `step`, and returns the run folder."""

    def record(program, *options, env=None, exit_code=0):
        command = (
            python(PRELUDE + textwrap.dedent(program)) if isinstance(program, str) else program
        )
        folder = tmp_path / "run"
        variables = {"STANDIN": str(standin)} | (env or {})
        record.result = run("record", "-o", folder, *options, "--", *command, env=variables)
        assert record.result.returncode == exit_code, record.result.stderr
        return folder

    return record


@pytest.fixture(scope="session")
def nvml_folder(tmp_path_factory):
    return compile_library("nvml.cpp", tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1").parent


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
            pytest.skip("older releases run with --old-vllm")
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
