"""The track of layers in a Perfetto file. A kernel's name gives its labels, as in "0/norm"."""

import numpy as np
import pytest

from gpuprobe.analysis import tracks
from gpuprobe.analysis.layers import Labels
from gpuprobe.model.operators import Operator
from gpuprobe.model.trace import CallKind
from gpuprobe.model.weights import LayerWeights, Weights
from gpuprobe.render.perfetto import render_perfetto
from gpuprobe.util import columns
from tests.support.commands import give_input, invoke
from tests.support.common import analysed, real_part, real_trace
from tests.support.perfetto_file import parse, query
from tests.support.timelines import Timeline, analysis_of


@pytest.fixture
def labelled(monkeypatch):
    """A name may go on with "/draft" or "/marked". Any mark makes the layers recorded."""

    def by_name(rank):
        parts = [rank.process.names[name].split("/") for name in rank.work.operations.name]
        weights = rank.process.weights
        is_marked = np.array(["marked" in part for part in parts])
        return Labels(
            layer=np.array([int(part[0] or -1) for part in parts], np.int16),
            operator=np.array([Operator[part[1].upper()] for part in parts], np.int8),
            is_marked=is_marked,
            is_draft=np.array(["draft" in part for part in parts]),
            layers=np.ones(len(rank.markers), np.int64),
            passes=np.ones(len(rank.markers), np.int64),
            source="recorded" if is_marked.any() else "inferred",
            first_layer=weights.layers[0].index if weights else 0,
        )

    monkeypatch.setattr(tracks, "label_kernels", by_name)


def step_of(*kernels, line=None, at=0):
    """A kernel is a name, which takes 10, or a name, a start, an end and a stream."""
    line = (line or Timeline()).label(at).call(at, kind=CallKind.GRAPH)
    for place, one in enumerate(kernels, 1):
        name, start, end, stream = (
            (one, 10 * place, 10 * place + 10, 7) if type(one) is str else one
        )
        line.ran(at + start, at + end, name, stream)
    return line


def drawn(line):
    return parse(b"".join(render_perfetto(analysis_of(line))))


def outline(file):
    return {
        (s.holder.name if s.holder else None, s.name, *s.span) for s in file.of("layer", "operator")
    }


def test_operators_nest_in_their_layers(labelled):
    names = ["/embedding", "0/norm", "0/o_proj", "0/o_proj", "0/unassigned", "1/norm"]
    file = drawn(step_of(*names, "/unassigned", "/lm_head"))
    assert outline(file) == {
        (None, "embedding", 10, 20),
        (None, "layer 0", 20, 60),
        ("layer 0", "norm", 20, 30),
        ("layer 0", "o_proj", 30, 50),
        (None, "layer 1", 60, 70),
        ("layer 1", "norm", 60, 70),
        (None, "lm_head", 80, 90),
    }
    assert {s.track for s in file.of("layer", "operator")} == {"Inferred layers"}
    assert [s.arguments for s in file.of("layer")] == [{"step": 0, "layer": n} for n in (0, 1)]


def test_in_recorded_layers_an_inferred_operator_says_so(labelled):
    file = drawn(step_of("0/attention/marked", "0/o_proj", "0/unassigned", "/unassigned"))
    assert [(s.track, s.name) for s in file.of("operator")] == [
        ("Layers", "attention"),
        ("Layers", "o_proj (inferred)"),
    ]
    operators = [s.arguments.get("operator") for s in file.of("kernel")]
    assert operators == ["attention", "o_proj (inferred)", None, None]


def test_each_pass_of_a_draft_model_is_told_apart(labelled):
    draft = ["0/attention/draft", "/lm_head/draft"]
    file = drawn(step_of("0/attention", *draft, *draft))
    assert [(s.name, *s.span, s.arguments.get("draft")) for s in file.of("layer")] == [
        ("layer 0", 10, 20, None),
        ("draft layer 0", 20, 30, True),
        ("draft layer 0", 40, 50, True),
    ]
    assert [s.name for s in file.of("operator")] == [
        "attention",
        *["draft attention", "draft lm_head"] * 2,
    ]


def test_a_pipeline_stage_s_layers_have_their_numbers_in_the_whole_model(labelled):
    weights = Weights("recorded", None, [LayerWeights(40, "attention", {})], {})
    file = drawn(step_of("0/norm", "/lm_head", "0/norm/draft", line=Timeline(weights=weights)))
    assert [s.name for s in file.of("layer")] == ["layer 40", "draft layer 0"]
    assert [s.arguments["layer"] for s in file.of("layer")] == [40, 0]


def test_what_overlaps_on_another_stream_keeps_its_own_times(labelled):
    line = step_of(
        *(("0/experts", 10, 50, 7), ("0/shared_experts", 12, 20, 8), ("1/norm", 45, 60, 8)),
        *(("0/norm", 50, 55, 7), ("1/o_proj", 60, 70, 8)),
    )
    file = drawn(line)
    assert outline(file) == {
        (None, "layer 0", 10, 55),
        ("layer 0", "experts", 10, 50),
        (None, "shared_experts", 12, 20),
        ("layer 0", "norm", 50, 55),
        (None, "layer 1", 45, 70),
        ("layer 1", "norm", 45, 60),
        ("layer 1", "o_proj", 60, 70),
    }
    assert file.of("operator")[1].arguments == {"step": 0, "layer": 0}


def test_only_the_chosen_steps_have_layers(labelled, monkeypatch):
    give_input(monkeypatch, step_of("0/norm", line=step_of("0/norm"), at=100))
    file = parse(invoke("report", "x", "--format", "perfetto", "--index", 1).stdout_bytes)
    assert outline(file) == {(None, "layer 0", 110, 120), ("layer 0", "norm", 110, 120)}


def test_a_real_decode_step_has_its_24_layers():
    analysis = analysed(real_trace("kineto/vllm-full-decode-rtx3090.json.gz"))
    file = parse(b"".join(render_perfetto(analysis)))
    layers = [s for s in file.of("layer") if s.arguments["step"] == 8]
    assert [s.name for s in layers] == [f"layer {number}" for number in range(24)]
    for layer in layers:
        held = [s.name for s in file.of("operator") if s.holder is layer]
        assert held.index("qkv_proj") < held.index("attention") < held.index("o_proj")


def tangled():
    """On three streams, with many equal times and kernels that take none."""
    line, random = Timeline(), np.random.default_rng(0)
    for step in range(4):
        starts = np.sort(random.integers(1, 300, 150))
        layers = (starts + random.integers(0, 30, 150)) // 40
        operators = random.choice(["norm", "experts", "unassigned"], 150)
        kernels = [
            (f"{layer}/{operator}", start, start + random.integers(0, 6), random.integers(3))
            for start, layer, operator in zip(starts, layers, operators, strict=True)
        ]
        step_of(*kernels, line=line, at=280 * step)
    return line


@pytest.mark.parametrize("block_rows", [1, 7, 1000])
def test_every_kernel_lies_in_its_layer_and_its_operator(labelled, monkeypatch, block_rows):
    monkeypatch.setattr(columns, "_BLOCK_ROWS", block_rows)
    file = drawn(tangled())
    spans = {}
    for one in file.of("layer", "operator"):
        of = (one.holder or one).arguments
        spans.setdefault((of["step"], of["layer"], one.name), []).append(one.span)
    assert len(file.of("layer")) == sum(key[2].startswith("layer") for key in spans)
    for kernel in file.of("kernel"):
        step, layer = kernel.arguments["step"], int(kernel.name.partition("/")[0])
        operator = kernel.arguments.get("operator", "").removesuffix(" (inferred)")
        for name in filter(None, (f"layer {layer}", operator)):
            assert any(a <= kernel.start and kernel.end <= b for a, b in spans[step, layer, name])
    assert {bool(s.holder) for s in file.of("operator")} == {True, False}


def test_the_trace_processor_nests_them_alike(labelled):
    real_part("perfetto")
    trace = b"".join(render_perfetto(analysis_of(tangled())))
    rows = query(
        trace,
        """
        SELECT coalesce(holder.name, '') AS holder, own.name AS name, own.dur AS ns FROM slice own
            LEFT JOIN slice holder ON own.parent_id = holder.id
            WHERE own.category IN ('layer', 'operator')
        UNION ALL SELECT 'error', name, value FROM stats WHERE value > 0 AND severity != 'info'""",
    )
    slices = parse(trace).of("layer", "operator")
    expected = [(s.holder.name if s.holder else "", s.name, s.end - s.start) for s in slices]
    assert sorted((row.holder, row.name, row.ns) for row in rows) == sorted(expected)
