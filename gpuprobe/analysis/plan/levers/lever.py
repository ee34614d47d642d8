"""What a lever offers for a step."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpuprobe.analysis.plan.result import LeftOut, PlannedChange
from gpuprobe.analysis.plan.run import Run
from gpuprobe.analysis.plan.step import Step


class Option(NamedTuple):
    id: str
    change: str
    after: Step
    assumes: str
    advice: str | None = None
    operators: tuple[str, ...] = ()
    weight_bits: int | None = None
    tensor_parallel: int | None = None

    def planned(self, before: Step) -> PlannedChange:
        return PlannedChange(
            id=self.id,
            change=self.change,
            saves_ns=before.ns - self.after.ns,
            step_ns=self.after.ns,
            tokens_per_second=self.after.rate,
            assumes=self.assumes,
            advice=self.advice,
            operators=list(self.operators),
            floor_ns=self.after.floor,
            weight_bits=self.weight_bits,
            tensor_parallel=self.tensor_parallel,
        )


Offers = Iterator[Option | LeftOut]
Lever = Callable[[Run, Step], Offers]


def sentences(*parts: str | None) -> str:
    return " ".join(filter(None, parts))
