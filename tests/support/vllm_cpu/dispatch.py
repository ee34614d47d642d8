"""Drives vLLM's real V2 graph manager, which a server on the CPU never uses, through our hooks.

Runs in the vLLM environment under `gpuprobe record`. Only the worker's methods are made up.
Its argument is that of advice.py, which would take as long again to import vLLM.
"""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from advice import config_of, keep_graphs_on, print_outcomes


class Runner(SimpleNamespace):
    def capture_model(self):
        # Piecewise graphs are captured inside the model, so that loop needs no GPU.
        self.cudagraph_manager.capture(lambda *_, **__: lambda mode: None)


def main():
    keep_graphs_on()
    import vllm
    import vllm.v1.worker.gpu_worker  # Importing it loads the hooks.
    from _gpuprobe_engines.native import recorder
    from _gpuprobe_engines.vllm.batch import Batch
    from _gpuprobe_engines.vllm.worker import WorkerHooks
    from retracing import print_retraced
    from vllm.v1.attention.backend import AttentionCGSupport
    from vllm.v1.worker.gpu import cudagraph_utils

    config = config_of("--max-num-seqs", "16")
    compilation = config.compilation_config
    mode = compilation.resolve_cudagraph_mode_and_sizes(AttentionCGSupport.UNIFORM_BATCH, "Backend")
    cudagraph_utils.get_pp_group = lambda: SimpleNamespace(is_first_rank=True, is_last_rank=True)
    decode_lengths = 1 if vllm.__version__.startswith("0.33") else {1: 16}
    manager = cudagraph_utils.CudaGraphManager(config, torch.device("cpu"), mode, decode_lengths)
    manager._graphs_captured = True

    hooks = WorkerHooks(recorder())
    hooks.record_mode(SimpleNamespace(vllm_config=config))
    hooks.record_limits(SimpleNamespace(vllm_config=config))
    runner = Runner(compilation_config=compilation, cudagraph_manager=manager, speculator=None)
    hooks.capture_ends(SimpleNamespace(owner=runner, argument=lambda name: None))
    for kind, requests, tokens in (("decode", 3, 3), ("mixed", 2, 20), ("mixed", 2, 99)):
        uniform = kind == "decode"
        recorder().begin_step(kind, requests, tokens)
        hooks.undecided = Batch(kind, requests, tokens, uniform_decode=uniform)
        chosen = manager.dispatch(requests, tokens, 1 if uniform else None, 0)
        hooks.decide(chosen.cg_mode.name, chosen.num_tokens, cascade=False)
    recorder().end_step()

    cudagraph_utils.graph_capture = lambda *_, **__: nullcontext(SimpleNamespace(stream=None))
    cudagraph_utils.is_global_first_rank = lambda: False
    del manager._capture_descs[type(mode).FULL]
    hooks.patcher.observe_around(Runner, "capture_model", "", hooks.captures.whole_capture)
    runner.capture_model()

    with hooks.resolving(SimpleNamespace(owner=SimpleNamespace(vllm_config=config))):
        support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
        compilation.resolve_cudagraph_mode_and_sizes(support, "FlashInferBackend", 4)
    print_retraced(vllm.__version__)
    print_outcomes(sys.argv[1])


main()
