"""What torch cannot tell, or cannot without harm, asked of NVIDIA's libraries themselves."""

import ctypes
import os

_UUID_BYTES = 96


def loaded_nccl_version() -> str | None:
    """torch gives the version that it was built with, whichever library was loaded."""
    try:
        nccl = ctypes.CDLL("libnccl.so.2", mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    code = ctypes.c_int()
    if nccl.ncclGetVersion(ctypes.byref(code)):
        return None
    return f"{code.value // 10_000}.{code.value // 100 % 100}.{code.value % 100}"


def free_bytes_by_nvml(uuid: str) -> int | None:
    """Unlike CUDA, NVML takes none of a GPU's memory to answer."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    count, gpu, own = ctypes.c_uint(), ctypes.c_void_p(), ctypes.create_string_buffer(_UUID_BYTES)
    if nvml.nvmlInitWithFlags(0) or nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)):
        return None
    for index in range(count.value):
        if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(gpu)):
            continue
        if not nvml.nvmlDeviceGetUUID(gpu, own, _UUID_BYTES) and own.value == uuid.encode():
            total_free_used = (ctypes.c_uint64 * 3)()
            failed = nvml.nvmlDeviceGetMemoryInfo(gpu, total_free_used)
            return None if failed else total_free_used[1]
    return None
