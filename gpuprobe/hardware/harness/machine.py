"""Finds out whether the workload can run here, and if not, what is missing."""

import os

import msgspec

from gpuprobe.hardware.harness.runner import Framework, OutOfTimeError, RunError, Runner
from gpuprobe.hardware.workload.frameworks import FRAMEWORKS

GET_A_DRIVER = "Install NVIDIA's driver. Start a container with `--gpus all`."
GET_A_GPU = "Check that `nvidia-smi` lists one, and that CUDA_VISIBLE_DEVICES does not hide it."
_GET_A_FRAMEWORK = (
    "Give an interpreter that has torch or CuPy, such as vLLM's, with --python, or run "
    "`pip install '.[gpu]'` in gpuprobe's clone."
)


class GpuUnderTest(msgspec.Struct):
    name: str
    architecture: str
    driver_cuda_version: str


class Missing(msgspec.Struct):
    id: str
    message: str
    remedy: str


class Machine(msgspec.Struct):
    python: str
    gpu: GpuUnderTest | None = None
    frameworks: list[Framework] = []  # those that can be recorded
    unusable: dict[str, str] = {}  # the others, each with its reason
    missing: list[Missing] = []  # empty if the workload can run


class _GpuAnswer(msgspec.Struct):
    installed: list[str]
    gpu: GpuUnderTest | None = None
    no_driver: str | None = None
    no_gpu: str | None = None


def has_gpu_device() -> bool:
    """A first look that starts no process. WSL has the second file."""
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))


def examine(runner: Runner, one_is_enough: bool = False) -> Machine:
    machine = Machine(runner.python)
    try:
        answer = runner.ask("probe/gpu", "gpu", {}, _GpuAnswer)
    except (RunError, OutOfTimeError) as error:
        remedy = "Check that `nvidia-smi` works, and that the interpreter is Python 3.10 or later."
        machine.missing.append(Missing("probe", f"The search for a GPU failed: {error}.", remedy))
        return machine
    machine.gpu = answer.gpu
    machine.missing += _what_is_absent(answer, runner.python)
    if machine.missing:
        return machine

    for name in FRAMEWORKS:
        if one_is_enough and machine.frameworks:
            break
        found = _try_framework(runner, name) if name in answer.installed else "it is not installed"
        if isinstance(found, str):
            machine.unusable[name] = found
        else:
            machine.frameworks.append(found)
    if not machine.frameworks:
        reasons = " ".join(f"{name}: {reason}." for name, reason in machine.unusable.items())
        message = f"Neither torch nor CuPy can be used. {reasons}"
        machine.missing.append(Missing("framework", message, _GET_A_FRAMEWORK))
    return machine


def _what_is_absent(answer: _GpuAnswer, python: str) -> list[Missing]:
    absent = []
    if answer.no_driver:
        absent.append(Missing("driver", f"No NVIDIA driver: {answer.no_driver}.", GET_A_DRIVER))
    if answer.no_gpu:
        absent.append(Missing("gpu", f"No usable GPU: {answer.no_gpu}.", GET_A_GPU))
    if not answer.installed:
        message = f"Neither torch nor CuPy is installed for {python}."
        absent.append(Missing("framework", message, _GET_A_FRAMEWORK))
    return absent


def _try_framework(runner: Runner, name: str) -> Framework | str:
    """The reason, if it cannot be used."""
    try:
        framework = runner.ask(f"probe/{name}", "framework", {"name": name}, Framework)
    except OutOfTimeError as error:
        return str(error)
    except RunError as error:
        return f"the workload fails even without the recorder: {error}"
    if framework.cupti is None:
        major = framework.cuda_major
        wheel = "nvidia-cuda-cupti-cu12" if major == 12 else f"nvidia-cuda-cupti=={major}.*"
        return f"libcupti.so.{major} was not found; install {wheel} or set GPUPROBE_CUPTI_LIBRARY"
    return framework
