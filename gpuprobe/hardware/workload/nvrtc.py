"""Compiles kernels.cu with the NVRTC that torch or CuPy brings, since users lack nvcc."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

SOURCE = Path(__file__).with_name("kernels.cu")


class Nvrtc:
    def __init__(self, path: str) -> None:
        # NVRTC opens this by name, and a wheel's folder is on no search path.
        for builtins in Path(path).parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))
        self._library = ctypes.CDLL(path)

    def _call(self, name: str, *arguments: object) -> None:
        if result := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name} returned {result}")

    def _architectures(self) -> list[int]:
        count = c_int()
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        architectures = (c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", architectures)
        return list(architectures)

    def _output(self, program: c_void_p, kind: str) -> bytes:
        size = c_size_t()
        self._call(f"nvrtcGet{kind}Size", program, byref(size))
        output = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{kind}", program, output)
        return output.raw

    def compile(self, architecture: int, source: Path = SOURCE) -> bytes:
        """Machine code, or PTX for the driver to finish if the GPU is newer than this NVRTC."""
        usable = [known for known in self._architectures() if known <= architecture]
        if not usable:
            raise RuntimeError(f"this NVRTC no longer compiles for sm_{architecture}")
        native = architecture in usable
        option = f"--gpu-architecture={'sm' if native else 'compute'}_{max(usable)}"
        program = c_void_p()
        text, name = source.read_bytes(), source.name.encode()
        self._call("nvrtcCreateProgram", byref(program), text, name, 0, None, None)
        try:
            if self._library.nvrtcCompileProgram(program, 1, (c_char_p * 1)(option.encode())):
                log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise RuntimeError(f"NVRTC did not compile {source.name}: {' '.join(log.split())}")
            return self._output(program, "CUBIN" if native else "PTX")
        finally:
            self._call("nvrtcDestroyProgram", byref(program))
