"""Drives vLLM's real V2 graph manager, which a server on the CPU never uses, through our hooks.

Runs in the vLLM environment under `gpuprobe record`. Only the worker's methods are made up.
"""

from pathlib import Path
from types import SimpleNamespace

import torch
from vllm.platforms import current_platform


def keep_graphs_on():
    platform = type(current_platform)
    platform.check_and_update_config = classmethod(lambda cls, config: None)
    platform.support_static_graph_mode = classmethod(lambda cls: True)
    platform.get_global_graph_pool = lambda self: None


def main():
    keep_graphs_on()
    import vllm
    import vllm.v1.worker.gpu_worker  # Importing it loads the hooks.
    from _gpuprobe_engines.native import recorder
    from _gpuprobe_engines.vllm_batch import Batch
    from _gpuprobe_engines.vllm_worker import WorkerHooks
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.attention.backend import AttentionCGSupport
    from vllm.v1.worker.gpu import cudagraph_utils

    config = EngineArgs(
        model=str(Path(__file__).with_name("model")),
        skip_tokenizer_init=True,
        max_model_len=256,
        max_num_seqs=16,
        max_num_batched_tokens=256,
    ).create_engine_config()
    compilation = config.compilation_config
    mode = compilation.resolve_cudagraph_mode_and_sizes(AttentionCGSupport.UNIFORM_BATCH, "Backend")
    cudagraph_utils.get_pp_group = lambda: SimpleNamespace(is_first_rank=True, is_last_rank=True)
    decode_lengths = 1 if vllm.__version__.startswith("0.33") else {1: 16}
    manager = cudagraph_utils.CudaGraphManager(config, torch.device("cpu"), mode, decode_lengths)
    manager._graphs_captured = True

    hooks = WorkerHooks(recorder())
    hooks.record_mode(SimpleNamespace(vllm_config=config))
    runner = SimpleNamespace(compilation_config=compilation, cudagraph_manager=manager)
    hooks.capture_ends(SimpleNamespace(owner=runner, argument=lambda name: None))
    for kind, requests, tokens in (("decode", 3, 3), ("mixed", 2, 20), ("mixed", 2, 99)):
        uniform = kind == "decode"
        recorder().begin_step(kind, requests, tokens)
        hooks.undecided = Batch(kind, requests, tokens, uniform_decode=uniform)
        chosen = manager.dispatch(requests, tokens, 1 if uniform else None, 0)
        hooks.decide(chosen.cg_mode.name, chosen.num_tokens, cascade=False)
    recorder().end_step()


main()
