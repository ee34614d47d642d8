"""Advice spelled for the recorded engine and version. Each method gives words for a sentence."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpuprobe.model.engine import Engine

_ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
# Causes of a downgrade that show that the model has no piecewise graphs to give.
_NO_PIECES = ("compilation-mode", "no-piecewise", "attention-fusion", "encoder-decoder")
_VLLM_REQUEST_LIST = "decode_cudagraph_capture_request_sizes"
_VLLM_REQUEST_LIMIT = "max_decode_cudagraph_capture_requests"
_VLLM_BY_REQUESTS = (_VLLM_REQUEST_LIST, _VLLM_REQUEST_LIMIT)
_SGLANG_FLAGS_BY_PHASE = (0, 5, 14)


@dataclass(frozen=True)
class Settings:
    """Each is None where the engine is not known, or has no such setting to change.

    Those in backticks can be pasted. What the hooks saw of the settings outranks the version.
    """

    engine: Engine

    @property
    def engine_name(self) -> str:
        return _ENGINES.get(self._name, "The engine")

    def eager_flag(self) -> str | None:
        """The flag that turns graphs off."""
        if self._name != "sglang":
            return "`--enforce-eager`" if self._name == "vllm" else None
        removed = self._is_at_least(1, 0)
        if removed is None:  # Every release whose settings go by phase has the newer one.
            removed = (self.engine.capture_option or "").endswith("_decode")
        usual = "--disable-decode-cuda-graph" if removed else "--disable-cuda-graph"
        return f"`{self.engine.eager_flag or usual}`"

    def full_decode_graphs(self) -> str | None:
        """Asks for one graph for each decode step."""
        if self._name == "vllm":
            causes = {downgrade.cause for downgrade in self.engine.downgrades or ()}
            no_pieces = self.engine.piecewise_possible is False or causes.intersection(_NO_PIECES)
            return self.graph_mode("FULL_DECODE_ONLY" if no_pieces else "FULL_AND_PIECEWISE")
        # Before that, decode graphs are full or off.
        by_phase = self._name == "sglang" and self._sglang_suffix
        return "`--cuda-graph-backend-decode full`" if by_phase else None

    def graph_mode(self, mode: str) -> str | None:
        """One of vLLM's."""
        return f"""`-cc '{{"cudagraph_mode":"{mode}"}}'`""" if self._name == "vllm" else None

    def capture_up_to(self, tokens: int) -> str | None:
        """It may capture a little more, where the engine would otherwise stop short."""
        option, requests = self.engine.capture_option or "", self._requests(tokens)
        if option.endswith(("_sizes", "graph_bs", "graph_bs_decode")):
            # A list that was given outranks any limit, or conflicts with it.
            return self.capture_also(_doublings(max(self._listed, default=tokens), tokens))
        if self._name == "sglang":
            # 0.5.9 keeps only the sizes of its own grid.
            limit = requests if self._sglang_suffix else _on_grid(requests, 32)
            return f"`--cuda-graph-max-bs{self._sglang_suffix} {limit}`"
        if self._name != "vllm":
            return None
        if option == _VLLM_REQUEST_LIMIT:
            return f"`-cc.{option}={requests}`"
        if max(self.decode_sizes, default=0) < tokens <= max(self._listed, default=0):
            # The limit is high enough, but no full graph is made above the admission limit.
            return self.capture_also([max(tokens, (self.engine.max_requests or 0) * self._width)])
        # A size of vLLM's grid is rounded up to whole requests, and must still be within the limit.
        whole_requests = self._requests(_on_grid(tokens, 16)) * self._width
        return f"`--max-cudagraph-capture-size {_on_grid(whole_requests, 16)}`"

    def capture_also(self, tokens: Sequence[int]) -> str | None:
        return self.capture_sizes([*self._listed, *tokens])

    def capture_sizes(self, tokens: Sequence[int]) -> str | None:
        requests = sorted({self._requests(size) for size in tokens})
        if self._name == "sglang":
            return f"`--cuda-graph-bs{self._sglang_suffix} {_joined(requests)}`"
        if self._name != "vllm":
            return None
        if self.engine.capture_option in _VLLM_BY_REQUESTS:
            return f"""`-cc '{{"{_VLLM_REQUEST_LIST}":[{_joined(requests, ",")}]}}'`"""
        return f"`--cudagraph-capture-sizes {_joined(n * self._width for n in requests)}`"

    def admit_at_most(self, requests: int) -> str | None:
        """To one step of one rank."""
        # SGLang shares its limit out among attention groups and a pipeline's micro-batches.
        shares = (self.engine.attention_groups or 1) * (self.engine.pipeline_parallel or 1)
        return {
            "vllm": f"`--max-num-seqs {requests}`",
            "sglang": f"`--max-running-requests {requests * shares}`",
        }.get(self._name)

    def overlap_scheduling(self) -> str | None:
        """A whole clause: how to let the scheduler work while the GPU does."""
        by_flag = self.engine.overlap_disabled_by_flag
        # With no flag against it, it is on, or the engine found it incompatible.
        if self.engine.overlap_scheduling or by_flag is False or self._name not in _ENGINES:
            return None
        if self._name == "vllm" and not (by_flag or self._is_at_least(0, 16)):
            return "pass `--async-scheduling`"
        flag = "--no-async-scheduling" if self._name == "vllm" else "--disable-overlap-schedule"
        return f"remove `{flag}`" + ("" if by_flag else ", if it is set")

    def shorten_collections(self) -> str | None:
        """A whole sentence, about the garbage collector."""
        if self._name == "vllm" and self._is_at_least(0, 33) is False:
            return "Compare one run on vLLM 0.33 or later, whose workers freeze their heap."
        return {
            "vllm": """Run with `VLLM_GC_DEBUG='{"top_objects":5}'` to log what piles up.""",
            "sglang": "Once the server has taken some traffic, POST to its `/freeze_gc`.",
        }.get(self._name)

    @property
    def decode_sizes(self) -> list[int]:
        """In tokens, of the best graphs that a decode step can have."""
        return self.engine.full_graph_sizes or self.engine.captured_sizes or []

    @property
    def _listed(self) -> list[int]:
        """What a new list replaces. vLLM's usual one also has the sizes of mixed batches."""
        engine = self.engine
        if self._name != "vllm" or engine.capture_option in _VLLM_BY_REQUESTS:
            return self.decode_sizes
        return engine.capture_sizes or engine.captured_sizes or []

    @property
    def _name(self) -> str:
        return self.engine.name or ""

    @property
    def _width(self) -> int:
        return self.engine.tokens_per_request or 1

    def _requests(self, tokens: int) -> int:
        return -(-tokens // self._width)

    def _is_at_least(self, *release: int) -> bool | None:
        """A build from source or a fork counts as the release that its version begins with."""
        found = re.match(r"v?(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?", self.engine.version or "")
        version = tuple(map(int, found.groups("0"))) if found else ()
        # One made without tags calls itself 0.0.0 or 0.1.
        return version >= release if version >= (0, 2) else None

    @property
    def _sglang_suffix(self) -> str:
        if option := self.engine.capture_option:
            return "-decode" if option.endswith("_decode") else ""
        return "" if self._is_at_least(*_SGLANG_FLAGS_BY_PHASE) is False else "-decode"


def _on_grid(size: int, wide_step: int) -> int:
    """The next size that the engines capture unasked."""
    if size <= 4:
        return 4 if size == 3 else size
    step = 8 if size <= 256 else wide_step
    return -(-size // step) * step


def _doublings(start: int, end: int) -> list[int]:
    """Sizes after `start` that keep padding under a half, up to `end` itself."""
    return [*(start << n for n in range(1, end.bit_length()) if 0 < start << n < end), end]


def _joined(numbers: Iterable[int], separator: str = " ") -> str:
    return separator.join(map(str, numbers))
