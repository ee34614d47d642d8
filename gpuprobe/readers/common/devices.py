"""A rank is one process on one GPU, so a process that used several is split."""

from collections.abc import Mapping
from dataclasses import replace

from gpuprobe.model.trace import OperationKind, Process, Trace
from gpuprobe.util.columns import UNKNOWN, Ints, at, distinct, find


def add_process(trace: Trace, process: Process, operation_devices: Ints) -> None:
    operations = process.operations
    computing = operation_devices[operations.kind != OperationKind.MEMORY]
    devices = distinct(computing if len(computing) else operation_devices).tolist()
    if not devices:
        trace.processes.append(process)
        return
    if len(distinct(operation_devices)) > len(devices):
        trace.caveats.append("Copies on a GPU where their process ran no kernel are left out.")
    if len(devices) == 1:
        operations = operations.take(operation_devices == devices[0])
        trace.processes.append(replace(process, device=devices[0], operations=operations))
        return

    call_devices = at(operation_devices, find(operations.correlation, process.calls.correlation))
    trace.caveats.append(
        "A process used several GPUs. Each is a rank, and launches that have no GPU record are "
        "counted on the first."
    )
    call_devices[call_devices == UNKNOWN] = devices[0]
    for device in devices:
        trace.processes.append(
            replace(
                process,
                device=device,
                rank=None,
                calls=process.calls.take(call_devices == device),
                operations=operations.take(operation_devices == device),
            )
        )


def name_gpus(trace: Trace, names: Mapping[int, str | None]) -> None:
    """A process that has only launches used one of them, which is enough if they are alike."""
    kinds = set(names.values())
    common = kinds.pop() if len(kinds) == 1 else None
    for process in trace.processes:
        own = None if process.device is None else names.get(process.device)
        process.gpu_name = process.gpu_name or own or (process.used_gpu and common) or None


def cuda_version(code: object) -> str | None:
    """From CUDA's own form, as 12080 for 12.8."""
    text = str(code)
    is_valid = text.isdecimal() and len(text) in (4, 5)
    return f"{int(text) // 1000}.{int(text) % 1000 // 10}" if is_valid else None
