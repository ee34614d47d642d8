"""Launches real SGLang with what its speculative worker lacks on a CPU.

Every draft is rejected. Attention computes nothing, and launches one kernel on the stand-in.
Spawned processes import this file too, so the changes reach the scheduler.
"""

import runpy
import time
from functools import cache

import sgl_kernel
import torch

from tests.standin.gpu import Gpu


def nothing(*arguments, **options):
    return None


def assign_slots(requests, table, starts, ends, slots, width):
    used = 0
    for request, start, end in zip(requests, starts, ends, strict=True):
        table[request, start:end] = slots[used : used + end - start]
        used += end - start


def look_up_slots(requests, table, starts, ends, slots, width):
    rows = [table[r, start:end] for r, start, end in zip(requests, starts, ends, strict=True)]
    found = torch.cat(rows)
    slots.view(-1)[: len(found)] = found


def look_up_draft_slots(requests, table, lengths, slots, width, branches, steps):
    look_up_slots(requests, table, lengths, lengths + branches * steps, slots, width)


def build_chain(parents, scores, lengths, mask, positions, index, *others):
    index.copy_(torch.arange(index.numel()).view_as(index))
    positions.copy_((lengths[:, None] + torch.arange(index.shape[1])).flatten())


def reject_drafts(predicts, accept_index, accept_token_num, retrive_index, **others):
    predicts.fill_(5)
    accept_index[:, 0] = retrive_index[:, 0]
    accept_token_num.zero_()


vars(sgl_kernel).update(
    copy_all_layer_kv_cache_cpu=nothing,
    assign_req_to_token_pool_cpu=assign_slots,
    assign_extend_cache_locs_cpu=look_up_slots,
    assign_draft_cache_locs_contiguous_cpu=look_up_draft_slots,
    build_tree_kernel_efficient_cpu=build_chain,
    verify_tree_greedy_cpu=reject_drafts,
    fill_bonus_tokens_cpu=lambda accepted, lengths, bonus, stride: bonus.fill_(5),
)


@cache
def gpu():
    # The first step has begun by now, on the real clock.
    return Gpu(start=time.time_ns())


def attend(self, queries, *arguments, **options):
    gpu().kernel()
    return torch.zeros_like(queries)


if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
else:
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    TorchNativeAttnBackend.forward_extend = TorchNativeAttnBackend.forward_decode = attend
    DraftBackendFactory.create_draft_extend_backend = nothing
