"""Names of real kernels that could be taken for something else."""

import pytest

from gpuprobe.analysis.layers import roles as r

NAMES = {
    r.PRODUCT: (
        "nvjet_tst_64x64_64x13_1x2_h_bz_splitK_TNT",
        "wvSplitK_hf_sml_",
        "router_gemm_kernel",
    ),
    r.PRODUCT_TAIL: ("cublasLt::splitKreduce_kernel", "Cijk_SB_BiasS_PostGSU8_VW4"),
    r.NORM: ("triton_red_fused__to_copy_add_addmm_mean_mul_pow_rsqrt_0", "_grouped_gemma_rmsnorm"),
    r.FUSED: (
        "triton_poi_fused_constant_pad_nd_moe_forward_1",
        "triton_poi_fused_unified_attention_2",
    ),
    r.ACTIVATION: (
        "triton_red_fused_abs_cutlass_scaled_mm_max_mul_silu_1",
        "swigluoai_and_mul_kernel",
    ),
    r.QUANTISE: (
        "triton_poi_fused__to_copy_clamp_mul_reciprocal_0",
        "_per_tensor_quant_mla_fp8_stage1",
    ),
    r.ROPE: ("flashinfer::BatchQKApplyRotaryPosIdsCosSinCacheHeadParallelismKernel",),
    r.KV_WRITE: ("_fused_qk_rope_reshape_and_cache_kernel", "store_kvcache"),
    r.LATENT_WRITE: ("set_mla_kv_buffer_kernel", "vllm::concat_and_cache_ds_mla_kernel"),
    r.ATTENTION_AID: ("create_flashinfer_kv_indices_triton", "get_mla_kv_buffer_kernel"),
    r.ATTENTION: ("_fwd_grouped_kernel_stage1", "reduce_segments"),
    r.INDEXER: ("vllm::cp_gather_indexer_k_quant_cache_kernel",),
    r.ROUTING: ("_gemma4_routing_kernel", "post_reorder_deepgemm_triton_kernel"),
    r.EXPERT_PRODUCT: (
        "_matmul_ogs_NNT_bf16xbf16xmxfp4_16x128x256x1_swiglu",
        "marlin_moe_wna16::Marlin",
    ),
    r.SCAN: ("_bmm_chunk_fwd_kernel", "fused_gdn_gating_kernel"),
    r.UNKNOWN_ROLE: ("_attention_gate_kernel", "triton_red_fused_mm_1", "kernel", ""),
}


@pytest.mark.parametrize("role", NAMES)
def test_a_name_has_its_role(role):
    assert {name: r.role_of(name) for name in NAMES[role]} == dict.fromkeys(NAMES[role], role)
