"""Where compute goes: names, categories, and their times."""

from dataclasses import replace

import numpy as np
import pytest

from gpuprobe.analysis.report import build_report
from gpuprobe.analysis.summary.kinds import kind_steps, summarise_kinds
from gpuprobe.model.kernels.categories import category_of
from gpuprobe.model.kernels.names import demangled, short_name
from gpuprobe.model.trace import CallKind, OperationKind
from gpuprobe.render.text.report import SCREEN_LINES, render_report
from tests.support.common import analysed, real_trace, unwrapped
from tests.support.timelines import ALLREDUCE, PREFILL, Timeline, analysis_of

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


def compute_of(*timelines, kind="decode"):
    return build_report(analysis_of(*timelines)).kinds[kind].compute


def model(slowdown=0, **process):
    line = Timeline(**process).label(0, name=PREFILL).call(1).ran(2, 900, "fused_moe_kernel")
    for start, gemm in ((1000, 100), (2000, 200)):
        line.label(start).call(start + 1, kind=CallKind.GRAPH)
        line.ran(start + 10, start + 10 + gemm + slowdown)
        # Launched early, it waits until 300 for its predecessor.
        line.ran(start + 290, start + 300, "rms_norm").ran(start + 295, start + 310, "rms_norm")
        line.ran(start + 10, start + 40, "paged_attention", stream=8)
        line.ran(start + 400, start + 500, ALLREDUCE)
        line.ran(start + 500, start + 600, "gemm", kind=OperationKind.MEMORY)
    return line


def test_times_and_counts_per_step_for_each_kind():
    compute = compute_of(model())
    assert (compute.steps, compute.kernel_ns_per_step, compute.complete) == (2, 200, True)
    assert [(k.name, k.ns_per_step, k.count_per_step, k.share) for k in compute.top_kernels] == [
        ("gemm", 150, 1, 0.75),
        ("paged_attention", 30, 1, 0.15),
        ("rms_norm", 20, 2, 0.1),
    ]
    times = {name: found.ns_per_step for name, found in compute.categories.items()}
    absent = dict.fromkeys(("moe", "quantisation", "sampling", "other"), 0)
    assert times == {"gemm": 150, "attention": 30, "norm": 20} | absent
    assert compute_of(model(), kind="prefill").categories["moe"].ns_per_step == 898


def test_it_is_the_median_ranks_and_ranks_are_not_added():
    compute = compute_of(model(60, pid=1), model(0, pid=2), model(20, pid=3))
    assert (compute.rank, compute.categories["gemm"].ns_per_step) == (2, 170)


def test_narrow_columns_do_not_overflow():
    line = model()
    line.names += [""] * 100
    (rank,) = analysis_of(line).ranks
    operations = rank.work.operations
    narrow = {name: getattr(operations, name).astype(np.int8) for name in ("name", "kind")}
    steps = rank.work.step_of_operation.astype(np.int8)
    work = replace(rank.work, operations=replace(operations, **narrow), step_of_operation=steps)
    assert summarise_kinds(kind_steps([replace(rank, work=work)])) == summarise_kinds(
        kind_steps([rank])
    )


@pytest.mark.parametrize("kind", [OperationKind.OPAQUE_GRAPH, OperationKind.KERNEL])
def test_what_hidden_or_nameless_kernels_may_hold_is_not_zero(kind):
    line = Timeline().label(0).call(1, kind=CallKind.GRAPH).ran(10, 2_000_010, "", kind=kind)
    assert compute_of(line).kernel_ns_per_step is None
    assert "Kernel time by category: not known" in render_report(build_report(analysis_of(line)))
    compute = compute_of(line.call(2).ran(3_000_000, 3_500_000))
    assert (compute.complete, compute.hidden_ns_per_step) == (False, 2_000_000)
    known = {name: c.ns_per_step for name, c in compute.categories.items() if c.share is not None}
    assert known == {"gemm": 500_000}
    assert compute.categories["attention"].ns_per_step is None
    text = unwrapped(render_report(build_report(analysis_of(line))))
    assert "2.00 ms of hidden kernels is not known. Of the other 0.50 ms a step: GEMM 100%" in text


def test_a_name_stays_text_and_is_whole_in_json():
    name = "\x1b[2Jgemm" + "x" * 300
    report = build_report(analysis_of(Timeline().label(0).call(1).ran(2, 9, name)))
    assert report.kinds["decode"].compute.top_kernels[0].name == name
    text = render_report(report)
    assert "\x1b" not in text and r"\x1b[2Jgemmxxx" in text
    assert max(map(len, text.splitlines())) == 100


def test_caveats_outrank_kernels_on_a_full_screen():
    def text_with(caveats):
        report = build_report(analysis_of(model()))
        report.caveats = [f"Caveat {number}." for number in range(caveats)]
        text = render_report(report)
        assert len(text.splitlines()) <= SCREEN_LINES
        return text

    assert "paged_attention" in text_with(1)
    for count in range(1, SCREEN_LINES):
        text = text_with(count)
        assert "Kernel time" in text and "Caveat 0." in text
        assert not ("1x  GEMM" in text and "more, listed by" in text)
    assert "more, listed by" in text


def test_the_rtx_3090s_categories_sum_to_its_compute_time():
    analysis = analysed(real_trace("kineto/vllm-full-decode-rtx3090.json.gz"))
    compute = build_report(analysis).kinds["decode"].compute
    rows = [row for row in analysis.ranks[0].rows() if row["kind"] == "decode"]
    mean = np.mean([row["compute_ns"] for row in rows])
    assert compute.kernel_ns_per_step == pytest.approx(mean, rel=1e-3)
    assert list(compute.categories)[:3] == ["moe", "gemm", "sampling"]
    top = compute.top_kernels[0]
    # Two for each of the model's 24 layers.
    assert (top.short_name, top.count_per_step) == ("marlin_moe_wna16::Marlin", 48)
