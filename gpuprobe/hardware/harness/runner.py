"""Runs the workload in subprocesses, each with a time limit and a folder of its own."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gpuprobe.hardware.workload import entry
from gpuprobe.hardware.workload.plan import Plan
from gpuprobe.record.environment import INJECTION_VARIABLES

RECORDING = "recording"
TORCH_TRACE = "torch-trace.json"
_ANSWER, _LOG = "answer.json", "output.log"
# Inherited from a recorded shell, they would put a recorder into the runs that must have none.
_RECORDER_VARIABLES = (*INJECTION_VARIABLES, "GPUPROBE_RUN")

T = TypeVar("T")


class RunError(Exception):
    """The subprocess crashed, hung or gave no answer."""


class OutOfTimeError(Exception):
    """The time for all runs together is spent, which says nothing about this one."""


class Framework(msgspec.Struct):
    name: str
    version: str
    cuda_major: int
    cupti: str | None
    cupti_version: int | None


class Outcome(msgspec.Struct):
    """What the workload measured for itself, with no help from the recorder."""

    framework_kernels: int
    own_kernels: int
    laps_ns: list[int]


@dataclasses.dataclass
class Runner:
    python: str
    folder: Path
    deadline: float  # on time.monotonic()
    progress: Callable[[str], None]
    run_seconds: float = 90
    ran_out_of_time: bool = False

    def run(
        self, name: str, framework: Framework, plan: Plan, record: Sequence[str] | None = None
    ) -> Outcome:
        """`record` holds the options for `gpuprobe record`, or is None for no recorder."""
        arguments = {
            "framework": framework.name,
            "plan_fields": dataclasses.asdict(plan),
            "trace_file": str(self.folder / name / TORCH_TRACE),
        }
        prefix = []
        if record is not None:
            output = ["-o", str(self.folder / name / RECORDING)]
            prefix = [sys.executable, "-m", "gpuprobe", "record", *record, *output, "--"]
        # torch loads CUPTI, and the recorder must find that copy by itself. CuPy loads none.
        needs_cupti = framework.name != "torch" and framework.cupti
        variables = {"GPUPROBE_CUPTI_LIBRARY": str(framework.cupti)} if needs_cupti else {}
        return self.ask(name, "run", arguments, Outcome, prefix, variables)

    def ask(
        self,
        name: str,
        task: str,
        arguments: Mapping[str, Any],
        answer_type: type[T],
        prefix: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
    ) -> T:
        if time.monotonic() >= self.deadline:
            raise self._out_of_time()
        self.progress(name)
        folder = self.folder / name
        folder.mkdir(parents=True)
        job, answer = folder / "job.json", folder / _ANSWER
        orders = {"task": task, "arguments": arguments, "seconds": self.run_seconds}
        job.write_text(json.dumps(orders | {"answer": str(answer)}))
        command = [*prefix, self.python, entry.__file__, str(job)]
        self._execute(command, {**unrecorded_environment(), **(variables or {})}, folder / _LOG)
        return read_answer(folder, answer_type)

    def _out_of_time(self) -> OutOfTimeError:
        self.ran_out_of_time = True
        return OutOfTimeError("the time ran out; raise --timeout")

    def _execute(self, command: list[str], environment: dict[str, str], log: Path) -> None:
        seconds = min(self.run_seconds, self.deadline - time.monotonic())
        with log.open("wb") as output:
            try:
                process = subprocess.Popen(
                    command,
                    env=environment,
                    # From a checkout, `-m gpuprobe` would import that and not what is installed.
                    cwd=log.parent,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            except OSError as error:
                raise RunError(f"cannot run {command[0]}: {error.strerror}") from error
        try:
            code = process.wait(seconds)
        except subprocess.TimeoutExpired:
            if seconds < self.run_seconds:
                raise self._out_of_time() from None
            raise RunError(f"it did not end within {seconds:g} s (see {log})") from None
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                # A process that is stuck in the driver does not die even of this.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
        if code:
            ending = f"signal {-code} ended it" if code < 0 else f"it exited with {code}"
            raise RunError(f"{ending}{_python_error(log)} (see {log})")


def unrecorded_environment() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if k not in _RECORDER_VARIABLES}


def read_answer(folder: Path, answer_type: type[T]) -> T:
    try:
        return msgspec.json.decode((folder / _ANSWER).read_bytes(), type=answer_type)
    except (OSError, msgspec.DecodeError) as error:
        raise RunError(f"it gave no answer (see {folder / _LOG})") from error


def _python_error(log: Path) -> str:
    """The line that ends the last traceback. `record` writes its verdict after that."""
    _, found, rest = log.read_text(errors="replace").rpartition("Traceback (most recent call")
    unindented = [line for line in rest.splitlines()[1:] if line[:1].strip()]
    return f": {unindented[0][:300]}" if found and unindented else ""
