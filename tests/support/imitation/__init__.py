"""A GPU for the self-test's own workload: imitations of torch and CuPy, on top of the stand-in."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def build_interpreter(standin, nvidia):
    """A Python that has the imitations, and neither gpuprobe nor any other package."""
    library, program = standin / "libimitation.so", standin / "imitation-python"
    if program.exists():
        return program
    compiler = [os.environ.get("CXX", "g++"), "-std=c++17", "-O1", "-Wall", "-Wextra", "-Werror"]
    compiler += ["-shared", "-fPIC", "-isystem", nvidia / "include", "-Wl,-rpath,$ORIGIN"]
    linked = [standin / "libcuda.so.1", standin / "libcupti.so.13"]
    subprocess.run([*compiler, HERE / "gpu.cpp", "-o", library, *linked], check=True)
    (standin / "toolkit/lib64").mkdir(parents=True)
    (standin / "toolkit/lib64/libnvrtc.so.13").symlink_to(library)
    command = shlex.join([sys.executable, "-S", str(HERE / "interpreter.py"), str(library)])
    toolkit = shlex.quote(str(standin / "toolkit"))
    program.write_text(f'#!/bin/sh\nCUDA_HOME={toolkit} exec {command} "$@"\n')
    program.chmod(0o755)
    return program
