"""Sends one pass over a workload."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from gpuprobe.upgrade.accept.client import Client, Endpoint, RequestError
from gpuprobe.upgrade.accept.workloads import arrival_times
from gpuprobe.upgrade.results.latency import Latency, Timed, measure
from gpuprobe.upgrade.results.result import Load


@dataclass
class Pass:
    requests: list[Timed] = field(default_factory=list)
    errors: list[RequestError] = field(default_factory=list)
    duration_s: float = 0
    client_cpu_s: float = 0  # Replies wait while we work, and that wait is in their times.


def pooled(passes: Sequence[Pass]) -> Latency:
    return measure(
        [request for one in passes for request in one.requests],
        sum(len(one.errors) for one in passes),
        sum(one.duration_s for one in passes),
    )


async def send_pass(
    endpoint: Endpoint, model: str, load: Load, prompts: Sequence[list[int]]
) -> Pass:
    """After a failure no further request is begun."""
    result, waiting = Pass(), zip(prompts, arrival_times(load), strict=True)
    clients = [Client(endpoint) for _ in range(load.concurrency or len(prompts))]
    may_begin = [asyncio.Event() for _ in range(len(clients) + 1)]
    for event in may_begin[: 1 if load.stagger_tokens else None]:
        event.set()
    body = {
        "model": model,
        "max_tokens": load.output_tokens,
        "temperature": 0,
        "repetition_penalty": 1.0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }

    def release(lane: int, chunks: int) -> None:
        if chunks == load.stagger_tokens:
            may_begin[lane].set()

    async def run_lane(lane: int) -> None:
        await may_begin[lane].wait()
        on_chunk = partial(release, lane + 1)
        async with clients[lane] as client:
            for prompt, due in waiting:
                if (early := began + due - time.perf_counter()) > 0 and not result.errors:
                    await asyncio.sleep(early)
                if result.errors:
                    break
                try:
                    result.requests.append(await client.stream(body | {"prompt": prompt}, on_chunk))
                except RequestError as error:
                    result.errors.append(error)
                result.duration_s = time.perf_counter() - began
                may_begin[lane + 1].set()
        may_begin[lane + 1].set()

    began, cpu_before = time.perf_counter(), time.thread_time()
    await asyncio.gather(*map(run_lane, range(len(clients))))
    result.client_cpu_s = time.thread_time() - cpu_before
    return result
