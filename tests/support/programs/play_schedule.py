"""Plays a synthetic schedule through the stand-in, with a process for each rank.

Arguments: the Scenario as JSON. The ranks end by SIGKILL, as vLLM's workers do.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import gpuprobe
from gpuprobe.readers import read_inputs
from gpuprobe.synthetic.schedule import ALLREDUCE, KERNEL_NAMES, Scenario, build_schedule
from tests.standin.gpu import STREAM, Gpu

SIDE_STREAM = 21


def launch(gpu, scenario, kernel, **times):
    if kernel == ALLREDUCE:
        gpu.allreduce(scenario.allreduce_bytes, **times)
    else:
        gpu.kernel(KERNEL_NAMES[kernel], **times)


def capture(gpu, scenario, kernels):
    gpu.begin_capture(side_stream=SIDE_STREAM)
    for kernel in kernels:
        launch(gpu, scenario, kernel, stream=SIDE_STREAM if kernel == ALLREDUCE else STREAM)
    return gpu.end_capture()


def wait_for_periodic_flush(records, graphs):
    (own,) = Path(os.environ["GPUPROBE_RUN"]).glob(f"processes/{os.getpid()}-*.gprec")
    deadline = time.monotonic() + 30
    while True:
        (stored,) = read_inputs([own]).processes
        if len(stored.operations) >= records and len(stored.recording.graphs) >= graphs:
            return
        assert time.monotonic() < deadline, "records were never flushed"
        time.sleep(0.05)


def play_rank(scenario, rank):
    schedule = build_schedule(scenario)
    offset = 10**9  # leaves time for the capture
    launches = np.split(
        np.arange(len(schedule.kernel)), np.flatnonzero(schedule.first_of_launch)[1:]
    )
    gpu = Gpu()
    graphs = {
        rows[0]: capture(gpu, scenario, schedule.kernel[rows])
        for rows in launches
        if schedule.in_graph[rows[0]]
    }
    for step in range(scenario.steps):
        columns = (schedule.call_start, schedule.call_end, schedule.start, schedule.end)
        times = np.array([column[step, rank] + offset for column in columns]).T.tolist()
        gpu.set_time(schedule.marker_start[step, rank] + offset)
        with gpuprobe.step("decode", requests=scenario.requests):
            for rows in launches:
                call, ran = times[rows[0]][:2], times[rows[0]][2:]
                if rows[0] in graphs:
                    gpu.launch_graph(graphs[rows[0]], call, [(*times[i][2:], STREAM) for i in rows])
                else:
                    launch(gpu, scenario, schedule.kernel[rows[0]], call=call, ran=ran)
    gpu.driver.standin_wait_for_gpu()
    timed = {"full": scenario.steps, "sampled": min(scenario.steps, 21), "off": 0}
    records = timed[os.environ["GPUPROBE_TIMING"]] * len(schedule.kernel)
    wait_for_periodic_flush(records, len(graphs))
    os.kill(os.getpid(), signal.SIGKILL)


def main(argument):
    scenario = Scenario(**json.loads(argument))
    if "LOCAL_RANK" in os.environ:
        play_rank(scenario, int(os.environ["RANK"]))
    # Started in reverse, so that the order of pids does not give the ranks away.
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", __spec__.name, argument],
            env=os.environ
            | {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(scenario.ranks)},
        )
        for rank in reversed(range(scenario.ranks))
    ]
    sys.exit({worker.wait() for worker in workers} != {-signal.SIGKILL})


main(sys.argv[1])
