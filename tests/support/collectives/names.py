"""Collective kernels as a trace may spell them, and what they should count as."""

import csv
import re

import pytest

from tests.support.common import SHARED

LAMPORT = "kernel_cutlass_kernel_flashinfercommmnnvl_cutedsl{}DeviceKernel_object_at__tensorptr_0"
PUBLISH, REDUCE, NORMALISE = map(
    LAMPORT.format, ("_SharedOnlyPublish", "_OwnerReduceMulticast", "_LamportResidualRMSNorm")
)
RING = ["ce_publish_flag_kernel", "ce_wait_flag_kernel", "void ce_add_kernel<half>(uint4*)"]
DISPATCH = "void deep_ep::internode_ll::dispatch<true, false, 6144>(void*)"
COMBINE = "_ZN7deep_ep12internode_ll7combineILi7168ELi9EEEvPvS2_"
MEGA_MOE = "void deep_gemm::sm100_fp8_fp4_mega_moe_impl<256u, 7168u>(void*)"
TWO_SHOT = ["twoshotAllreduceKernel", "rmsNormLamport"]
BARRIER, SCATTER = "vllm::mnnvl_multimem_barrier_kernel", "vllm::mnnvl_multimem_reduce_scatter"
# Kernels in a row, and how many collectives and allreduces they are.
SEQUENCES = [
    ([PUBLISH, NORMALISE] * 2, 2, 2),
    ([PUBLISH, REDUCE, NORMALISE, NORMALISE], 2, 2),
    ([PUBLISH, "gemm", NORMALISE], 2, 2),
    ([*RING * 3, "gemm", *RING * 2], 2, 2),
    (RING, 1, 1),
    (TWO_SHOT * 2, 2, 2),
    ([BARRIER, SCATTER, BARRIER, SCATTER], 2, 0),
    ([BARRIER, "cross_device_reduce_1stage"], 1, 1),
    (["ncclDevKernel_AllReduce_Sum", BARRIER], 2, 1),
    (["deep_ep::intranode::cached_notify_combine", COMBINE, DISPATCH], 2, 0),
    ([DISPATCH, "shared_expert", DISPATCH, "gemm", COMBINE, "shared_expert", COMBINE] * 2, 4, 0),
    ([DISPATCH, "gemm", COMBINE] * 2, 4, 0),
    ([DISPATCH, DISPATCH, "gemm", COMBINE] * 2, 4, 0),
    ([DISPATCH, "attention"] * 4 + [COMBINE, "gemm"] * 4, 4, 0),  # two microbatches
    ([DISPATCH, "gemm", DISPATCH, "deep_ep::barrier", "gemm", COMBINE], 2, 0),
    (["nixl_ep::ep_kernels::dispatch"] * 2 + ["nixl_ep::ep_kernels::combine"] * 2, 2, 0),
    (["deep_ep::intranode::dispatch", "gemm"] * 2, 2, 0),
    (["moeA2APrepareCombineKernel", "moeA2ACombinePushKernel_Cft", "moeA2ACombineKernel"], 1, 0),
    ([MEGA_MOE, "triton_poi_fused_all_reduce_add"], 0, 0),
]
NOT_COLLECTIVES = [
    "triton_poi_fused_all_reduce_add",
    "triton_red_fused_add_all_reduce_1shot_push_rsqrt_1",
    "small_gather_kernel",
    "_Z19small_gather_kernelPf",
    "void my::allreduce_kernel_v2<float>(float*)",
    "_ZN2my19prep_dispatchKernelEPf",
    "deep_ep::layout::get_dispatch_layout",
    "tensorrt_llm::kernels::moe_alltoall::moeA2ASanitizeExpertIdsKernel(int*, int const*, int)",
    "mega_moe_pre_dispatch_kernel",
    "void flash::flash_fwd_splitkv_combine_kernel<Traits>(Params)",
]
BY_PRIMITIVE = {
    spelling.format(kernel=kernel, number=number): kind
    for kernel in ("nvlink_push_kernel", "nvlink_pull_kernel")
    for number, kind in enumerate(("REDUCE_SCATTER", "ALLGATHER", "ALLREDUCE"), 1)
    for spelling in (
        "void sglang::{kernel}<__half, true, (sglang::Primitive){number}, 2u, true>(Params<2u>)",
        "_ZN6sglang18{kernel}I6__halfLb1ELNS_9PrimitiveE{number}ELj2ELb1EEEvPv",
        "_Z18{kernel}I6__halfLb1EL9Primitive{number}ELj2ELb1EEvPv",
    )
}


def spellings(name):
    """Plain, with templates and arguments, and mangled."""
    plain = re.sub(r"^void |[<(].*", "", name)
    words = "".join(f"{len(word)}{word}" for word in ("outer", *plain.split("::")))
    found = [name, plain, f"void outer::{plain}<__nv_bfloat16, 8>(float*, int)"]
    return [*found, f"_ZN{words}I13__nv_bfloat16Li8EEEvPfi"]


def reference_names():
    """Each spelling of each name, with its kind. A fused kernel's has FUSED_ before it."""
    path = SHARED / "reference/collective-names.tsv"
    if not path.exists():
        pytest.skip("the list of collective kernels: it is in ../shared, which is not distributed")
    kinds = {}
    for row in csv.DictReader(path.read_text().splitlines(), delimiter="\t"):
        words = row["right class"].replace("compute fused with an ", "FUSED_").replace("-", "_")
        names = spellings(row["name"])
        if row["source"].startswith("CuTe class"):
            names.append(f"kernel_cutlass_kernel_vllmmodelsops{row['name']}_object_at__tensorptr_0")
        kinds |= dict.fromkeys(names, re.match(r"\w+", words)[0].upper())
    return kinds
