"""What to try, in SGLang's flags."""

from collections.abc import Sequence
from typing import ClassVar

from ..advice import Advice, WaitWords, joined, on_grid

_FLAGS_BY_PHASE = (0, 5, 14)


class SglangAdvice(Advice):
    reasons: ClassVar = {
        "two-batch-overlap": (
            "the batch could not be split for two-batch overlap",
            "Remove `--enable-two-batch-overlap`.",
        ),
    }
    waits: ClassVar = {
        "watchdog": WaitWords(
            "Its watchdog has timed out",
            "watchdog",
            "SGLang's soft watchdog has timed out {}, which does not stop the server.",
            "The log has a dump of the stuck process before that line.",
        ),
    }

    def eager_flag(self) -> str:
        removed = self._is_at_least(1, 0)
        if removed is None:  # Every release whose settings go by phase has the newer one.
            removed = (self.engine.capture_option or "").endswith("_decode")
        usual = "--disable-decode-cuda-graph" if removed else "--disable-cuda-graph"
        return f"`{self.engine.eager_flag or usual}`"

    def full_decode_graphs(self) -> str | None:
        """Until the flags went by phase, decode graphs were full or off."""
        return "`--cuda-graph-backend-decode full`" if self._suffix else None

    def capture_up_to(self, tokens: int) -> str | None:
        if (self.engine.capture_option or "").endswith(("graph_bs", "graph_bs_decode")):
            return self._extend_list(tokens)
        requests = self._requests(tokens)
        # 0.5.9 keeps only the sizes of its own grid.
        limit = requests if self._suffix else on_grid(requests, 32)
        return f"`--cuda-graph-max-bs{self._suffix} {limit}`"

    def capture_sizes(self, tokens: Sequence[int]) -> str:
        requests = sorted({self._requests(size) for size in tokens})
        return f"`--cuda-graph-bs{self._suffix} {joined(requests)}`"

    def admit_at_most(self, requests: int) -> str:
        """The limit is shared out among attention groups and a pipeline's micro-batches."""
        shares = (self.engine.attention_groups or 1) * (self.engine.pipeline_parallel or 1)
        return f"`--max-running-requests {requests * shares}`"

    def shorten_collections(self) -> str:
        return "Once the server has taken some traffic, POST to its `/freeze_gc`."

    def triton_attention(self) -> str:
        return "`--attention-backend triton`"

    def tensor_parallel(self, size: int) -> str:
        return f"`--tensor-parallel-size {size}`"

    def all_to_all_backend(self) -> str:
        return "`--moe-a2a-backend`"

    def eight_bit_weights(self) -> str:
        return "`--quantization fp8`"

    def speculate(self, drafts: int) -> str:
        return (
            "`--speculative-algorithm EAGLE3 --speculative-draft-model-path DRAFT` and "
            f"`--speculative-num-steps {drafts} --speculative-eagle-topk 1 "
            f"--speculative-num-draft-tokens {drafts + 1}`"
        )

    def avoid_downgrade(self, cause: str) -> str | None:
        return "with `--deepep-mode auto`" if cause == "deepep" else None

    def _turn_overlap_on(self) -> str:
        return self._remove_overlap_flag("--disable-overlap-schedule")

    @property
    def _suffix(self) -> str:
        if option := self.engine.capture_option:
            return "-decode" if option.endswith("_decode") else ""
        return "" if self._is_at_least(*_FLAGS_BY_PHASE) is False else "-decode"
