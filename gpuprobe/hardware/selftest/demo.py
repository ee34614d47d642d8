"""Records the workload for `gpuprobe demo`, replayed and eager."""

from collections.abc import Mapping
from pathlib import Path

from gpuprobe.hardware.harness.machine import examine
from gpuprobe.hardware.harness.observed import observe
from gpuprobe.hardware.harness.runner import RECORDING, OutOfTimeError, RunError, Runner
from gpuprobe.hardware.selftest.count_checks import LAUNCH_FIELDS, check_attached
from gpuprobe.hardware.selftest.evidence import Run, WrongError, compare_with_answers
from gpuprobe.hardware.workload.plan import Plan
from gpuprobe.util.errors import GpuprobeError

_SHAPES = {"graph": "full", "eager": "eager"}
_STEPS = 200
# About as short as a decode kernel, so that eager launches cannot keep the GPU busy.
_SPIN_NS = 10_000


class NotRecordedError(Exception):
    pass


def record_demo(runner: Runner) -> Mapping[str, Path]:
    """The run folders of "graph" and "eager"."""
    machine = examine(runner, one_is_enough=True)
    if machine.missing:
        raise NotRecordedError(" ".join(f"{m.message} {m.remedy}" for m in machine.missing))
    folders = {name: runner.folder / name / RECORDING for name in _SHAPES}
    for name, shape in _SHAPES.items():
        # A report on one GPU must not show allreduces.
        plan = Plan(_STEPS, (shape,), spin_ns=_SPIN_NS, imitates_allreduce=False)
        try:
            outcome = runner.run(name, machine.frameworks[0], plan, record=[])
            run = Run(name, plan, outcome, observe(folders[name]))
            check_attached(run)
            compare_with_answers(run, run.steps(), *LAUNCH_FIELDS)
        except OutOfTimeError as error:
            raise NotRecordedError("The recording took too long.") from error
        except (RunError, WrongError, GpuprobeError) as error:
            reason = str(error).rstrip(".")
            raise NotRecordedError(f"{reason}. `gpuprobe selftest` says more.") from error
    return folders
