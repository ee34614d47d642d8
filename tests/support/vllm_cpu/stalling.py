"""Stops each worker of a recorded server during a request, and asks `gpuprobe status`."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

from gpuprobe.live.recording.run import RecordedRun
from tests.support.real_servers import ask


def assert_idle_is_ready(*target):
    # Only one rank answers, so another may still be in its last step.
    assert any(ask("status", *target)[1]["phase"] == "ready" for _ in range(20))
    exit_code, status = ask("status", *target, "--stall-after", 0.5)
    assert (exit_code, status["phase"], status["alive"]) == (0, "ready", True), status


def stop_each_rank(folder, request):
    assert_idle_is_ready(folder)
    run = RecordedRun(folder)
    for rank in range(len(run.poll().ranks)):
        worker = run.poll().ranks[rank]
        under_way = worker.steps_begun + 2
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(request, rank)
            while run.poll().ranks[rank].steps_begun < under_way and not answer.done():
                time.sleep(0.002)
            os.kill(worker.pid, signal.SIGSTOP)
            try:
                exit_code, status = ask("status", folder, "--stall-after", 0.5)
                assert not answer.done(), "the request was over before the rank was stopped"
            finally:
                os.kill(worker.pid, signal.SIGCONT)
            answer.result()
        found = exit_code, status["phase"], status["lagging_ranks"], status["causes"][0]["id"]
        assert found == (4, "stalled", [rank], "stopped-process"), status
    assert_idle_is_ready(folder)
