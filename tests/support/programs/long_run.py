"""Records long_run.cpp: two synthetic ranks that slow down, and later lose their graph."""

import os
import subprocess
from contextlib import suppress

from gpuprobe.record.environment import Options, recording_environment
from gpuprobe.record.open_folder import create_or_join

STEPS, SLOW_FROM, EAGER_FROM = 90_000, 25_000, 50_000
SMALL = 1 << 20
START_NS = 1_790_000_000 * 10**9


def folder_bytes(folder):
    total = 0
    for file in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += file.stat().st_size * file.is_file()
    return total


def serve(program, folder, max_size, steps=STEPS, start=START_NS):
    """As under `gpuprobe env`, with no launcher. Returns the largest size that a SMALL one had."""
    options = Options("sampled", None, max_size)
    create_or_join(folder, options)
    variables = recording_environment(os.environ, folder, options)
    arguments = [2, steps, start, EAGER_FROM, SLOW_FROM]
    ranks = [
        subprocess.Popen([program, *map(str, [rank, *arguments])], env=variables) for rank in (0, 1)
    ]
    sizes = [0]
    while max_size == SMALL and any(rank.poll() is None for rank in ranks):
        sizes.append(folder_bytes(folder))
    assert [rank.wait() for rank in ranks] == [0, 0]
    return max(sizes)
