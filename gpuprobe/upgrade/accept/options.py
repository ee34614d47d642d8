"""What the user asked of an acceptance run. The command line imports this, so it stays light."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpuprobe.model.step_fields import DEFAULT_MIN_SHARE

if TYPE_CHECKING:
    from gpuprobe.analysis.requirement import Requirement
    from gpuprobe.upgrade.accept.questions import Question
    from gpuprobe.upgrade.results.result import Answer

WORKLOADS = ("single", "batch", "mixed")


@dataclass(frozen=True)
class Options:
    workloads: tuple[str, ...] = WORKLOADS
    repeats: int = 3
    # With the decoding requests beside it, a prompt still fits vLLM's default graphs of 512.
    input_tokens: int = 256
    output_tokens: int = 128
    concurrency: int = 16
    rate: float | None = None
    seed: int = 0
    model: str | None = None
    questions: "tuple[Question, ...] | None" = None  # in place of the built-in ones
    baseline: "tuple[Answer, ...] | None" = None
    long_context: bool = False
    requirements: "tuple[Requirement, ...]" = ()
    min_share: float = DEFAULT_MIN_SHARE
    request_timeout: float = 300
