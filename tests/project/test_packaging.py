"""gpuprobe as a user installs it, away from the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

from gpuprobe import __version__
from tests.support.common import ROOT, column, only_in_a_full_run

# A worker that has nothing of ours installed. The hooks must find it through the variables alone.
WORKER = """
import importlib.util
assert importlib.util.find_spec("gpuprobe") is None
from vllm.v1.worker.gpu_worker import Worker, scheduled
worker = Worker().start()
worker.serve(scheduled(new=[3]), "NONE", 3)
worker.serve(scheduled(cached=[(1, 1)]), "FULL", 1)
"""
MARKS_STEPS = """
import gpuprobe
for kind in ("prefill", "decode"):
    with gpuprobe.step(kind):
        pass
"""


def call(*command, cwd):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # Each install compiles the library again, and what is tested here is that it is there.
    inherited["CXXFLAGS"] = f"{inherited.get('CXXFLAGS', '')} -O0"
    result = subprocess.run(command, cwd=cwd, env=inherited, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def new_environment(folder, *packages, python=sys.executable):
    """Returns its bin folder."""
    call(python, "-m", "venv", "--without-pip", folder, cwd=folder.parent)
    if packages:
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
        call(*pip, "install", "--no-compile", *packages, cwd=folder.parent)
    return folder / "bin"


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    only_in_a_full_run("packages built and installed from the index")
    return tmp_path_factory.mktemp("packaging")


@pytest.fixture(scope="module")
def repository(work):
    """The files as they are now, committed or not, and with no build products."""
    listed = call("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).split("\0")
    copy = work / "repository"
    for name in filter(lambda name: (ROOT / name).is_file(), listed):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "all"]):
        call(*git, *arguments, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def built(work, repository):
    """`build` makes the sdist, and then the wheel from that."""
    tools = new_environment(work / "tools", "build")
    call(tools / "python", "-m", "build", "--outdir", work / "dist", repository, cwd=work)
    (sdist,), (wheel,) = work.glob("dist/*.tar.gz"), work.glob("dist/*.whl")
    return {"sdist": sdist, "wheel": wheel, "git": f"git+{repository.as_uri()}"}


@pytest.fixture(scope="module", params=["wheel", "sdist", "git"])
def installed(request, work, built):
    return new_environment(work / f"from {request.param}", built[request.param])


@pytest.fixture(scope="module")
def other_pythons():
    """The oldest and the newest that we support, among those on PATH and in pyenv."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = {}
    for minor in set(range(10, 20)) - {sys.version_info.minor}:
        on_path = filter(None, [shutil.which(f"python3.{minor}")])
        for python in (*on_path, *pyenv.glob(f"versions/3.{minor}.*/bin/python")):
            if subprocess.run([python, "-c", "import venv"], capture_output=True).returncode == 0:
                found[minor] = python
    if not found:
        pytest.skip("needs a second Python, from 3.10")
    return {minor: found[minor] for minor in (min(found), max(found))}


def recorded_kinds(tools, folder, python, source):
    folder.mkdir(exist_ok=True)
    call(tools / "gpuprobe", "record", "-o", "run", "--", python, "-c", source, cwd=folder)
    steps = json.loads(call(tools / "gpuprobe", "steps", "run", "--format", "json", cwd=folder))
    return column(steps["steps"], "kind")


def assert_works(tools, folder):
    demo = call(tools / "gpuprobe", "demo", "-o", "demo", "--format", "json", cwd=folder)
    verdicts = [report["verdict"]["verdict"] for report in json.loads(demo)["reports"].values()]
    assert verdicts == ["proven", "failed"]
    assert recorded_kinds(tools, folder, tools / "python", MARKS_STEPS) == ["prefill", "decode"]
    page = call(tools / "gpuprobe", "report", "run", "--format", "html", cwd=folder)
    assert 'id="chart-timeline"' in page and "plotly.js v" in page


def assert_records_around(tools, folder, python):
    module = folder / "vllm/v1/worker/gpu_worker.py"
    module.parent.mkdir(parents=True)
    shutil.copy(ROOT / "tests/support/programs/fake_vllm.py", module)
    other = new_environment(folder / "other", python=python) / "python"
    assert recorded_kinds(tools, folder, other, WORKER) == ["prefill", "decode"]


def package_files(repository):
    files = repository.glob("gpuprobe/**/*")
    return {str(path.relative_to(repository)) for path in files if path.is_file()}


def test_one_wheel_serves_every_python_and_holds_the_whole_package(built, repository, tmp_path):
    platform = re.sub(r"\W", "_", sysconfig.get_platform())
    assert built["wheel"].name == f"gpuprobe-{__version__}-py3-none-{platform}.whl"
    with zipfile.ZipFile(built["wheel"]) as wheel:
        names = {name for name in wheel.namelist() if not re.search(r"\.(dist-info|data)/", name)}
        libraries = {"gpuprobe/libgpuprobe.so", "gpuprobe/readers/nsys/libsqlite_pages.so"}
        libraries.add("gpuprobe/record/libprivate_processes.so")
        wheel.extractall(tmp_path, libraries)
    assert names == package_files(repository) | libraries
    needed = re.findall(r"NEEDED.*\[lib(\w+)", call("readelf", "-d", *libraries, cwd=tmp_path))
    assert "c" in needed and set(needed) <= {"c", "m", "dl", "rt", "pthread", "stdc", "gcc_s"}


def test_the_sdist_holds_the_sources_and_no_binary(built, repository):
    with tarfile.open(built["sdist"]) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    native = {str(path.relative_to(repository)) for path in repository.glob("csrc/**/*.*")}
    assert names >= package_files(repository) | native
    assert not [name for name in names if name.endswith(".so")]


def test_record_and_demo_work(installed, tmp_path):
    assert_works(installed, tmp_path)


def test_the_dashboard_and_the_alerts_are_where_the_manual_says(installed):
    found = installed.parent / "share/gpuprobe/monitoring"
    assert sorted(os.listdir(found)) == sorted(os.listdir(ROOT / "monitoring"))


def test_record_works_around_an_interpreter_of_another_environment(installed, tmp_path):
    assert_records_around(installed, tmp_path, sys.executable)


def test_the_wheel_works_in_and_around_other_python_versions(built, other_pythons, tmp_path):
    pythons = list(other_pythons.values())
    for number, python in enumerate(pythons):
        folder = tmp_path / str(number)
        folder.mkdir()
        tools = new_environment(folder / "own", built["wheel"], python=python)
        assert_works(tools, folder)
        # The oldest around the newest, and the reverse.
        worker = pythons[1 - number] if len(pythons) > 1 else sys.executable
        assert_records_around(tools, folder / "around", worker)
