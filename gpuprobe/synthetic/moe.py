"""A mixture of experts in decode: tensor-parallel replicas inside one expert-parallel group.

The ranks are run forward one kernel at a time. The answers are the transfer times that were put
in, and how long each rank stood before its peers came. Nothing here shares code with the analysis.
"""

import json
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gpuprobe.readers.nsys.export import SYNTHETIC_KEY
from gpuprobe.synthetic.schedule import ALLREDUCE, KERNEL_NAMES, US

# Each kernel of a layer, its time, and the group that meets at it.
_LAYER = (
    ("synthetic_rms_norm_kernel", 4 * US, None),
    ("synthetic_attention_kernel", 120 * US, None),
    (KERNEL_NAMES[ALLREDUCE], 15 * US, "tp"),
    ("synthetic_topk_softmax_kernel", 6 * US, None),
    ("void synthetic::moeA2ADispatchKernel<8>(void*)", 40 * US, "ep"),
    ("synthetic_fused_moe_kernel", 150 * US, None),
    ("void synthetic::moeA2ACombineKernel<8>(void*)", 50 * US, "ep"),
)
_LABEL = "execute_context_0(0)_generation_4(4)"
_FIRST_PID = 1000
_BETWEEN_STEPS_NS, _LAUNCH_NS = 200 * US, 20 * US
_SPREAD = 0.03


@dataclass(frozen=True)
class MoeScenario:
    ranks: int = 8
    tensor_parallel: int = 2
    steps: int = 12
    layers: int = 6
    late_ranks: tuple[int, ...] = (5,)
    late_in: str = "kernel"  # their compute kernels with this in the name take longer
    slowdown: float = 1.4
    seed: int = 0

    def peers(self, rank: int, group: str) -> range:
        size = self.tensor_parallel if group == "tp" else self.ranks
        return range(rank - rank % size, rank - rank % size + size)


class Kernel(NamedTuple):
    name: str
    start: int
    end: int
    group: str | None


class MoeStep(NamedTuple):
    """One rank's. It launches one graph as it begins."""

    begins: int
    kernels: list[Kernel]
    # By group: `transfer_ns`, `wait_ns`, `collectives` and `last`.
    answers: dict[str, Counter[str]]


@dataclass(frozen=True)
class MoeRun:
    scenario: MoeScenario
    steps: dict[int, list[MoeStep]] = field(default_factory=lambda: defaultdict(list))  # by rank


def build_moe_run(scenario: MoeScenario) -> MoeRun:
    run, ranks, chance = MoeRun(scenario), range(scenario.ranks), random.Random(scenario.seed)

    def about(mean: float) -> int:
        return round(mean * chance.uniform(1 - _SPREAD, 1 + _SPREAD))

    free = [1000 * US] * scenario.ranks
    for _ in range(scenario.steps):
        steps = [MoeStep(at + about(_BETWEEN_STEPS_NS), [], defaultdict(Counter)) for at in free]
        free = [step.begins + _LAUNCH_NS for step in steps]
        for name, mean, group in _LAYER * scenario.layers:
            arrives = list(free)
            if group is None:
                for rank in ranks:
                    is_slow = rank in scenario.late_ranks and scenario.late_in in name
                    free[rank] += about(mean * (scenario.slowdown if is_slow else 1))
            else:
                for peers in dict.fromkeys(scenario.peers(rank, group) for rank in ranks):
                    times, transfer = [arrives[rank] for rank in peers], about(mean)
                    for rank in peers:
                        wait = max(times) - arrives[rank]
                        free[rank] += wait + transfer
                        steps[rank].answers[group].update(
                            transfer_ns=transfer,
                            wait_ns=wait,
                            collectives=1,
                            last=int(not wait and times.count(max(times)) == 1),
                        )
            for rank in ranks:
                steps[rank].kernels.append(Kernel(name, arrives[rank], free[rank], group))
        for rank in ranks:
            run.steps[rank].append(steps[rank])
    return run


def write_torch_traces(run: MoeRun, folder: Path, named: tuple[str, ...] = ("tp", "ep")) -> None:
    """A file for each rank. The kernels of the `named` groups have the profiler's arguments."""
    for rank, steps in run.steps.items():
        pid, events = _FIRST_PID + rank, []
        for number, step in enumerate(steps, 1):
            call = step.begins + US, step.begins + _LAUNCH_NS
            events.append(_event("user_annotation", _LABEL, pid, step.begins, call[1], {}))
            ids: dict[str, Any] = {"correlation": number}
            events.append(_event("cuda_runtime", "cudaGraphLaunch", pid, *call, ids))
            for name, start, end, group in step.kernels:
                arguments = ids | {"device": rank, "stream": 7}
                if group and group in named:
                    peers = list(run.scenario.peers(rank, group))
                    arguments |= {
                        "Group size": len(peers),
                        "Process Group Description": group,
                        "Process Group Ranks": str(peers),
                    }
                events.append(_event("kernel", name, rank, start, end, arguments))
        trace = {
            "schemaVersion": 1,
            "distributedInfo": {"rank": rank, "world_size": run.scenario.ranks},
            SYNTHETIC_KEY: True,
            "traceEvents": events,
        }
        path = folder / f"synthetic-rank{rank}.pt.trace.json"
        path.write_text(json.dumps(trace), encoding="utf-8")


def _event(
    category: str, name: str, pid: int, start: int, end: int, arguments: dict[str, Any]
) -> dict[str, Any]:
    times = {"ts": start / US, "dur": (end - start) / US}
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": pid,
        "tid": pid,
        **times,
        "args": arguments,
    }
