"""What a user may ask for, checked before any input is read. It imports nothing heavy."""

import math
import re
from typing import NamedTuple

from gpuprobe.errors import GpuprobeError
from gpuprobe.vocabulary import StepKind
from gpuprobe.words import ranks_text

KINDS = tuple(kind.label for kind in (*list(StepKind)[1:], StepKind.UNKNOWN))


class Indexes(NamedTuple):
    first: int
    last: int | None  # included; None for the end of the input

    @classmethod
    def parse(cls, text: str) -> "Indexes":
        match = re.fullmatch(r"([0-9]{1,18})(-([0-9]{1,18})?)?", text)
        if not match:
            raise GpuprobeError(
                f"--index {text}: give one step, as 100, or a range with both ends included, "
                "as 100-199 or 100-"
            )
        first = int(match[1])
        last = int(match[3]) if match[3] else None if match[2] else first
        if last is not None and last < first:
            raise GpuprobeError(f"--index {text}: it ends before it begins; write {last}-{first}")
        return cls(first, last)

    def __str__(self) -> str:
        if self.last is None:
            return f"{self.first} onwards"
        return str(self.first) if self.first == self.last else f"{self.first}-{self.last}"


class Choice(NamedTuple):
    """A part of the input. What is left empty chooses all."""

    ranks: tuple[int, ...] = ()
    kinds: tuple[str, ...] = ()
    indexes: Indexes | None = None

    @property
    def narrows_steps(self) -> bool:
        return bool(self.kinds or self.indexes)

    def __str__(self) -> str:
        """For example "decode steps with index 100-199 on rank 0"."""
        words = [" and ".join(self.kinds), "steps"]
        words += [f"with index {self.indexes}"] if self.indexes else []
        words += [f"on {ranks_text(self.ranks)}"] if self.ranks else []
        return " ".join(words).strip()


def checked_kinds(kinds: list[str]) -> tuple[str, ...]:
    for kind in kinds:
        if str(kind).lower() not in KINDS:
            raise GpuprobeError(
                f"--kind {kind}: not a kind of step; choose from {', '.join(KINDS)}"
            )
    return tuple(dict.fromkeys(kind.lower() for kind in kinds))


def checked_target(target: float | None) -> float | None:
    if target is not None and not 0 < target < math.inf:
        raise GpuprobeError(f"--target {target:g}: give tokens a second for one request, as 100")
    return target


def compile_step(step: str | None) -> re.Pattern[str] | None:
    if step == "":
        raise GpuprobeError("--step is empty; give the start of a range's name")
    try:
        return None if step is None else re.compile(step)
    except re.error as error:
        raise GpuprobeError(
            f"--step {step}: not a regular expression ({error}); put \\ before [, ( and the like"
        ) from error
