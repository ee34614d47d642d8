"""Plays a torch profiler trace's calls and GPU records through the stand-in, on its own clock.

Arguments: the trace, and `ranges` or `hooks` for how its steps are marked. The trace is parsed
here, and not by gpuprobe's reader, whose answers the recording is compared with.
"""

import gzip
import json
import re
import sys
from collections import defaultdict
from decimal import Decimal

from gpuprobe.engines.native import recorder
from tests.standin.gpu import Gpu


def span(event):
    return int(event["ts"] * 1000), int((event["ts"] + event["dur"]) * 1000)


def submit(gpu, operation, **times):
    if operation["cat"] == "kernel":
        gpu.kernel(operation["name"], **times)
    else:
        gpu.memory(operation["cat"] == "gpu_memset", **times)


def shape(operations):
    return tuple((operation["cat"], operation["name"]) for operation in operations)


def begin_hook_step(gpu, label):
    # The hooks' step holds the sampler too, so it lasts until just before the next.
    gpu.advance(-1)
    recorder().end_step()
    gpu.advance(1)
    new, cached = map(int, re.findall(r"\d+", label))
    kind = ("empty", "decode", "prefill", "mixed")[2 * bool(new) + bool(cached)]
    recorder().begin_step(kind, new + cached, None, bool(cached))


def main(path, marking):
    with gzip.open(path) as file:
        events = json.load(file, parse_float=Decimal)["traceEvents"]
    ran = defaultdict(list)
    for event in events:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            ran[event["args"]["correlation"]].append(event)
    calls = [
        (event, ran[event["args"]["correlation"]])
        for event in events
        if event.get("cat") in ("cuda_runtime", "cuda_driver")
        and event["args"]["correlation"] in ran
    ]
    labels = [event for event in events if event.get("cat") == "user_annotation"]

    # The trace begins after capture, so capture each graph as its replays show it.
    gpu = Gpu(start=min(span(label)[0] for label in labels) - 10**9)
    graphs = {}
    for call, operations in calls:
        if "Graph" in call["name"] and shape(operations) not in graphs:
            gpu.begin_capture()
            for operation in operations:
                submit(gpu, operation)
            graphs[shape(operations)] = gpu.end_capture()

    timeline = [(span(call)[0], "call", (call, operations)) for call, operations in calls]
    timeline += [(span(label)[0], "begin", label["name"]) for label in labels]
    timeline += [(span(label)[1], "end", None) for label in labels]
    for time, what, detail in sorted(timeline, key=lambda entry: entry[0]):
        gpu.set_time(time)
        if what == "begin" and marking == "hooks":
            begin_hook_step(gpu, detail)
        elif what == "begin":
            gpu.push(detail)
        elif what == "end":
            gpu.pop()
        else:
            call, operations = detail
            nodes = [(*span(operation), operation["args"]["stream"]) for operation in operations]
            if "Graph" in call["name"]:
                gpu.launch_graph(graphs[shape(operations)], span(call), nodes)
            else:
                submit(gpu, operations[0], call=span(call), ran=nodes[0][:2], stream=nodes[0][2])
    recorder().end_step()
    gpu.driver.standin_wait_for_gpu()


main(*sys.argv[1:])
