"""Attaches the recorder to bare_cupti.cpp, in a process that has the recording environment."""

import ctypes
import os


def build(folder):
    """Returns the variable that makes the recorder use it."""
    from tests.standin.build import compile_library

    library = compile_library("bare_cupti.cpp", folder / "libcuda.so.1", "-O2")
    return {"GPUPROBE_CUPTI_LIBRARY": str(library)}


def attach():
    cupti = ctypes.CDLL(os.environ["GPUPROBE_CUPTI_LIBRARY"])
    cupti.bare_launch.argtypes = [ctypes.c_int64, ctypes.c_bool]
    cupti.bare_deliver_buffer.restype = ctypes.c_double
    ctypes.CDLL(os.environ["CUDA_INJECTION64_PATH"]).InitializeInjection()
    return cupti
