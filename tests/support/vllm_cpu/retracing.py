"""Sets what the hooks make of a batch against vLLM's real scheduler and graph manager.

dispatch.py runs this, once the hooks are loaded.
"""

import json
from types import SimpleNamespace

import torch
from _gpuprobe_engines.vllm.batch import Batch, read_batch, read_limits, reason_for
from _gpuprobe_engines.vllm.captures import captured_sizes, read_captured
from advice import config_of
from vllm import SamplingParams
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

# It supplies all of a prompt's cache but the last token's, as a prefill instance does.
CONNECTOR = json.dumps({"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"})
NGRAMS = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2})


def steps_as_requests_arrive(*flags):
    """One arrives before each of two steps."""
    config = config_of("--no-async-scheduling", "--no-enable-prefix-caching", *flags)
    config.cache_config.num_gpu_blocks = 64
    cache = KVCacheConfig(64, [], [])  # With no layers, since versions describe them differently.
    scheduler = Scheduler(config, cache, StructuredOutputManager(config), block_size=16)
    for number in range(2):
        scheduler.add_request(Request(str(number), [number + 5] * 20, SamplingParams(), None))
        output = scheduler.schedule()
        yield read_batch(output)[:3]
        ids = list(output.num_scheduled_tokens)
        sampled = {"req_ids": ids, "sampled_token_ids": [[7] for _ in ids]}
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:  # Gone in 0.35.
            sampled["req_id_to_index"] = {request: place for place, request in enumerate(ids)}
        scheduler.update_from_output(output, ModelRunnerOutput(**sampled))


def blame(width, adaptive, version):
    """Under data parallelism: the reasons for a rank's own choice, and for a lower one."""
    speculation = ["--speculative-config", NGRAMS] if width > 1 else []
    config = config_of("--max-num-seqs", "128", *speculation)
    mode = config.compilation_config.cudagraph_mode
    lengths = width if version.startswith("0.33") else {width: 128}
    manager = CudaGraphManager(config, torch.device("cpu"), mode, lengths, varlen_decode=adaptive)
    manager._graphs_captured = True
    runner = SimpleNamespace(cudagraph_manager=manager)
    limits, captured = read_limits(config)._replace(follows_other_ranks=True), read_captured(runner)
    own, lowered, largest_full = set(), set(), 0
    for requests in range(1, 129):
        for tokens in {requests, requests * width, max(requests * width - 1, requests)}:
            each = tokens // requests if tokens % requests == 0 else None
            chosen = manager.dispatch(requests, tokens, each, 0, max_query_len=each or width)
            batch = Batch("decode", requests, tokens, True, uniform_decode=each is not None)
            own.add(reason_for(chosen.cg_mode.name, batch, limits, False, captured))
            if chosen.cg_mode.name == "FULL":
                largest_full = max(largest_full, chosen.num_tokens)
                lowered.add(reason_for("PIECEWISE", batch, limits, False, captured))
    recorded = captured_sizes(runner)["full_graph_sizes"][-1]
    return {"own": sorted(own), "lowered": sorted(lowered), "largest": [largest_full, recorded]}


def print_retraced(version):
    connector = ["--kv-transfer-config", CONNECTOR]
    servers = [], connector, [*connector, "--speculative-config", NGRAMS]
    arrivals = [list(steps_as_requests_arrive(*flags)) for flags in servers]
    blamed = [blame(*case, version) for case in ((1, False), (4, False), (4, True))]
    print("Retraced:", json.dumps([arrivals, blamed]))
