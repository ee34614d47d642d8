"""Every check, by name. docs/hardware.md has the same list."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import msgspec

from gpuprobe.hardware.selftest import count_checks as counts
from gpuprobe.hardware.selftest import profiler_checks as profilers
from gpuprobe.hardware.selftest import time_checks as times
from gpuprobe.hardware.selftest.evidence import CannotTellError, Evidence, WrongError


class Check(msgspec.Struct):
    id: str
    framework: str
    status: Literal["passed", "failed", "skipped"]
    claim: str
    detail: str  # what was found, or why the check was skipped


class Rule(NamedTuple):
    id: str
    judge: Callable[[Evidence], str]
    claim: str
    only_for: str | None = None


RULES = (
    Rule("unharmed", counts.unharmed, "The program finishes with correct results in every mode"),
    Rule("attached", counts.attached, "The recorder attaches and keeps every step"),
    Rule(
        "runtime-launches",
        counts.framework_launches,
        "Every launch through the CUDA runtime is counted once",
        "torch",
    ),
    Rule("cupy-launches", counts.framework_launches, "CuPy's launches are counted once", "cupy"),
    Rule(
        "driver-launches",
        counts.driver_launches,
        "Every launch through the driver API is counted once",
    ),
    Rule(
        "captured-launches",
        counts.captured_launches,
        "Captured launches, on side streams too, are told apart from real ones",
    ),
    Rule(
        "graph-contents",
        counts.graph_contents,
        "Each graph's kernel and replay counts are right, even after another is destroyed",
    ),
    Rule("paths", counts.paths, "Eager, piecewise and full steps get the right paths and counts"),
    Rule(
        "kernel-names",
        counts.kernel_names,
        "Kernel names are known from launches alone, without tracing",
    ),
    Rule("copies", counts.copies, "Copies and sets belong to their step, and are not launches"),
    Rule("kernel-records", times.kernel_records, "Every kernel record is matched to its launch"),
    Rule("nothing-lost", times.nothing_lost, "No record is dropped, and none lacks its launch"),
    Rule("windows", times.windows, "Tracing is on in the first window, and off between windows"),
    Rule(
        "later-windows",
        times.later_windows,
        "Records are matched to their launches in later windows too",
    ),
    Rule(
        "layer-marks",
        times.layer_marks,
        "Kernels carry the layer that was marked as they were launched or captured",
    ),
    Rule("kernel-times", times.kernel_times, "A kernel of known duration is measured correctly"),
    Rule("window-times", times.window_times, "Opening and closing a window does not distort times"),
    Rule(
        "step-times",
        times.step_times,
        "Steps have the expected compute time, and the length that the host measured",
    ),
    Rule("clocks", times.clocks, "GPU times line up with the host's"),
    Rule(
        "torch-profiler",
        profilers.agrees_with_torch_profiler,
        "The torch profiler, in a separate run, gives the same kernels, paths and times",
        "torch",
    ),
    Rule(
        "steps-aside",
        profilers.steps_aside,
        "A torch profiler started in a recorded process still sees its kernels",
        "torch",
    ),
    Rule("nsys", profilers.agrees_with_nsys, "`record --nsys` gives the same paths and counts"),
)
# These need a tool that may be absent. A pass needs every other check.
OF_OTHER_PROFILERS = ("torch-profiler", "steps-aside", "nsys")


def judge(framework: str, evidence: Evidence) -> list[Check]:
    def apply(rule: Rule) -> Check:
        try:
            return Check(rule.id, framework, "passed", rule.claim, rule.judge(evidence))
        except WrongError as error:
            return Check(rule.id, framework, "failed", rule.claim, str(error))
        except CannotTellError as error:
            return Check(rule.id, framework, "skipped", rule.claim, str(error))

    return [apply(rule) for rule in _rules_for(framework)]


def skip_all(framework: str, reason: str) -> list[Check]:
    return [Check(r.id, framework, "skipped", r.claim, reason) for r in _rules_for(framework)]


def _rules_for(framework: str) -> list[Rule]:
    return [rule for rule in RULES if rule.only_for in (None, framework)]
