"""Advice spelled for the recorded engine and version. Each method gives words for a sentence."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuprobe.trace import Engine


@dataclass(frozen=True)
class Settings:
    """Each is None where the engine is not known. Those in backticks can be pasted."""

    engine: Engine

    def eager_flag(self) -> str | None:
        """The flag that turns graphs off."""
        return {"vllm": "`--enforce-eager`", "sglang": "`--disable-cuda-graph`"}.get(self._name)

    def full_decode_graphs(self) -> str | None:
        """Asks for one graph for each decode step."""
        return {
            "vllm": """`-cc '{"cudagraph_mode":"FULL_AND_PIECEWISE"}'`""",
            "sglang": "`--cuda-graph-backend-decode full`",
        }.get(self._name)

    def capture_up_to(self, tokens: int) -> str | None:
        return {
            "vllm": f"`--max-cudagraph-capture-size {tokens}`",
            "sglang": f"`--cuda-graph-max-bs-decode {self._requests(tokens)}`",
        }.get(self._name)

    def capture_sizes(self, tokens: Sequence[int]) -> str | None:
        requests = [self._requests(size) for size in tokens]
        return {
            "vllm": f"`--cudagraph-capture-sizes {' '.join(map(str, tokens))}`",
            "sglang": f"`--cuda-graph-bs-decode {' '.join(map(str, requests))}`",
        }.get(self._name)

    def admit_at_most(self, requests: int) -> str | None:
        return {
            "vllm": f"`--max-num-seqs {requests}`",
            "sglang": f"`--max-running-requests {requests}`",
        }.get(self._name)

    def overlap_scheduling(self) -> str | None:
        """A whole clause: how to let the scheduler work while the GPU does."""
        return {
            "vllm": "pass `--async-scheduling`",
            "sglang": "remove `--disable-overlap-schedule`",
        }.get(self._name)

    @property
    def _name(self) -> str:
        return self.engine.name or ""

    def _requests(self, tokens: int) -> int:
        return -(-tokens // (self.engine.tokens_per_request or 1))
