"""Asks SGLang's real graph runners about many batches, and gpuprobe for its reason on each.

Runs in SGLang's environment. The runners are made without capturing, which needs a GPU. Prints a
JSON list of [phase, whether the runner accepts the batch, gpuprobe's reason].
Since importing SGLang is slow, other lines come first: its labels, what the hooks make of a recast
batch, what the capture hooks saw, and the answers of advice.py.
"""

import contextlib
import itertools
import json
import sys
from types import SimpleNamespace as Fields

import torch
from advice import outcomes
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import (
    CaptureHiddenMode,
    ForwardBatch,
    ForwardMode,
)
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
from sglang.srt.model_executor.runner.prefill_cuda_graph_runner import PrefillCudaGraphRunner
from sglang.srt.model_executor.runner_backend.full_cuda_graph_backend import FullCudaGraphBackend
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.utils.profile_utils import build_step_span_name

from gpuprobe.engines.captures import Progress
from gpuprobe.engines.patching import Patcher
from gpuprobe.engines.sglang import graphs as rules
from gpuprobe.engines.sglang.batch import read_batch
from gpuprobe.engines.sglang.captures import observe_captures

DECODE_SIZES, PREFILL_SIZES = [1, 4, 8], [4, 16, 64]


def uncaptured(cls, **fields):
    """Features that `fields` does not name are off."""
    runner = object.__new__(type(cls.__name__, (cls,), {"__getattr__": lambda self, name: None}))
    vars(runner).update(fields)
    return runner


def batch_of(mode, requests, tokens, **fields):
    each = torch.ones(requests, dtype=torch.int64)
    return ForwardBatch(
        forward_mode=ForwardMode[mode],
        batch_size=requests,
        input_ids=torch.ones(tokens, dtype=torch.int64),
        req_pool_indices=each,
        seq_lens=each,
        out_cache_loc=None,
        seq_lens_sum=requests,
        **fields,
    )


def decode_cases(requests):
    """What sets the runner apart, the batch's tokens, and its other fields."""
    yield {}, requests, {}
    yield {}, requests, {"replace_embeds": torch.ones(1)}
    yield {"disable_padding": True}, requests, {}
    for tokens in 4 * requests, 4 * requests - 1:
        ngram = Fields(spec_algorithm=SpeculativeAlgorithm.NGRAM, model=None)
        yield {"captured_req_width": 4, "model_runner": ngram}, tokens, {}
    for allowed in False, True:
        yield {"enable_two_batch_overlap": True}, requests, {"tbo_split_seq_index": allowed or None}
        yield {"require_mlp_sync": True}, requests, {"can_run_decode_cuda_graph": allowed}
        lengths = [int(allowed)] * requests
        encoder = {"encoder_lens_cpu": lengths, "encoder_lens": torch.tensor(lengths)}
        yield {"is_encoder_decoder": True}, requests, encoder
    for peer in 2, 9:
        counts = {"original_global_num_tokens_cpu": [requests, peer]}
        yield {"require_mlp_tp_gather": True}, requests, counts


def decode_answers():
    usual = {
        "capture_bs": DECODE_SIZES,
        "max_bs": DECODE_SIZES[-1],
        "captured_req_width": 1,
        "backend": Fields(can_run=lambda batch, key: key.size in DECODE_SIZES),
        "model_runner": Fields(spec_algorithm=SpeculativeAlgorithm.NONE, model=None),
    }
    for requests in range(1, 11):
        for features, tokens, fields in decode_cases(requests):
            runner = uncaptured(DecodeCudaGraphRunner, **usual | features)
            batch = batch_of("DECODE", requests, tokens, **fields)
            reason = rules.why_no_decode_graph(runner, batch, ("DECODE", requests, tokens))
            yield "decode", bool(runner.can_run_graph(batch)), reason


def prefill_answers():
    runner = uncaptured(
        PrefillCudaGraphRunner,
        capture_num_tokens=PREFILL_SIZES,
        max_num_tokens=PREFILL_SIZES[-1],
        capture_hidden_mode=CaptureHiddenMode.NULL,
        prefill_backend_name="breakable",
        model_runner=Fields(model=None),
    )
    cases = [
        {},
        {"return_logprob": True},
        {"input_embeds": torch.ones(1)},
        {"capture_hidden_mode": CaptureHiddenMode.FULL},
        {"global_num_tokens_cpu": [5, 99], "can_run_dp_prefill_cuda_graph": False},
    ]
    for tokens, fields in itertools.product(range(1, 70), cases):
        batch = batch_of("EXTEND", 1, tokens, **fields)
        reason = rules.why_no_prefill_graph(runner, batch, ("EXTEND", 1, tokens))
        yield "prefill", bool(runner.can_run_graph(batch)), reason


def capture_spans():
    """What the hooks make of one turn of each runner's capture loop, which soon fails here."""
    spans = []
    native = Fields(span=lambda *_, **purpose: spans.append(purpose), problem=spans.append)
    native.facts = lambda **progress: spans.append(progress)
    no_marks = Fields(are_wanted=False)
    observe_captures(native, Patcher(native, "SGLang"), Progress(native), no_marks, lambda *_: None)
    full, target = object.__new__(FullCudaGraphBackend), Fields(is_draft_worker=False)
    for cls, backend, rest in (
        (DecodeCudaGraphRunner, full, [None]),
        (PrefillCudaGraphRunner, Fields(), []),
    ):
        runner = uncaptured(cls, captured_req_width=4, backend=backend, model_runner=target)
        runner.capture_bs = [1, 8]
        with contextlib.suppress(Exception):
            runner.capture_one_shape(8, *rest)
    return spans


def detailed_labels():
    """Of a prefill and two speculative steps."""
    step = [("DECODE", True), ("TARGET_VERIFY", False), ("DRAFT_EXTEND_V2", True)]
    lengths = {"extend_seq_lens_cpu": [4, 4], "extend_prefix_lens_cpu": [0, 0]}
    for mode, is_draft in [("EXTEND", False), ("EXTEND", True), *step * 2]:
        batch = batch_of(mode, 2, 8, extend_num_tokens=8, seq_lens_cpu=torch.ones(2), **lengths)
        yield build_step_span_name(batch, True, is_draft_worker=is_draft, forward_id=1)


def recast_batch():
    requests = [Fields(refresh_fill_ids=lambda: None) for _ in range(3)]
    batch = ScheduleBatch(requests, forward_mode=ForwardMode.DECODE, seq_lens_cpu=torch.ones(3))
    batch.convert_decode_to_extend()
    return batch.forward_mode.name, *read_batch(batch, speculative=False)


print(json.dumps({"labels": list(detailed_labels()), "recast": recast_batch()}))
print(json.dumps(capture_spans()))
print(json.dumps(outcomes(sys.argv[1])))
print(json.dumps([*decode_answers(), *prefill_answers()]))
