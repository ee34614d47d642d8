"""Compiles the stand-ins."""

import importlib.util
import os
import subprocess
from pathlib import Path

from gpuprobe.record.environment import LIBRARY

HERE = Path(__file__).resolve().parent


def nvidia_folder():
    """The folder of NVIDIA's header and library wheels."""
    folders = importlib.util.find_spec("nvidia").submodule_search_locations
    return next(p for f in folders if (p := Path(f, "cu13")).joinpath("include/cupti.h").exists())


def compile_program(source, output, *flags):
    compiler = [os.environ.get("CXX", "g++"), "-std=c++17", "-O1", "-Wall", "-Wextra", "-Werror"]
    compiler += ["-pthread", "-isystem", nvidia_folder() / "include"]
    subprocess.run([*compiler, source, "-o", output, *flags, "-ldl"], check=True)
    return output


def compile_library(name, output, *flags):
    shared = ["-shared", "-fPIC", f"-Wl,-soname,{output.name}"]
    return compile_program(HERE / name, output, *shared, *flags)


def build_standin(folder, *flags):
    cupti = compile_library("cupti.cpp", folder / "libcupti.so.13", *flags)
    compile_library("driver.cpp", folder / "libcuda.so.1", cupti, "-Wl,-rpath,$ORIGIN", *flags)
    return folder


def build_long_run(standin, folder):
    linked = [LIBRARY, standin / "libcuda.so.1", f"-Wl,-rpath,{standin}", "-O2"]
    source = HERE.parent / "support/programs/long_run.cpp"
    return compile_program(source, folder / "long_run", *linked)
