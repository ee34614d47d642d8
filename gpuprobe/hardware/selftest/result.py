"""The document that `selftest` prints and saves. Its fields are the JSON names."""

from collections.abc import Sequence

import msgspec

from gpuprobe.hardware.harness.machine import Machine
from gpuprobe.hardware.selftest.checks import OF_OTHER_PROFILERS, Check
from gpuprobe.hardware.selftest.overhead import Overhead
from gpuprobe.util.words import counted, some_of

RESULT_FILE = "result.json"
EXIT_CODES = {"passed": 0, "failed": 1, "unknown": 3}


class Result(msgspec.Struct):
    schema: int
    gpuprobe: str
    synthetic: bool
    verdict: str
    message: str
    started: str
    duration_ns: int
    folder: str
    machine: Machine
    checks: list[Check]
    overhead: Overhead


def conclude(checks: Sequence[Check], ran_out_of_time: bool) -> tuple[str, str]:
    """The verdict and its message. A failure outranks missing evidence."""
    statuses: list[str] = [check.status for check in checks]
    passed, failed, skipped = map(statuses.count, ("passed", "failed", "skipped"))
    tally = f"{counted(passed, 'check')} passed, {failed} failed and {skipped} skipped."
    if failed:
        return "failed", tally
    if ran_out_of_time:
        return "unknown", f"The time ran out; raise --timeout. {tally}"
    if not passed:
        return "unknown", "No check could run."
    tried = {check.framework for check in checks if check.status == "passed"}
    needed = (c for c in checks if c.framework in tried and c.id not in OF_OTHER_PROFILERS)
    if lacking := list(dict.fromkeys(c.id for c in needed if c.status == "skipped")):
        return "unknown", f"The recorder could not be checked for {some_of(lacking)}. {tally}"
    return "passed", tally
