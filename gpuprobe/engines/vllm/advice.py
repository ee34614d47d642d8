"""What to try, in vLLM's flags."""

from collections.abc import Sequence
from typing import ClassVar

from ..advice import Advice, WaitWords, joined, on_grid

# Causes of a downgrade that show that the model has no piecewise graphs to give.
_NO_PIECES = ("compilation-mode", "no-piecewise", "attention-fusion", "encoder-decoder")
_REQUEST_LIST = "decode_cudagraph_capture_request_sizes"
_REQUEST_LIMIT = "max_decode_cudagraph_capture_requests"
_BY_REQUESTS = (_REQUEST_LIST, _REQUEST_LIMIT)
_AVOIDED = {
    "speculation-with-backend": "without `--speculative-config`",
    "attention-fusion": "without `fuse_attn_quant`",
    "kv-connector": "without `--kv-transfer-config`",
    "dynamic-speculation": "with `VLLM_USE_V2_MODEL_RUNNER=1`",
    "deepep": "with `--all2all-backend deepep_low_latency`",
}


def graph_mode(mode: str) -> str:
    return f"""`-cc '{{"cudagraph_mode":"{mode}"}}'`"""


class VllmAdvice(Advice):
    reasons: ClassVar = {
        "cascade-attention": ("it chose cascade attention", "Pass `--disable-cascade-attn`."),
    }
    waits: ClassVar = {
        "broadcast": WaitWords(
            "The engine is waiting for its workers",
            "waiting-for-workers",
            "vLLM has logged {} that no shared memory broadcast block is available: a worker has "
            "not answered, so it is hung or busy with something slow.",
            "`py-spy dump --pid N` on each worker shows what it is doing.",
        ),
        "engines": WaitWords(
            "It is waiting for its other nodes",
            "waiting-for-engines",
            "vLLM has logged {} that it is waiting for an engine or a front end to connect.",
            "Check that every node was started, with the same `--data-parallel-address` and port.",
        ),
        "placement": WaitWords(
            "It is waiting for Ray to place its workers",
            "waiting-for-placement",
            "The log says {} that Ray has no room for the workers' placement group.",
            "Check the free GPUs with `ray status`, and that `VLLM_HOST_IP` is the node's Ray "
            "address.",
        ),
    }

    def eager_flag(self) -> str:
        return "`--enforce-eager`"

    def full_decode_graphs(self) -> str:
        causes = {downgrade.cause for downgrade in self.engine.downgrades or ()}
        no_pieces = self.engine.piecewise_possible is False or causes.intersection(_NO_PIECES)
        return graph_mode("FULL_DECODE_ONLY" if no_pieces else "FULL_AND_PIECEWISE")

    def capture_up_to(self, tokens: int) -> str | None:
        option = self.engine.capture_option or ""
        if option.endswith("_sizes"):
            return self._extend_list(tokens)
        if option == _REQUEST_LIMIT:
            return f"`-cc.{option}={self._requests(tokens)}`"
        if max(self.decode_sizes, default=0) < tokens <= max(self._listed, default=0):
            # The limit is high enough, but no full graph is made above the admission limit.
            return self.capture_also([max(tokens, (self.engine.max_requests or 0) * self._width)])
        # A size of the grid is rounded up to whole requests, and must still be within the limit.
        whole_requests = self._requests(on_grid(tokens, 16)) * self._width
        return f"`--max-cudagraph-capture-size {on_grid(whole_requests, 16)}`"

    def capture_sizes(self, tokens: Sequence[int]) -> str:
        requests = sorted({self._requests(size) for size in tokens})
        if self.engine.capture_option in _BY_REQUESTS:
            return f"""`-cc '{{"{_REQUEST_LIST}":[{joined(requests, ",")}]}}'`"""
        return f"`--cudagraph-capture-sizes {joined(n * self._width for n in requests)}`"

    def admit_at_most(self, requests: int) -> str:
        return f"`--max-num-seqs {requests}`"

    def shorten_collections(self) -> str:
        if self._is_at_least(0, 33) is False:
            return "Compare one run on vLLM 0.33 or later, whose workers freeze their heap."
        return """Run with `VLLM_GC_DEBUG='{"top_objects":5}'` to log what piles up."""

    def triton_attention(self) -> str:
        return "`--attention-backend TRITON_ATTN`"

    def tensor_parallel(self, size: int) -> str:
        return f"`--tensor-parallel-size {size}`"

    def all_to_all_backend(self) -> str:
        return "`--all2all-backend`"

    def eight_bit_weights(self) -> str:
        """The older name still works in 0.35, with a warning."""
        return f"`--quantization fp8{'_per_tensor' if self._is_at_least(0, 35) else ''}`"

    def speculate(self, drafts: int) -> str:
        config = f'{{"method":"eagle3","model":"DRAFT","num_speculative_tokens":{drafts}}}'
        return f"`--speculative-config '{config}'`"

    def hooked_executor(self) -> str:
        return "`--distributed-executor-backend mp`"

    def avoid_downgrade(self, cause: str) -> str | None:
        return _AVOIDED.get(cause)

    @property
    def _listed(self) -> list[int]:
        """The usual list also has the sizes of mixed batches."""
        if self.engine.capture_option in _BY_REQUESTS:
            return self.decode_sizes
        return self.engine.capture_sizes or self.engine.captured_sizes or []

    def _turn_overlap_on(self) -> str:
        if self.engine.overlap_disabled_by_flag or self._is_at_least(0, 16):
            return self._remove_overlap_flag("--no-async-scheduling")
        return "pass `--async-scheduling`"
