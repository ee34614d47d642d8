"""SGLang's graph runners: what they pad a batch to, and why they turned one down.

Only shapes and host values are read. Reading a tensor's values would wait for the GPU.
"""

from __future__ import annotations

from bisect import bisect_left
from typing import Any

# The forward modes that are offered to the decode runner.
DECODE_MODES = frozenset(("DECODE", "TARGET_VERIFY", "IDLE", "DLLM_EXTEND"))
PATH_OF_BACKEND = {
    "full": "full",
    "breakable": "piecewise",
    "piecewise": "piecewise",
    "tc_piecewise": "piecewise",
}
_MAX_PREFILL_PADDING = 2
_MARK_OF_1_0 = "_backend_prefill_graph_replay_matches_eager"

# A forward's mode, requests and tokens, taken before data parallelism pads them in place.
Shape = tuple[str, int, int]


def tokens_in(batch: Any) -> int:
    ids = batch.input_ids
    # A decode graph may fetch its own inputs, one for each request.
    return batch.batch_size if ids is None else ids.shape[0]


def name_in(owner: Any, new: str, old: str) -> str:
    """The name that this version uses. With neither, errors will name the new one."""
    return old if hasattr(owner, old) and not hasattr(owner, new) else new


def _either(owner: Any, new: str, old: str) -> Any:
    return getattr(owner, name_in(owner, new, old))


def _unless_eager(graphs: Any) -> Any:
    return None if type(graphs).__name__ == "EagerRunner" else graphs


def decode_graphs(runner: Any) -> Any:
    return _unless_eager(_either(runner, "decode_cuda_graph_runner", "graph_runner"))


def prefill_graphs(runner: Any) -> Any:
    names = "prefill_cuda_graph_runner", "piecewise_cuda_graph_runner"
    return _unless_eager(_either(runner, *names))


def tokens_per_request(graphs: Any) -> int:
    return getattr(graphs, "captured_req_width", None) or graphs.num_tokens_per_bs


def _is_old(graphs: Any) -> bool:
    return not hasattr(graphs, "can_run_graph")


def padded_decode_tokens(graphs: Any) -> int | None:
    """Just after a replay."""
    if type(graphs).__name__ == "CPUGraphRunner":
        return None  # It leaves `bs` stale when no padding was needed.
    if getattr(graphs, "ragged_verify_mode", False):
        return graphs._replay_graph_key.size
    return graphs.bs * tokens_per_request(graphs)


def padded_prefill_tokens(graphs: Any) -> int | None:
    """Just after a replay."""
    if getattr(graphs, "enable_cp_bcg_capture", False):
        return None  # Context parallelism chooses its size by other rules.
    return _next_size(graphs.capture_num_tokens, graphs.raw_num_tokens)


def _next_size(sizes: list[int], tokens: int) -> int:
    return sizes[bisect_left(sizes, tokens)]


def why_no_decode_graph(graphs: Any, batch: Any, shape: Shape) -> str | None:
    """SGLang gives no reason, so its rules are retraced: this rank's own come first."""
    _, requests, tokens = shape
    if getattr(batch, "replace_embeds", None) is not None:
        return "input-embeddings"
    if requests > graphs.max_bs:
        return "above-capture-size"
    ragged = getattr(graphs, "ragged_verify_mode", False)
    if not ragged and tokens != requests * tokens_per_request(graphs):
        return "not-uniform-decode"
    if graphs.is_encoder_decoder and 0 in batch.encoder_lens_cpu:
        return "no-encoder-input"
    if _is_old(graphs) and _wants_other_hidden_states(graphs, batch):
        return "hidden-states"
    size = max(batch.original_global_num_tokens_cpu) if graphs.require_mlp_tp_gather else requests
    if size > graphs.max_bs or (
        graphs.require_mlp_sync
        and not _either(batch, "can_run_decode_cuda_graph", "can_run_dp_cuda_graph")
    ):
        return "data-parallel"
    if graphs.disable_padding and size not in graphs.capture_bs:
        return "no-graph-for-batch"
    if graphs.enable_two_batch_overlap and not batch.can_run_tbo:
        return "two-batch-overlap"
    return None


def _wants_other_hidden_states(graphs: Any, batch: Any) -> bool:
    of_draft = getattr(batch.spec_info, "capture_hidden_mode", None) or 0
    wanted = max(int(batch.capture_hidden_mode), int(of_draft))
    return wanted not in (0, int(graphs.capture_hidden_mode))


def why_no_prefill_graph(graphs: Any, batch: Any, shape: Shape) -> str | None:
    tokens = shape[2]
    if tokens > graphs.max_num_tokens:
        return "above-capture-size"
    if _is_old(graphs):
        return "prompt-logprobs" if batch.return_logprob else None
    if batch.input_embeds is not None or batch.replace_embeds is not None:
        return "input-embeddings"
    if int(batch.capture_hidden_mode or 0) > int(graphs.capture_hidden_mode):
        return "hidden-states"
    if batch.global_num_tokens_cpu is not None:
        # Ranks that synchronise are padded alike, so this rank's own count says no more.
        return None if batch.can_run_dp_prefill_cuda_graph else "data-parallel"
    return "too-much-padding" if _pads_too_much(graphs, tokens) else None


def _pads_too_much(graphs: Any, tokens: int) -> bool:
    sizes = graphs.capture_num_tokens
    # From 1.0, any batch may use the smallest graph.
    if tokens < sizes[0] and hasattr(type(graphs), _MARK_OF_1_0):
        return False
    return _next_size(sizes, tokens) > tokens * _MAX_PREFILL_PADDING
