"""Small traces in the JSON of torch.profiler."""

import json

from tests.support.timelines import ALLREDUCE, DECODE


def event(category, name, start, duration, pid=40, **arguments):
    fields = {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": pid}
    return fields | {"ts": start, "dur": duration, "args": arguments}


def torch_trace(rank=0, ranks=1, waits=0, base=0, extra=(), label=DECODE):
    pid, shift = 40 + rank, -base / 1000
    events = [
        event("user_annotation", label, shift + 10, 5, pid),
        event("cuda_runtime", "cudaGraphLaunch", shift + 11, 2, pid, correlation=1),
        event("kernel", ALLREDUCE, shift + 80 - waits, 20.5 + waits, rank, correlation=1, device=0),
        *extra,
    ]
    distributed = {"rank": rank, "world_size": ranks}
    head = {"schemaVersion": 1, "distributedInfo": distributed, "baseTimeNanoseconds": base}
    return json.dumps(head | {"traceEvents": events}).encode()
