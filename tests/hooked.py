"""Helpers for tests of what the hooks time."""

from gpuprobe.readers.facts import merge_facts
from gpuprobe.readers.recording_file import RecordingFile
from gpuprobe.record.format import TEXT_FACTS

# The stand-in GPU has a clock of its own, which the recorder follows. This puts the hooks on it.
ON_GPU_CLOCK = """
import time
time.time_ns = time.monotonic_ns = lambda: gpu.time
"""


def facts_in(folder):
    """Of each process."""
    files = map(RecordingFile, folder.glob("processes/*.gprec"))
    return [merge_facts(file.texts()[TEXT_FACTS].values())[0] for file in files]
