"""A GPU for the self-test's own workload: imitations of torch and CuPy, on top of the stand-in."""

import shlex
import sys
from pathlib import Path

from tests.standin.build import compile_program

HERE = Path(__file__).parent


def build_interpreter(standin, folder):
    """Writes `python`, which has the imitations, and neither gpuprobe nor any other package."""
    linked = [standin / "libcuda.so.1", standin / "libcupti.so.13", f"-Wl,-rpath,{standin}"]
    library = folder / "libimitation.so"
    compile_program(HERE / "gpu.cpp", library, "-shared", "-fPIC", *linked)
    (folder / "toolkit/lib64").mkdir(parents=True)
    (folder / "toolkit/lib64/libnvrtc.so.13").symlink_to(library)
    command = shlex.join([sys.executable, "-S", str(HERE / "interpreter.py"), str(library)])
    toolkit = shlex.quote(str(folder / "toolkit"))
    (folder / "python").write_text(f'#!/bin/sh\nCUDA_HOME={toolkit} exec {command} "$@"\n')
    (folder / "python").chmod(0o755)
