"""Run by path: PYTHON entry.py JOB.json. The answer goes to the file that the job names."""

import importlib.util
import json
import signal
import sys
from pathlib import Path


def _import_this_gpuprobe() -> None:
    """Putting its parent on sys.path would bring along another environment's packages."""
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    spec = importlib.util.spec_from_file_location("gpuprobe", here.parent.parent / "__init__.py")
    assert spec and spec.loader
    sys.modules["gpuprobe"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["gpuprobe"])


def main(job_file: str) -> None:
    job = json.loads(Path(job_file).read_text())
    # Under nsys this has a session of its own, where the runner's kill does not reach it.
    signal.alarm(int(job["seconds"]) + 1)
    _import_this_gpuprobe()
    from gpuprobe.hardware.workload import probe, program

    tasks = {"gpu": probe.describe_gpu, "framework": probe.try_framework, "run": program.run}
    tasks["recorder"] = probe.try_recorder
    answer = tasks[job["task"]](**job["arguments"])  # type: ignore[operator]
    Path(job["answer"]).write_text(json.dumps(answer))


if __name__ == "__main__":
    main(sys.argv[1])
