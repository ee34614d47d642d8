"""A rank is one process on one GPU, so a process that used several is split."""

from dataclasses import replace

from gpuprobe.columns import UNKNOWN, Ints, at, distinct, find
from gpuprobe.trace import OperationKind, Process, Trace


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
