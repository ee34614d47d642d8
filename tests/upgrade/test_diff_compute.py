"""What `diff` names under compute. All but the real traces is synthetic."""

import base64
import json
import re

import msgspec
import numpy as np
import pytest
from markdown_it import MarkdownIt

from gpuprobe.analysis.steps import analyse
from gpuprobe.analysis.summary.selection import Selection
from gpuprobe.model.trace import OperationKind, Trace
from gpuprobe.render.comparison_markdown import render_markdown
from gpuprobe.render.comparison_tables import compute_table
from gpuprobe.render.html.comparison import render_comparison_html
from gpuprobe.render.json_text import render_document
from gpuprobe.render.text.comparison import render_comparison
from gpuprobe.upgrade.diff.sides import side_of_result
from gpuprobe.upgrade.results.kernel_times import IN_A_FILE, Room
from gpuprobe.upgrade.results.read import read_result
from gpuprobe.upgrade.results.result import Row
from gpuprobe.upgrade.results.sample import sample_steps
from gpuprobe.util.errors import InputError
from tests.support.common import real_trace, run, unwrapped
from tests.support.comparisons import LOAD, acceptance, diff, noisy_ranks, side
from tests.support.models.steps import (
    ATTENTION,
    GEMM,
    LAYER,
    LAYERS,
    Kernel,
    changed,
    model_steps,
    without_contexts,
)
from tests.support.served_steps import US
from tests.support.timelines import ALLREDUCE
from tests.support.torch_traces import with_slower_kernels

RTX = "kineto/vllm-full-decode-rtx3090.json.gz"


def compute_of(comparison):
    """It also checks that the parts sum, in the document and in the table."""
    attribution = comparison.rows[0].step_time.attribution
    found = attribution.compute
    parts = [found.rest_ns, found.overlap_ns, found.sampling_ns]
    for group in found.groups:
        parts += [group.rest_ns, *(kernel.ns.change for kernel in group.kernels)]
    assert sum(parts) == pytest.approx(attribution.parts["compute"].change, abs=1e-3)
    for whole in (False, True):
        rows = compute_table(comparison, comparison.rows[0], whole).rows
        shown = [float(row[3]) for row in rows if not row[0].startswith(" ")] or [0]
        assert sum(shown[:-1]) == pytest.approx(shown[-1], abs=0.0005 * (len(shown) + 2))
    return found


def between(old, new, **options):
    return compute_of(diff(model_steps(old, **options), model_steps(new, **options)))


def listed(changes):
    return [(c.name, c.outcome, round(c.ns.change / US), c.old_count, c.new_count) for c in changes]


def test_one_attention_kernel_of_a_real_trace_made_12_times_slower_comes_first(tmp_path):
    name = "kernel_unified_attention_3d"
    new = with_slower_kernels(real_trace(RTX), tmp_path / "new.json", name.__eq__, 12)
    document = json.loads(run("diff", real_trace(RTX), new, "--format", "json").stdout)
    attribution = document["rows"][0]["step_time"]["attribution"]
    (group,) = attribution["compute"]["groups"]
    (kernel,) = group["kernels"]
    assert (group["name"], group["inferred"], kernel["name"]) == ("attention", True, name)
    assert (kernel["outcome"], kernel["old_count"], kernel["new_count"]) == ("slower", 24, 24)
    assert kernel["ns"]["new"] == pytest.approx(12 * kernel["ns"]["old"], rel=0.001)
    assert kernel["ns"]["change"] == pytest.approx(attribution["parts"]["compute"]["change"], 0.001)
    text = run("diff", real_trace(RTX), new).stdout
    assert "compute: +1.1 ms a step, mostly in attention (inferred)." in unwrapped(text)
    assert re.search(rf"kernels a step\n  attention \(inferred\) .*\n    {name} .*slower\n", text)


def test_a_kernel_replaced_by_another():
    (group,) = between(LAYER, changed("attention", name="paged_attention_v9", us=40)).groups
    assert listed([group, *group.kernels]) == [
        ("attention", "faster", -240, 4, 4),
        (ATTENTION, "vanished", -400, 4, 0),
        ("paged_attention_v9", "appeared", 160, 0, 4),
    ]
    assert not group.inferred


def test_a_replacement_that_takes_as_long_is_listed_and_told_from_its_twin():
    new = changed("attention", name=ATTENTION.replace("64", "256"))
    comparison = diff(model_steps(), model_steps(new))
    (group,) = compute_of(comparison).groups
    assert (group.outcome, len(group.kernels)) == ("level", 2)
    assert re.search(r"\[256>>.*appeared\n.*\[64>>.*vanished", render_comparison(comparison))


@pytest.mark.parametrize(
    ("us", "outcome", "added"), [(100, "slower", 400), (50, "count-changed", 0)]
)
def test_a_count_that_doubles(us, outcome, added):
    twice = changed("attention", *[Kernel("attention", ATTENTION, us)] * 2)
    (group,) = between(LAYER, twice).groups
    assert listed(group.kernels) == [(ATTENTION, outcome, added, 4, 8)]


@pytest.mark.parametrize("marked", [True, False])
def test_one_gemm_serves_several_operators(marked):
    times = {"o_proj": 200, "down_proj": 300}
    new = [kernel._replace(us=times.get(kernel.operator, kernel.us)) for kernel in LAYER]
    groups = between(LAYER, new, marked=marked).groups
    assert listed(groups) == [("down_proj", "faster", -600, 4, 4), ("o_proj", "slower", 200, 4, 4)]
    assert [(g.kernels[0].name, g.inferred) for g in groups] == [(GEMM, not marked)] * 2


def test_without_layers_kernels_are_grouped_by_category():
    comparison = diff(side(*noisy_ranks(1)), side(*noisy_ranks(2, compute0=1.2, compute1=1.2)))
    found = compute_of(comparison)
    assert (found.by, [(g.name, g.inferred) for g in found.groups]) == (
        "category",
        [("gemm", False)],
    )
    assert [kernel.name for kernel in found.groups[0].kernels] == ["gemm"], "and no allreduce"
    assert "mostly in gemm kernels." in comparison.rows[0].judgements[-1].message


def test_layers_on_one_side_only_do_not_make_every_operator_vanish():
    no_attention = [kernel for kernel in LAYER if kernel.operator not in ("attention", "kv_write")]
    found = between(LAYER, no_attention, marked=False)
    assert (found.by, listed(found.groups)) == ("category", [("attention", "faster", -440, 12, 4)])
    assert "only in the old run" in found.notes[0]


def stored(tmp_path, name, process, room=IN_A_FILE):
    steps = Selection(analyse(Trace([process])).ranks, lambda rank: rank.not_empty)
    result = acceptance()
    result.rows = [Row(name="single", status="exercised", load=LOAD)]
    result.rows[0].steps = sample_steps(steps, room)
    (path := tmp_path / f"{name}.json").write_text(render_document(result))
    return path


def saved_diff(*paths):
    return diff(*(side_of_result("", read_result(path)) for path in paths))


def test_a_kernel_that_lost_its_operator_has_not_vanished(tmp_path):
    old, new = stored(tmp_path, "old", model_steps()), tmp_path / "new.json"
    new.write_text(old.read_text().replace('"operator": "rope"', '"operator": "unassigned"'))
    found = compute_of(saved_diff(old, new))
    assert (found.groups, "known in only one run" in found.notes[0]) == ([], True)


def test_a_slower_kernel_that_another_stream_hides_is_offset_by_overlap():
    def layer(us):
        beside = Kernel("gate_up_proj", "side_gemm", us, beside=True)
        return changed("gate_up_proj", LAYER[7], beside)

    comparison = diff(model_steps(layer(100)), model_steps(layer(300)))
    found = compute_of(comparison)
    assert listed(found.groups[0].kernels) == [("side_gemm", "slower", 800, 4, 4)]
    assert found.overlap_ns == pytest.approx(-800 * US)
    assert re.search(r"Overlap between streams +-0.800", render_comparison(comparison))


def test_copies_are_compute_and_collectives_are_not():
    copy = Kernel("unassigned", "Memcpy DtoD", 25, kind=OperationKind.MEMORY)
    found = between(LAYER, [*LAYER[:-1], copy, LAYER[-1], Kernel("unassigned", ALLREDUCE, 500)])
    assert listed(found.groups) == [("copies", "appeared", 100, 0, 4)]
    assert found.overlap_ns == found.rest_ns == 0


def test_kernels_are_compared_on_the_matched_steps():
    requests = np.repeat([1, 8], 20)
    # Attention's time follows `contexts`, which are then hidden: only the batch tells steps apart.
    old, new = (model_steps(contexts=r * 1000, requests=r) for r in (requests, requests[15:]))
    comparison = diff(old, without_contexts(new))
    assert comparison.rows[0].step_time.whole.old_context_tokens is None
    found = compute_of(comparison)
    assert (found.groups, found.rest_ns) == ([], pytest.approx(0, abs=1))


def test_of_several_ranks_it_is_the_rank_that_the_parts_rest_on():
    def ranks(*factors):
        wait = [Kernel("unassigned", ALLREDUCE, 10 + 100 * (max(factors) - f)) for f in factors]
        layers = [
            [*changed("attention", us=100 * f), w] for f, w in zip(factors, wait, strict=True)
        ]
        return side(*(model_steps(layer, rank=rank) for rank, layer in enumerate(layers)))

    found = compute_of(diff(ranks(1, 1, 1), ranks(2, 4, 3)))
    assert (found.ranks, listed(found.groups)) == ((2, 2), [("attention", "slower", 800, 4, 4)])


def test_what_a_graph_level_trace_hides_is_unknown():
    traces = real_trace(RTX), real_trace("nsys/mamba-graph-level.sqlite")
    document = json.loads(run("diff", *traces, "--format", "json").stdout)
    assert document["rows"][0]["step_time"]["attribution"]["compute"] is None
    text = run("diff", *traces).stdout
    assert "Not known: the new input does not show every kernel" in text and "vanished" not in text


@pytest.mark.slow
def test_noise_is_seldom_listed_and_a_change_in_it_is_found():
    listed_noise = found = 0
    for seed in range(100):
        old, equal, slower = (
            side(model_steps(layer, steps=100, seed=(seed, number)))
            for number, layer in enumerate((LAYER, LAYER, changed("attention", us=130)))
        )
        listed_noise += bool(compute_of(diff(old, equal)).groups)
        found += [group.name for group in compute_of(diff(old, slower)).groups] == ["attention"]
    print(f"of 100: {listed_noise} listed noise, {found} found")
    assert listed_noise <= 4
    assert found >= 80


def test_with_few_steps_only_a_gross_change_is_listed():
    old, new = model_steps(steps=4, seed=1), model_steps(changed("attention", us=300), 4, seed=2)
    found = compute_of(diff(old, new))
    assert [(group.name, group.ns.low) for group in found.groups] == [("attention", None)]


def test_with_few_steps_one_slow_step_is_no_change():
    old, new = (model_steps(contexts=[0, 0, 0, last]) for last in (0, 50_000))
    assert compute_of(diff(without_contexts(old), new)).groups == []


def many(us, count=30):
    return [*LAYER, *(Kernel("down_proj", f"tiny_{i}_" + "x" * 5000, us + i) for i in range(count))]


def test_a_table_that_is_cut_short_says_so_and_still_sums():
    slower = [kernel._replace(us=2 * kernel.us) for kernel in many(20)]
    comparison = diff(model_steps(many(20)), model_steps(slower))
    assert len(compute_of(comparison).groups) == 9
    text = render_comparison(comparison)
    assert "    28 more, listed by --all" in text and "\n  1 more, listed by --all" in text
    whole = render_comparison(comparison, whole=True)
    assert whole.count("tiny_") == 30 and max(map(len, (text + whole).splitlines())) <= 100


def test_saved_results_name_what_the_traces_name(tmp_path):
    runs = model_steps(seed=1), model_steps(changed("attention", us=1200), seed=2)
    paths = [stored(tmp_path, name, one) for name, one in zip(("old", "new"), runs, strict=True)]
    assert compute_of(saved_diff(*paths)) == compute_of(diff(*runs))
    assert "mostly in attention." in unwrapped(run("diff", *paths).stdout)


def test_a_result_keeps_a_bounded_number_of_kernels_and_times(tmp_path):
    room, slower = Room(kernels=12, times=400), [*many(1)[:-30], *many(500, 1)[-1:], *many(1)[-29:]]
    old = stored(tmp_path, "old", model_steps(many(1), steps=200, seed=1), room)
    new = stored(tmp_path, "new", model_steps(slower, steps=200, seed=2), room)
    kernels = read_result(old).rows[0].steps.timed[0].kernels
    assert sum(kernel.name is not None for kernel in kernels.times) == 12
    assert sum(len(kernel.ns) for kernel in kernels.times) <= 4 * 400
    assert len(msgspec.json.encode(kernels)) < 12_000
    found = compute_of(saved_diff(old, new))
    # The slowed kernel was among the old run's summed ones, so it has not appeared.
    assert [(g.name, g.outcome, g.kernels) for g in found.groups] == [("down_proj", "slower", [])]
    assert found.groups[0].ns.change == pytest.approx(LAYERS * 499 * US, rel=0.1)
    assert found.sampling_ns and "one step in" in found.notes[0] and "as sums" in found.notes[1]


def test_a_result_from_before_kernels_were_kept_says_so(tmp_path):
    new = stored(tmp_path, "new", model_steps(changed("attention", us=1200)))
    document = json.loads(stored(tmp_path, "old", model_steps()).read_text())
    for field in ("kernels", "context_tokens"):
        del document["rows"][0]["steps"]["timed"][0][field]
    (old := tmp_path / "old.json").write_text(json.dumps(document))
    result = run("diff", old, new)
    assert result.returncode == 1
    assert "Not known: the old input does not hold kernel times" in result.stdout


@pytest.mark.parametrize("values", [[1.0] * 3, [np.nan] * 39, [-1.0] * 39, []])
@pytest.mark.parametrize("field", ["ns", "counts"])
def test_damaged_kernel_times_are_refused(tmp_path, field, values):
    document = json.loads((path := stored(tmp_path, "old", model_steps())).read_text())
    kernel = document["rows"][0]["steps"]["timed"][0]["kernels"]["times"][0]
    kernel[field] = base64.b64encode(np.array(values, "<f4").tobytes()).decode()
    path.write_text(json.dumps(document))
    with pytest.raises(InputError, match="the result is damaged"):
        read_result(path)


@pytest.mark.parametrize("whole", [False, True])
def test_a_kernels_name_stays_text(whole):
    name = "<img src=x>\x1b[2J|**b**\n@all [a](//b)"
    comparison = diff(model_steps(), model_steps(changed("attention", name=name)))
    text = render_comparison(comparison, whole)
    assert r">\x1b[2J|**b**\n@all" in text and "\x1b" not in text + render_document(comparison)
    blocks = MarkdownIt().enable("table").parse(render_markdown(comparison, whole))
    (cell,) = [block for block in blocks if block.type == "inline" and "2J" in block.content]
    assert {token.type for token in cell.children} <= {"text", "code_inline"}
    assert "@all" in "".join(t.content for t in cell.children if t.type == "code_inline")
    page = render_comparison_html(comparison)
    assert "<img" not in page and "&lt;img src=x&gt;" in page
