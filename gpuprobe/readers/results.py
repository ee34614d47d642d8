"""Inputs that hold results and no trace: `accept`'s, and those of `vllm bench serve`."""

from pathlib import Path

from gpuprobe.acceptance.result import Acceptance


def read_result(path: Path) -> Acceptance | None:
    """Of a file, or of the folder that `accept` wrote. None if it is some other input."""
    return None
