"""Calls straight to the CUDA driver, as Triton and NCCL make them."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p

_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76


class DriverError(RuntimeError):
    pass


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid_and_block", c_uint * 6),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class Driver:
    """For the first visible GPU. Raises OSError if there is no driver."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._call("cuInit", 0)
        self._device = self._integer("cuDeviceGet", 0)

    def _call(self, name: str, *arguments: object) -> None:
        if result := getattr(self._library, name)(*arguments):
            error = c_char_p()
            self._library.cuGetErrorName(result, byref(error))
            raise DriverError(f"{name} returned {result} ({(error.value or b'unnamed').decode()})")

    def _integer(self, name: str, *arguments: int) -> int:
        value = c_int()
        self._call(name, byref(value), *arguments)
        return value.value

    def cuda_version(self) -> str:
        version = self._integer("cuDriverGetVersion")
        return f"{version // 1000}.{version % 1000 // 10}"

    def device_name(self) -> str:
        name = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", name, len(name), self._device)
        return name.value.decode(errors="replace")

    def architecture(self) -> int:
        """90 for sm_90."""
        major = self._integer("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MAJOR, self._device)
        minor = self._integer("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MINOR, self._device)
        return 10 * major + minor

    def load_module(self, image: bytes) -> c_void_p:
        """Into the thread's context, which the framework has made current."""
        module = c_void_p()
        self._call("cuModuleLoadData", byref(module), image)
        return module

    def launcher(
        self, call: str, module: c_void_p, kernel: str, stream: int, *arguments: int
    ) -> Callable[[], None]:
        """A function that launches one thread of the kernel. Its arguments are 64 bits wide."""
        function = c_void_p()
        self._call("cuModuleGetFunction", byref(function), module, kernel.encode())
        # An array of pointers keeps alive what they point to.
        pointers = [ctypes.pointer(c_uint64(value)) for value in arguments]
        parameters = (POINTER(c_uint64) * len(pointers))(*pointers)
        sizes = (1,) * 6
        passed: tuple[object, ...]
        if call.startswith("cuLaunchKernelEx"):
            passed = (byref(_LaunchConfig(sizes, 0, stream)), function, parameters, None)
        elif call.startswith("cuLaunchCooperativeKernel"):
            passed = (function, *sizes, 0, c_void_p(stream), parameters)
        else:
            passed = (function, *sizes, 0, c_void_p(stream), parameters, None)
        return lambda: self._call(call, *passed)

    def clear(self, address: int, size: int, stream: int) -> None:
        self._call(
            "cuMemsetD8Async", c_uint64(address), c_ubyte(0), c_size_t(size), c_void_p(stream)
        )
