"""Test fixture: plain-torch versions of the few native CPU ops that vLLM's
official (CUDA) wheel lacks, so that it serves a Llama-style model on a CPU."""

import os
from itertools import pairwise
from pathlib import Path

import torch


def _slots(starts, positions, table, out, block):
    starts = starts.tolist()
    for r, (a, b) in enumerate(pairwise(starts)):
        p = positions[a:b]
        out[a:b] = table[r, p // block].long() * block + p % block


def _store(key, value, kcache, vcache, slots, *_, **__):
    slots = slots[: key.shape[0]]
    ok = slots >= 0
    blk, off = slots[ok] // kcache.shape[2], slots[ok] % kcache.shape[2]
    kcache[blk, :, off] = key[: len(slots)][ok]
    vcache[blk, :, off] = value[: len(slots)][ok]


def _attend(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    starts, block = query_start_loc.tolist(), key_cache.shape[2]
    for r, (a, b) in enumerate(pairwise(starts)):
        if a == b:
            continue
        n = int(seq_lens[r])
        ids = block_table[r, : -(-n // block)].long()
        k, v = (c[ids].transpose(0, 1).flatten(1, 2)[:, :n] for c in (key_cache, value_cache))
        mask = torch.arange(n)[None] <= torch.arange(n - (b - a), n)[:, None]
        o = torch.nn.functional.scaled_dot_product_attention(
            query[a:b].transpose(0, 1), k, v, mask, scale=scale, enable_gqa=True
        )
        output[a:b] = o.transpose(0, 1)


def register():
    from vllm.v1.attention.backends.cpu_attn import ops  # _custom_ops, or _cpu_ops in 0.35

    torch.ops._C.init_cpu_memory_env = lambda *a: None
    torch.ops._C_utils.init_cpu_threads_env = lambda *a: ""
    torch.ops._C.compute_slot_mapping_kernel_impl = _slots
    ops.cpu_attn_get_scheduler_metadata = lambda **k: None
    ops.cpu_attn_reshape_and_cache = _store
    ops.cpu_attention_with_kv_cache = _attend
    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1).view(-1)
    _let_masks_be_integers()
    if model := os.environ.get("TEST_MODEL"):
        import cpu_layers

        cpu_layers.list_tensors()
        if "Moe" in Path(model, "config.json").read_text():
            cpu_layers.run_experts()
    if os.environ.get("STANDIN_GRAPHS"):
        _let_dispatcher_run()


def platform():
    """vLLM 0.16 ignores VLLM_TARGET_DEVICE at run time; name the CPU platform."""
    if not hasattr(torch._C._cpu, "_is_amx_tile_supported"):
        torch._C._cpu._is_amx_tile_supported = lambda: False
    return "vllm.platforms.cpu.CpuPlatform"


def _let_masks_be_integers():
    """Triton's interpreter makes such a mask in the ngram kernel, and then refuses it."""
    from triton.runtime.interpreter import InterpreterBuilder

    load = InterpreterBuilder.create_masked_load

    def masked_load(self, pointers, mask, *rest):
        return load(self, pointers, type(mask)(mask.data.astype(bool), mask.dtype), *rest)

    InterpreterBuilder.create_masked_load = masked_load


def _let_dispatcher_run():
    """Keep cudagraph_mode and capture sizes alive on CPU, so that the real V1
    dispatcher picks modes and pads. Nothing is captured or replayed."""
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backend import AttentionCGSupport
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionMetadataBuilder as B

    B._cudagraph_support = AttentionCGSupport[os.environ["STANDIN_GRAPHS"]]
    check = CpuPlatform.check_and_update_config.__func__

    def keep_sizes(cls, cfg):
        sizes = cfg.compilation_config.cudagraph_capture_sizes
        check(cls, cfg)
        cfg.compilation_config.cudagraph_capture_sizes = sizes

    CpuPlatform.check_and_update_config = classmethod(keep_sizes)
    CpuPlatform.support_static_graph_mode = classmethod(lambda cls: True)
