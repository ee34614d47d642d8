"""One rank's part: check the sums, warm up, time, and check them again."""

import time
from collections.abc import Callable
from datetime import timedelta
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist

from gpuprobe.hardware.allreduce.worker.devices import Batch, Cpu, Cuda

_BATCH_BYTES = 2 << 20
_ALIGNMENT = 512
# Few enough that the launch queue never fills, so the host's time is its own.
_BATCHES_IN_A_ROW = 10
_WARM_UP_BATCHES = 3
_MOST_SAMPLES, _SAMPLES_FOR_P99, _FEWEST_SAMPLES = 500, 100, 10
_EXACT_IN_BFLOAT16 = 256  # every whole number up to this one
_PERIOD = 251  # A prime, so that a chunk in the wrong place does not match.


class WrongSumError(Exception):
    pass


def addends(rank: int, ranks: int, salt: int) -> list[int]:
    """Every partial sum of these is exact in every type, whatever the order of adding."""
    if rank >= _EXACT_IN_BFLOAT16:
        return [0] * _PERIOD
    largest = max(_EXACT_IN_BFLOAT16 // ranks, 1)
    return [1 + (place + salt) * (rank + 1) % _PERIOD % largest for place in range(_PERIOD)]


class Rank:
    def __init__(
        self, job: dict[str, Any], rank: int, device: int, store: Any, tell: Callable[[str], None]
    ) -> None:
        self.job, self.rank, self.ranks, self.tell = job, rank, job["world_size"], tell
        self.store, self.checks = store, 0
        tell("joining the other ranks")
        torch.set_num_threads(1)
        self.device = Cuda(device) if job["backend"] == "nccl" else Cpu()
        dist.init_process_group(
            job["backend"],
            store=dist.PrefixStore("group", store),
            rank=rank,
            world_size=self.ranks,
            # Beyond the launcher's limit, so that a hang is ended there and known for one.
            timeout=timedelta(seconds=job["seconds"] + 60),
        )
        room = max(*job["sizes"], _BATCH_BYTES) + self.device.most_calls * _ALIGNMENT
        self.dtype = getattr(torch, job["dtype"])
        self.memory = torch.zeros(
            room // self.dtype.itemsize, dtype=self.dtype, device=self.device.name
        )

    def measure_all(self) -> list[dict[str, Any]]:
        self.tell("in the first allreduce, where the ranks connect")
        dist.all_reduce(self.memory[:1])
        self.device.finish()
        measured = [row for size in self.job["sizes"] for row in self._measure(size)]
        # A rank that left early would take its buffers from under the others.
        self.tell("waiting for the other ranks to finish")
        self.store.set(f"done/{self.rank}", "")
        self.store.wait([f"done/{rank}" for rank in range(self.ranks)])
        return measured

    def _measure(self, size: int) -> list[dict[str, Any]]:
        """Each call of a batch has its own buffer, so one batch shows every call's sum."""
        calls = min(max(_BATCH_BYTES // size, 1), self.device.most_calls)
        stride = -(-size // _ALIGNMENT) * _ALIGNMENT // self.dtype.itemsize
        block = self.memory[: calls * stride].view(calls, stride)[:, : size // self.dtype.itemsize]
        buffers = block.unbind()

        def eager() -> None:
            for buffer in buffers:
                dist.all_reduce(buffer)

        rows = [{"mode": "eager"} | self._time(f"{size:,} bytes, eager", eager, block)]
        if self.job["graphs"] and isinstance(self.device, Cuda):
            self.tell(f"capturing a graph of {size:,} bytes")
            replay = self.device.capture(eager)
            rows += [{"mode": "graph"} | self._time(f"{size:,} bytes, in a graph", replay, block)]
        return [row | {"bytes": size, "calls": calls} for row in rows]

    def _time(self, name: str, batch: Batch, block: Any) -> dict[str, Any]:
        stage, calls = f"at {name}", len(block)
        self.tell(stage)
        self._check(batch, block)
        # Summed in place again and again, any other value would overflow.
        block.zero_()
        warm_up, _ = self._in_a_row(batch, _WARM_UP_BATCHES)
        wanted = self._agree_on_samples(name, sorted(warm_up)[len(warm_up) // 2])
        samples: list[float] = []
        host: list[float] = []
        while len(samples) < wanted:
            self.tell(stage)
            times, host_ns = self._in_a_row(batch, min(_BATCHES_IN_A_ROW, wanted - len(samples)))
            samples += (ns / calls for ns in times)
            host.append(host_ns / calls)
        self._compare(block, torch.zeros_like(block))
        self._check(batch, block)
        return {"samples_ns": samples, "host_ns": sorted(host)[len(host) // 2]}

    def _in_a_row(self, batch: Batch, count: int) -> tuple[list[float], float]:
        """The device's time for each batch, and the host's for issuing one."""
        batch()  # Untimed: it absorbs the wait for the last rank, and the host gets ahead.
        began, marks = time.perf_counter_ns(), [self.device.mark()]
        for _ in range(count):
            batch()
            marks.append(self.device.mark())
        host_ns = (time.perf_counter_ns() - began) / count
        self.device.finish()
        return [self.device.between(*pair) for pair in pairwise(marks)], host_ns

    def _agree_on_samples(self, name: str, batch_ns: float) -> int:
        """Through the store, and not by the allreduce that is under test."""
        if self.rank == 0:
            fit = int(self.job["duration"] * 1e9 / max(batch_ns, 1))
            fewest = _SAMPLES_FOR_P99 if 3 * fit >= _SAMPLES_FOR_P99 else _FEWEST_SAMPLES
            self.store.set(name, str(min(max(fit, fewest), _MOST_SAMPLES)))
        return int(self.store.get(name))

    def _check(self, batch: Batch, block: Any) -> None:
        self.checks += 1  # New values each time, so that a stale result does not pass.
        every = [addends(rank, self.ranks, self.checks) for rank in range(self.ranks)]
        block.copy_(self._tiled(every[self.rank], block))
        batch()
        self._compare(block, self._tiled(list(map(sum, zip(*every, strict=True))), block))

    def _tiled(self, values: list[int], block: Any) -> Any:
        period = torch.tensor(values, dtype=self.dtype, device=self.device.name)
        return period.repeat(block.numel() // _PERIOD + 1)[: block.numel()].view(block.shape)

    def _compare(self, block: Any, expected: Any) -> None:
        self.device.finish()
        if not torch.equal(block, expected):
            found, due = block.cpu().flatten(), expected.cpu().flatten()
            wrong = (found != due).nonzero()
            first = int(wrong[0])
            raise WrongSumError(
                f"{len(wrong):,} of {len(due):,} values were wrong, the first "
                f"{float(found[first]):g} in place of {float(due[first]):g}"
            )
