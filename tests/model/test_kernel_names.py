"""What a kernel's name says of its work."""

import pytest

from gpuprobe.model.kernels.categories import category_of
from gpuprobe.model.kernels.collectives import Collective, classify
from gpuprobe.model.kernels.names import demangled, short_name
from tests.support.timelines import ALLREDUCE

# clang's mangling, which libstdc++ may not read.
CLANG = "_ZN7sgl_hip10activation18act_and_mul_kernelI14__hip_bfloat16TnPFT_RKS3_EXadL_Z4siluIS2_"
NAMES = {
    "attention": [
        "void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<cutlass::"
        "gemm::Shape> > >(Params)",
        "void deep_gemm::sm90_fp8_mqa_logits<(unsigned int)64>(int)",
        "void flashinfer::BatchDecodeWithPagedKVCacheKernel<1>(Params)",
        "void vllm::reshape_and_cache_flash_kernel<__nv_bfloat16>(int)",
        "fmhaSm100aKernel_QkvE4m3OBfloat16H64PagedKvCausalP16VarSeqQ128Kv128PersistentContext",
        "_fwd_grouped_kernel_stage1",
    ],
    "gemm": [
        "nvjet_tst_64x64_64x16_2x1_2cta_v_bz_bias_TNT",
        "Cijk_Alik_Bljk_BBS_BH_MT64x32x256_MLA0",
        "void marlin::Marlin<1, true>(int4 const*)",
        "void cutlass::Kernel2<cutlass_80_tensorop_s1688gemm_128x128_16x5_tn_align4>(T1::Params)",
        "std::enable_if<!T7, void>::type internal::gemvx::kernel<int, __half>(T13)",
        "triton_tem_fused_addmm_0",
    ],
    "moe": [
        "void marlin_moe_wna16::Marlin<1, true>(int4 const*)",
        "void vllm::moe::topkGatingSoftmax<8, 32>(bool const*)",
        "void moe::dev::routing::routingRenormalize::routingIndicesHistogramScoresKernel<int>(int)",
        "_matmul_ogs_NNT_bf16xbf16xmxfp4_16x128x256x1_swiglu",
        "_ZN7cutlass13device_kernelINS_4gemm6kernel13GemmUniversalINS1_17GroupProblemShapeIN4cute",
    ],
    "quantisation": [
        "void vllm::scaled_fp8_quant_kernel_strided<c10::BFloat16>(float const*)",
        "void vllm::silu_mul_fp8_quant_deep_gemm_kernel<1>(int)",
        "void marlin::gptq_marlin_repack_kernel<256>(int)",
    ],
    "norm": [
        "std::enable_if<T2>(int)0&&vllm::_typeConvert<T1>::exists, void>::type "
        "vllm::fused_add_rms_norm_kernel<c10::BFloat16, (int)8, (bool)1>(T1 *)",
        "void flashinfer::norm::RMSNormKernel<8u>(float)",
        "_gemma_rmsnorm_kernel",
        "triton_red_fused__to_copy_add_addmm_mean_mul_pow_rsqrt_0",
        "_ZN7ck_tile6kentryILi1ENS_12Rmsnorm2dFwdINS_27Rmsnorm2dFwdPipelineOnePassINS_",
    ],
    "sampling": [
        "void flashinfer::sampling::TopPRenormProbKernel<1024u>(float*)",
        "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float, at::native::ArgMaxOps"
        "<float>, unsigned int, long, 4, 4> >(T3)",
        "void cub::DeviceRadixSortOnesweepKernel<cub::DeviceRadixSortPolicy<float, int> >(int*)",
    ],
    "other": [
        "triton_poi_fused_constant_pad_nd_moe_forward_0",
        "void fbgemm_gpu::permute_2D_lengths_kernel<int>(int)",
        "void copy_rows<cutlass::gemm::GemmShape<1>, vllm::Fp8KVCacheDataType>(AttentionParams)",
        "void at::native::distribution_elementwise_grid_stride_kernel<float, 4, "
        "at::native::templates::cuda::normal_kernel<at::CUDAGeneratorImpl*> >(int)",
        "void cub::DeviceRadixSortOnesweepKernel<cub::DeviceRadixSortPolicy<long, int> >(int*)",
        CLANG,
    ],
    "collective": [ALLREDUCE, "_ZN4vllm26cross_device_reduce_1stageIfLi2EEEvPf"],
}


@pytest.mark.parametrize("category", NAMES)
def test_categories(category):
    assert {name: category_of(name) for name in NAMES[category]} == dict.fromkeys(
        NAMES[category], category
    )


def test_demangling():
    assert demangled("_ZN4vllm4normIfLi8EEEvPT_") == "void vllm::norm<float, 8>(float*)"
    assert "aiter::add<" in demangled("_ZN5aiter3addIDF16bEEvPT_")
    assert "decimal" not in demangled("_ZN5aiter3addIDF16bEEvPT_")
    for name in ("f", "_Z", "_Z9cut", "_Z1f\0v", "_Z1\udc80v", CLANG):
        assert demangled(name) == name
    assert short_name(CLANG) == "sgl_hip::activation::act_and_mul_kernel"
    assert short_name("void (anonymous namespace)::store<2l>(Params)") == "store"


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("ncclKernel_AllReduce_RING_LL_Sum_float(ncclWorkElem)", "ALLREDUCE"),
        ("_Z33ncclDevKernel_AllReduce_bf16_RING24ncclDevKernelArgsStorageILm4096EE", "ALLREDUCE"),
        ("ncclSymkDevKernel_AllReduce_AGxLL_R_sum_bf16", "ALLREDUCE"),
        ("void vllm::cross_device_reduce_1stage<__nv_bfloat16, 2>(vllm::RankData*)", "ALLREDUCE"),
        ("inkling_ar_col_decode_kernel", "ALLREDUCE"),
        ("void vllm::cross_device_reduce_scatter<half, 8>()", "REDUCE_SCATTER"),
        ("ncclDevKernel_Broadcast_RING_LL", "OTHER"),
        ("inkling_attn_prologue_decode_kernel", "NONE"),
        ("triton_red_fused_add_all_reduce_rsqrt_1", "NONE"),
        ("void at::native::reduce_kernel<512, 1>()", "NONE"),
    ],
)
def test_collectives(name, kind):
    assert classify(name)[0] == Collective[kind]
