"""Bytes, shares and the floor, on steps whose times and weights are written out by hand."""

import json
from contextlib import nullcontext

import pytest
from msgspec.structs import replace
from pytest import approx

import gpuprobe
from gpuprobe.analysis.report import build_report
from gpuprobe.api.frames import kernels_frame
from gpuprobe.model.trace import CallKind
from gpuprobe.model.weights import Experts, LayerWeights, Peak, Weight, Weights
from gpuprobe.render.text.report import render_report
from gpuprobe.util.errors import GpuprobeError
from tests.support.commands import invoke
from tests.support.common import SHARED, need, real_trace, run
from tests.support.timelines import Timeline, analysis_of

US, MB = 1000, 10**6
PEAK = Peak(1e12, "given")  # A megabyte takes a microsecond.
ATTENTION = [("rms_norm", 2), ("gemm", 20), ("flash_fwd", 10), ("gemm", 10), ("rms_norm", 2)]
DENSE = [*ATTENTION, ("gemm", 40), ("act_and_mul", 2), ("gemm", 25)]
MOE = [*ATTENTION, ("gemm", 20), ("moe_align_block_size", 2), ("fused_moe_kernel", 100)]
ENDING = [("rms_norm", 2), ("gemm", 100), ("argmax", 5)]
LAYERS = 4


def weight(megabytes, bits=16):
    return Weight(round(megabytes * MB), round(megabytes * MB * 8 / bits))


def weights(layers=LAYERS, moe=False, source="config", bits=16, **attention):
    sizes = {"qkv_proj": 10, "o_proj": 8}
    sizes |= {"router": 0.1, "experts": 160} if moe else {"gate_up_proj": 30, "down_proj": 15}
    operators = {name: weight(size, bits) for name, size in sizes.items()}
    more = {"kv_bytes_per_token": 1000, "experts": Experts(16, 16, 2) if moe else None} | attention
    own = [LayerWeights(index, "attention", operators, **more) for index in range(layers)]
    return Weights(source, "Toy", own, {"embedding": weight(90), "lm_head": weight(90)})


def analysed(held, layer=DENSE, requests=1, context=None, peak=PEAK, kernels=None, label=None):
    line, now = Timeline(weights=held, peak=peak), 0
    label = label or f"execute_context_0(0)_generation_{requests}({requests})"
    for _ in range(5):
        line.label(now, now + 10, label).call(now + 1, kind=CallKind.GRAPH)
        now += 10 * US
        for name, us in kernels or [*layer * LAYERS, *ENDING]:
            line.ran(now, now := now + us * US, name)
    analysis = analysis_of(line)
    if context:
        steps = analysis.ranks[0].steps
        steps["context_tokens"] = steps["index"] * 0 + context
    return analysis


def model_of(*arguments, **options):
    (kind,) = build_report(analysed(*arguments, **options)).kinds.values()
    return kind.model


def row(model, name):
    return next(cost for cost in model.operators if cost.name == name)


def test_each_operator_has_its_bytes_and_share():
    model = model_of(weights())
    shares = {cost.name: cost.share_of_peak for cost in model.operators if cost.share_of_peak}
    assert shares == approx(
        {"qkv_proj": 0.5, "o_proj": 0.8, "gate_up_proj": 0.75, "down_proj": 0.6, "lm_head": 0.9}
    )
    assert row(model, "qkv_proj").ns_by_layer == [20 * US] * LAYERS
    # The embedding is not read, and the KV cache is not known.
    assert (model.bytes_per_step, model.floor_ns) == approx((342 * MB, 342 * US))
    assert model.share_of_peak == approx(342 / 561)
    assert row(model, "attention").bytes_per_step is None and "KV cache" in model.notes[0]


def test_without_weights_or_a_peak_nothing_is_zero():
    bare, no_peak = model_of(None), model_of(weights(), peak=None)
    assert {cost.bytes_per_step for cost in bare.operators} == {bare.floor_ns} == {None}
    assert {cost.share_of_peak for cost in no_peak.operators} == {no_peak.floor_ns} == {None}
    assert row(no_peak, "o_proj").bytes_per_s == approx(8e11)
    assert "--model" in render_report(build_report(analysed(None)))
    assert "--bandwidth" in render_report(build_report(analysed(weights(), peak=None)))


@pytest.mark.parametrize(
    ("requests", "window", "tokens"),
    [(1, None, (900, 900)), (1, 100, (100, 100)), (3, 100, (100, 300)), (3, 500, (500, 900))],
)
def test_the_kv_cache_follows_the_context_and_the_window(requests, window, tokens):
    model = model_of(weights(window=window), requests=requests, context=900)
    attention = row(model, "attention")
    least, most = (1000 * LAYERS * count for count in tokens)
    assert (attention.bytes_per_step, attention.most_bytes_per_step) == (least, most)
    assert (model.bytes_per_step, model.notes) == (342 * MB + least, [])


@pytest.mark.parametrize(("requests", "experts"), [(1, 2), (3, 6), (20, 16)])
def test_the_experts_that_a_batch_reads_are_a_range(requests, experts):
    found = row(model_of(weights(moe=True), MOE, requests), "experts")
    each = 10 * MB * LAYERS
    assert (found.bytes_per_step, found.most_bytes_per_step) == (2 * each, experts * each)
    assert (found.most_share_of_peak, found.caveat) == (approx(min(experts / 10.2, 1)), None)


def test_a_rank_reads_its_part_of_the_experts():
    held = weights(moe=True, experts=Experts(total=64, held=16, per_token=2))
    assert row(model_of(held, MOE), "experts").bytes_per_step == 5 * MB * LAYERS


def test_a_small_matrix_is_told_by_its_latency():
    assert row(model_of(weights(moe=True), MOE), "router").note == "20.0 µs a layer to read 100 KB"


def test_over_the_peak_is_said_and_a_refuted_floor_is_withheld():
    some = model_of(weights(), peak=Peak(0.85e12, "given"))
    assert [cost.name for cost in some.operators if cost.caveat == "above_peak"] == ["lm_head"]
    assert "a cache served" in " ".join(some.notes) and some.floor_ns
    assert "so it may be too high" in some.notes[-1]
    wrong = model_of(weights(), peak=Peak(0.5e12, "given"))
    assert wrong.floor_ns is None and "There is no floor" in " ".join(wrong.notes)


@pytest.mark.parametrize(
    ("requests", "bits", "caveat"),
    [(63, 16, None), (64, 16, "arithmetic"), (15, 4, None), (16, 4, "arithmetic")],
)
def test_a_large_batch_may_be_bound_by_arithmetic(requests, bits, caveat):
    assert row(model_of(weights(bits=bits), requests=requests), "qkv_proj").caveat == caveat


@pytest.mark.parametrize(("peak", "caveat"), [(1e12, None), (2e12, "arithmetic")])
def test_with_no_batch_size_only_a_fast_projection_rules_arithmetic_out(peak, caveat):
    model = model_of(weights(), peak=Peak(peak, "given"), label="ProfilerStep#1")
    assert row(model, "qkv_proj").caveat == caveat


def test_bytes_count_only_where_the_kernels_were_named():
    odd = [*ATTENTION, ("mystery", 67)]
    model = model_of(weights(), kernels=[*DENSE, *odd, *DENSE, *DENSE, *ENDING])
    down = row(model, "down_proj")
    assert (down.bytes_per_step, down.share_of_peak) == approx((45 * MB, 0.6))
    assert model.floor_ns == approx(342 * US)


def test_no_bound_is_above_the_floor():
    report = build_report(analysed(weights()), target=5000)
    at_floor = approx(1e6 / 342)
    assert report.ceilings.floor_tokens_per_second == at_floor
    assert max(c.tokens_per_second for c in report.ceilings.without.values()) == at_floor
    assert report.target.verdict == "out_of_reach"
    assert build_report(analysed(None)).ceilings.without["compute"].tokens_per_second > 9e4


@pytest.mark.parametrize(
    ("held", "layer", "words"),
    [
        (weights(5), DENSE, "it has 5 layers on this rank, and the trace has 4"),
        (weights(moe=True), DENSE, "layer 0 has MoE, and the trace's has a dense MLP"),
        (weights(), MOE, "layer 0 has a dense MLP, and the trace's has MoE"),
        (weights(), [("gemm", 5), ("relu", 1)], "the trace has no attention kernel"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(held, layer, words):
    with pytest.raises(GpuprobeError, match=words):
        model_of(held, layer)


@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        ({}, None),
        ({"vocabulary": 7990, "tensor_parallel": 8}, None),
        ({"vocabulary": 1000, "tensor_parallel": 8}, None),  # Its lm_head was not split.
        ({"vocabulary": 4000, "tensor_parallel": 8}, "4,000, and the trace's lm_head is 1,000"),
        ({"hidden_size": 1024}, "hidden size is 1,024, and the trace's o_proj is 1,000 wide"),
        ({"hidden_size": 512}, "hidden size is 512"),
    ],
)
def test_a_model_must_have_the_shapes_that_the_trace_shows(sizes, words):
    analysis = analysed(replace(weights(), **{"hidden_size": 1000, "vocabulary": 1000} | sizes))
    analysis.ranks[0].work.operations.output_width[:] = 1000
    with pytest.raises(GpuprobeError, match=words) if words else nullcontext():
        assert build_report(analysis).kinds["decode"].model.floor_ns == approx(342 * US)


@pytest.mark.parametrize(
    ("kernel", "bits", "source", "note", "has_floor"),
    [
        ("marlin::Marlin<half>", 16, "config", "its kernel is for quantised weights", False),
        ("marlin::Marlin<half>", 16, "recorded", None, True),
        ("marlin::Marlin<half>", 4, "config", None, True),
        ("nvjet_tst_64x8_TNT", 8, "headers", "its kernel is for unquantised weights", True),
        ("nvjet_tst_64x8_TNT", 16, "config", None, True),
    ],
)
def test_kernels_for_another_width_put_the_model_in_doubt(kernel, bits, source, note, has_floor):
    layer = [(kernel if name == "gemm" else name, us) for name, us in DENSE]
    report = build_report(analysed(weights(bits=bits, source=source), layer), target=5000)
    model = report.kinds["decode"].model
    assert (row(model, "o_proj").note, bool(model.floor_ns)) == (note, has_floor)
    assert any("Kernels for" in text for text in model.notes) == bool(note)
    assert any(change.operators for change in report.plan.changes) == (not note)


@pytest.mark.parametrize(("peak", "is_doubted"), [(2e12, False), (2.5e12, True)])
def test_a_slow_lm_head_puts_the_model_in_doubt(peak, is_doubted):
    kernels = [*DENSE * LAYERS, ("rms_norm", 2), ("gemm", 200), ("argmax", 5)]
    model = model_of(weights(), kernels=kernels, peak=Peak(peak, "given"))
    assert any("Even lm_head" in note for note in model.notes) == is_doubted


def test_two_passes_in_a_step_are_not_taken_for_half_the_bandwidth():
    model = model_of(weights(), kernels=[("embedding", 1), *DENSE * LAYERS, *ENDING] * 2)
    assert row(model, "o_proj").count_per_step == 2 * LAYERS
    assert {cost.bytes_per_step for cost in model.operators} == {None}
    assert model.floor_ns == approx(342 * US) and "holds 2 passes" in model.notes[0]


def test_shared_experts_beside_nameless_ones_are_no_dense_mlp():
    def beside(us):
        return [*ATTENTION, ("mystery", 2), ("enigma", us), *DENSE[len(ATTENTION) :]]

    names = {cost.name for cost in model_of(weights(moe=True), beside(100)).operators}
    assert "unassigned" in names and not {"gate_up_proj", "down_proj"} & names
    assert row(model_of(weights(), beside(2)), "down_proj").ns_per_step == 25 * US * LAYERS


def test_experts_whose_products_have_no_known_name_have_no_bytes():
    experts = row(model_of(weights(moe=True), [*MOE[:-1], ("mystery", 100)]), "experts")
    assert (experts.ns_per_step, experts.bytes_per_step) == (2 * US * LAYERS, None)


def test_a_stage_has_the_same_layer_numbers_everywhere():
    held = weights()
    held.layers = [replace(layer, index=layer.index + 12) for layer in held.layers]
    assert model_of(held).first_layer == 12
    assert set(kernels_frame(analysed(held)).layer.dropna()) == {12, 13, 14, 15}


def test_a_plan_says_why_a_row_passes_the_floor():
    peak = Peak(0.9e12, "given")
    kernels = [(name, us if name == "gemm" else 1) for name, us in [*DENSE * LAYERS, *ENDING]]
    plan = build_report(analysed(weights(), kernels=kernels, peak=peak), target=9000).plan
    assert plan.changes[0].tokens_per_second > 1e6 / 380
    assert plan.notes[0].startswith("Row 1 passes 2,632 tokens/s") and "0.24 ms" in plan.notes[0]
    assert not any("passes" in n for n in build_report(analysed(None), target=2000).plan.notes)


@pytest.mark.parametrize(
    ("requests", "words"), [(1, "reading below peak"), (128, "where arithmetic may be the limit")]
)
def test_a_plan_does_not_blame_bandwidth_at_a_large_batch(requests, words):
    text = build_report(analysed(weights(), requests=requests), target=5000).plan.beyond_floor
    assert f"0.14 ms {words}" in text and text.count("below peak") == (requests == 1)


@pytest.mark.parametrize(("label", "is_offered"), [(None, True), ("ProfilerStep#1", False)])
def test_speculation_is_offered_only_to_a_language_model(label, is_offered):
    plan = build_report(analysed(None, kernels=[("gemm", 100)] * 10, label=label), target=1500).plan
    assert [change.id for change in plan.changes] == ["speculation"] * is_offered


def test_recorded_weights_that_do_not_fit_give_no_bytes():
    model = model_of(weights(5, source="recorded"))
    assert model.bytes_per_step is None and "does not fit" in model.notes[0]


def test_an_unknown_architecture_gets_totals():
    totals = {"embedding": weight(90), "lm_head": weight(90), "unassigned": weight(200)}
    held = Weights("headers", "Odd", [], totals)
    model = model_of(held)
    assert (model.floor_ns, row(model, "qkv_proj").bytes_per_step) == (approx(290 * US), None)
    assert model_of(held, MOE).floor_ns is None


def test_a_model_that_goes_unused_is_told_of():
    report = build_report(analysed(weights(), kernels=[("", 5)] * 30))
    assert report.caveats[0].startswith("--model was not used")


def test_all_lists_every_kernel_under_its_operator():
    text = render_report(build_report(analysed(weights())), whole=True)
    listed = text.partition("Every kernel, by operator (means)\n")[2].partition("\n\n")[0]
    found = {tuple(line.split()[2:]) for line in listed.splitlines()}
    assert {
        ("4x", "qkv_proj", "gemm"),
        ("1x", "lm_head", "gemm"),
        ("9x", "norm", "rms_norm"),
    } < found
    assert len(found) == 9 and "inferred" in text


def real_models():
    return need(SHARED / "models", "it holds the models behind the real traces")


@pytest.mark.parametrize(
    "name",
    [
        "kineto/vllm-full-decode-rtx3090.json.gz",
        "kineto/sglang-decode-rocm.json.gz",
        "kineto/vllm-full-decode-rocm.json.gz",
        "kineto/vllm-eager-tp8-rank0-b200.json.gz",
    ],
)
def test_real_traces_have_the_expected_operators(name):
    trace = real_trace(name)
    expected = json.loads((real_models() / "expected.json").read_text())[name]
    given = ("--model", real_models() / expected["model"]) if "model" in expected else ()
    report = json.loads(invoke("report", trace, *given, "--format", "json").stdout)
    kind = report["kinds"][expected["kind"]]
    model, whole = kind["model"], kind["compute"]["kernel_ns_per_step"]
    rows = {cost["name"]: cost for cost in model["operators"]}
    assert (model["layers"], model["source"]) == (expected["layers"], "inferred")
    for field in "ns_per_step", "bytes_per_step":
        wanted = expected.get(field, {})
        assert {name: rows[name][field] for name in wanted} == approx(wanted, rel=0.03)
    if given:
        assert model["peak_bytes_per_s"] == expected["peak_bytes_per_s"]
    assert sum(cost["ns_per_step"] for cost in rows.values()) == approx(whole)
    assert rows["unassigned"]["ns_per_step"] < whole / 10


def test_the_wrong_model_for_a_real_trace_is_exit_2():
    trace = real_trace("kineto/vllm-full-decode-rtx3090.json.gz")
    result = run("report", trace, "--model", real_models() / "qwen3-8b")
    assert (
        result.returncode == 2 and "36 layers on this rank, and the trace has 24" in result.stderr
    )
    with pytest.raises(GpuprobeError, match="does not fit"):
        gpuprobe.load(trace, model=real_models() / "qwen3-8b")
