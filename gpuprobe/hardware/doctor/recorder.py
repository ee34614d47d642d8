"""Whether recording will work: the real recorder is tried, in the server's interpreter."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator

import msgspec

from gpuprobe.hardware.doctor.result import Finding, Recorder
from gpuprobe.hardware.harness.machine import GET_A_DRIVER, GET_A_GPU, GpuUnderTest
from gpuprobe.hardware.harness.runner import OutOfTimeError, RunError, Runner
from gpuprobe.model import manifest
from gpuprobe.readers.recording import run_folder
from gpuprobe.record import environment
from gpuprobe.record.nsys import nsys_command
from gpuprobe.util.errors import GpuprobeError

_OPTIONS = environment.Options("off", None, 16 << 20)
_GIVE_PYTHON = "Give the server's own interpreter: `gpuprobe doctor --python VENV/bin/python`."


class _Answer(msgspec.Struct):
    framework: str | None = None
    version: str | None = None
    cuda_version: str | None = None
    cupti: str | None = None
    spare_cupti: str | None = None  # one that the recorder would not find by itself
    gpu: GpuUnderTest | None = None
    no_driver: str | None = None
    no_gpu: str | None = None


def check_recorder(runner: Runner) -> tuple[Recorder, list[Finding]]:
    recorder = Recorder(runner.python, nsys=shutil.which(nsys_command()))
    findings = list(_other_profilers(recorder))
    try:
        environment.check_recorder(None)
        findings += _try(runner, recorder)
    except (RunError, OutOfTimeError) as error:
        cause = re.sub(r" \(see .*\)$", "", str(error))  # That file is temporary.
        message = f"The recorder's test run in {runner.python} failed: {cause}."
        advice = "Check that it is Python 3.10 or later, and that `import torch` works in it."
        findings.append(Finding("trial-failed", "info", message, advice))
    except OSError as error:
        message = f"The recorder's test run could not write in {runner.folder}: {error.strerror}."
        findings.append(Finding("trial-failed", "info", message, "Set TMPDIR to another folder."))
    except GpuprobeError as error:
        findings.append(Finding("no-recorder", "warning", f"Recording will not work: {error}."))
    if any(finding.severity == "warning" for finding in findings):
        recorder.works = False
    return recorder, findings


def _other_profilers(recorder: Recorder) -> Iterator[Finding]:
    taken = environment.held_by_another_tool(os.environ)
    recorder.other_profilers = [f"{name}={os.environ[name]}" for name in taken]
    if environment.under_nsys(os.environ):
        recorder.other_profilers.insert(0, "Nsight Systems")
        message = "This shell runs under nsys, which gets the launches: CUPTI serves one tool."
        yield Finding(
            "other-profiler", "warning", message, "Exit that shell, or use `record --nsys`."
        )
    elif taken:
        has_launches = environment.INJECTION_VARIABLES[0] in taken
        lost = "launches" if has_launches else "NVTX ranges, and NCCL's message sizes,"
        yield Finding(
            "other-profiler",
            "warning" if has_launches else "info",
            f"Another tool has set {' and '.join(taken)}, so {lost} go to it and not to gpuprobe.",
            f"Run `unset {' '.join(taken)}` before `gpuprobe record`.",
        )


def _try(runner: Runner, recorder: Recorder) -> Iterator[Finding]:
    folder = runner.folder / "recording"
    manifest.create_run_folder(folder, manifest.describe_run(["doctor"], _OPTIONS.timing, None))
    inherited = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    variables = environment.recording_environment(inherited, folder, _OPTIONS)
    answer = runner.ask("a trial of the recorder", "recorder", {}, _Answer, variables=variables)
    recorder.framework, recorder.framework_version = answer.framework, answer.version
    recorder.framework_cuda_version, recorder.cupti = answer.cuda_version, answer.cupti
    recorder.driver_cuda_version = answer.gpu.driver_cuda_version if answer.gpu else None
    if obstacle := _obstacle(answer, recorder):
        yield obstacle
        return
    trace = run_folder.read(folder)
    watched = [process.recording for process in trace.processes if process.watched]
    refusals = [text for text in trace.caveats if "launches were not watched" in text]
    if watched:
        recorder.works = True
        recorder.cupti_version = watched[0].cupti_version if watched[0] else None
    elif not environment.under_nsys(os.environ):
        silent = "The driver started, but did not load the recorder."
        advice = None if refusals else "Run `gpuprobe selftest`, and report what it prints."
        yield Finding("not-attached", "warning", next(iter(refusals), silent), advice)


def _obstacle(answer: _Answer, recorder: Recorder) -> Finding | None:
    framework = f"{answer.framework} {answer.version}"
    if answer.no_driver:
        return Finding("no-driver", "warning", f"No CUDA driver: {answer.no_driver}.", GET_A_DRIVER)
    if answer.no_gpu:
        return Finding("no-cuda-gpu", "warning", f"CUDA has no GPU: {answer.no_gpu}.", GET_A_GPU)
    if not answer.framework:
        message = f"{recorder.python} has neither torch nor CuPy, so the server's CUPTI is unknown."
        return Finding("no-framework", "info", message, _GIVE_PYTHON)
    if answer.framework == "torch" and not answer.cuda_version:
        return Finding("no-framework", "info", f"{framework} was built without CUDA.", _GIVE_PYTHON)
    needed, driver = answer.cuda_version, recorder.driver_cuda_version
    if needed and driver and int(needed.split(".")[0]) > int(driver.split(".")[0]):
        message = (
            f"{framework} needs CUDA {needed}, but the driver supports only up to CUDA {driver}."
        )
        return Finding("old-driver", "warning", message, "Upgrade the driver.")
    if not answer.cupti:
        advice = "Set GPUPROBE_CUPTI_LIBRARY to the libcupti of its CUDA version."
        if answer.spare_cupti:
            advice = f"Run `export GPUPROBE_CUPTI_LIBRARY={shlex.quote(answer.spare_cupti)}`."
        message = f"{framework} does not load libcupti, and none is installed with it."
        return Finding("no-cupti", "warning", message, advice)
    return None
