"""Small traces in the JSON of torch.profiler."""

import gzip
import json

import numpy as np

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


def with_slower_kernels(source, target, is_slowed, factor):
    """A copy of a real trace, in which all that follows a slowed kernel comes so much later."""
    document = json.loads(gzip.decompress(source.read_bytes()))
    events = [one for one in document["traceEvents"] if "ts" in one]
    slowed = [one for one in events if one.get("cat") == "kernel" and is_slowed(one["name"])]
    ends, added = np.array(sorted((k["ts"] + k["dur"], k["dur"] * (factor - 1)) for k in slowed)).T
    delays = np.append(0, np.cumsum(added))
    for one in events:
        times = one["ts"], one["ts"] + one.get("dur", 0)
        start, end = times + delays[np.searchsorted(ends, times, "right")]
        one |= {"ts": start} | ({"dur": end - start} if "dur" in one else {})
    target.write_text(json.dumps(document))
    return target
