"""What the HTML report says of operators, layers and the plan, read with no browser."""

import re

import pytest

from tests.support.commands import invoke
from tests.support.common import real_trace
from tests.support.html_pages import HOSTILE, HOSTILE_AS_SHOWN, Sections, series_of
from tests.support.models.pages import model_of, operator, page_with, plan_of

NO_STEP_BYTES = dict.fromkeys(
    most + name
    for most in ("", "most_")
    for name in ("bytes_per_step", "bytes_per_s", "share_of_peak")
) | {"floor_ns": None}


def text_of(model, plan=None):
    text = Sections(page_with(model, plan)).text
    return {name: words.replace("\N{EN DASH}", "-") for name, words in text.items()}


def test_operators_take_the_place_of_categories():
    compute = text_of(model_of())["compute"]
    assert "Category" not in compute and "Layers and operators are inferred" in compute
    assert "3 GB-5 GB read a step 300-500 GB/s over the whole step, 30-50% of peak" in compute
    assert "3.00 ms floor" in compute and "all estimated" in compute
    assert re.search(r"experts 4.60 300-850 30-85% .* gather.* 2.30 1 .* lm_head 1.00 930", compute)
    assert "attention 0.96 not known not known" in compute
    assert re.search(r"gate_up_proj 0.30 4,200 420% \d+% 24 ▲ a cache", compute)


def test_a_real_trace_with_its_model_gets_the_table_both_charts_and_a_plan():
    trace = real_trace("kineto/vllm-full-decode-rtx3090.json.gz")
    model = real_trace("../models/gpt-oss-20b")
    page = invoke("report", trace, "--model", model, "--target", 100, "--format", "html").stdout
    text = Sections(page).text
    assert "lm_head 1.33 870 93%" in text["compute"] and "100 tokens/s" in text["plan"]
    assert "253 tokens/s of the estimated memory floor" in text["breakdown"]
    bars = {bar["name"]: bar for bar in series_of(page, "bandwidth")["bars"]}
    assert bars["experts"]["least"] < bars["experts"]["most"] and bars["attention"]["least"] is None
    assert len(series_of(page, "layers")["whole"]["ns"]) == 24


def test_with_no_layers_the_categories_stay():
    text = text_of(None)
    assert "Category" in text["compute"] and "No layers" in text["compute"]
    assert not {"bandwidth", "layers", "plan"} & set(text)


def test_in_recorded_layers_only_what_is_inferred_says_so():
    operators = [operator("attention", [1e3], inferred=False), operator("o_proj", [1e3], 0.5)]
    text = text_of(model_of(1, source="recorded", operators=operators))
    assert "o_proj*" in text["compute"] and "attention*" not in text["compute"]
    assert all("inferred" in text[name] for name in ("compute", "bandwidth", "layers"))
    operators[1].inferred = False
    text = text_of(model_of(1, source="recorded", operators=operators))
    assert not any("inferred" in text[name] for name in ("compute", "bandwidth", "layers"))


@pytest.mark.parametrize(
    ("lacking", "flags"),
    [
        (["weights_source"], ["--model"]),
        (["peak_bytes_per_s"], ["--bandwidth"]),
        (["weights_source", "peak_bytes_per_s"], ["--model", "--bandwidth"]),
        ([], []),
    ],
)
def test_with_no_bytes_or_no_peak_it_says_what_to_give_and_draws_no_bars(lacking, flags):
    absent = NO_STEP_BYTES | dict.fromkeys(lacking)
    page = page_with(model_of(operators=[operator("o_proj", [1e3] * 24)], **absent))
    text = Sections(page).text
    assert re.findall(r"--\w+", text["bandwidth"]) == flags
    assert 'id="chart-bandwidth"' not in page and 'id="chart-layers"' in page
    assert "Of peak" not in text["compute"] and "read a step" not in text["compute"]


def test_with_no_peak_the_table_still_gives_the_bandwidth():
    model = model_of(peak_bytes_per_s=None, share_of_peak=None, floor_ns=None)
    text = text_of(model)
    assert "lm_head 1.00 930 1" in text["compute"] and "Of peak" not in text["compute"]
    assert "--bandwidth" in text["bandwidth"]


def test_the_map_lists_a_layer_s_operators_in_order_and_leaves_out_what_it_lacks():
    page = page_with(model_of(4, first_layer=20))
    rows = {row["name"]: row for row in series_of(page, "layers")["operators"]}
    assert list(rows) == ["qkv_proj", "rope", "attention", "gate_up_proj", "experts"]
    assert rows["gate_up_proj"]["ns"] == [300e3, None, None, None]
    assert rows["gate_up_proj"]["median_ns"] == 300e3
    assert "The slowest, layer 20, takes 19% longer" in Sections(page).text["layers"]
    even = model_of(3, operators=[operator("o_proj", [100e3, 104e3, 100e3])])
    assert "No layer takes 5% longer" in text_of(even)["layers"]


def test_thousands_of_layers_and_kernels_are_bounded_and_lose_no_slow_layer():
    times = [1e3] * 5_000
    times[4_321] = 9e3
    kernels = [f"kernel_{number}" for number in range(3_000)]
    page = page_with(model_of(5_000, operators=[operator("o_proj", times, kernels=kernels)]))
    layers, text = series_of(page, "layers"), Sections(page).text
    assert len(layers["whole"]["ns"]) == 250 and layers["whole"]["ns"][4_321 // 20] == 9e3
    assert "layer 4321" in text["layers"] and "slowest of 20 layers" in text["layers"]
    assert "and 2,988 smaller kernels 4.99 2,988" in text["compute"]


def test_the_plan_follows_the_verdict_with_what_each_change_assumes():
    text = text_of(None, plan_of())
    assert list(text)[1:4] == ["verdict", "plan", "findings"]
    assert (
        "Now 20.00 50.0 1 Pass --fast. 7.50 12.50 80.0 Assumes It assumes the first thing. "
        "2 Use TP=4. 4.50 8.00 ✓ 125.0 Try Add GPUs. Assumes Pass --fast. Estimates,"
    ) in text["plan"]


def test_a_change_that_needs_accepted_drafts_is_not_said_to_reach_the_target():
    plan = plan_of()
    plan.changes[1].accepted_tokens = 1.8
    assert "8.00 125.0" in text_of(None, plan)["plan"]


@pytest.mark.parametrize(("step_ns", "rate"), [(None, None), (10e6, 100)])
def test_there_is_no_plan_without_a_step_or_for_a_target_that_is_met(step_ns, rate):
    plan = plan_of()
    plan.changes, plan.step_ns, plan.tokens_per_second = [], step_ns, rate
    assert "plan" not in text_of(None, plan)


def test_an_input_s_text_stays_text():
    operators = [operator("o_proj", [1e3], 0.5, kernels=[HOSTILE], note=HOSTILE)]
    page = page_with(model_of(1, operators=operators, notes=[HOSTILE]), plan_of(HOSTILE))
    sections = Sections(page)
    assert sections.text["compute"].count(HOSTILE_AS_SHOWN) == 4
    assert sections.text["plan"].count(HOSTILE_AS_SHOWN) == 6
    assert "img" not in sections.tags and page.count("</script>") == 3
