"""The HTML report in headless Chromium."""

import pytest
from selenium.webdriver import ActionChains, Keys

from gpuprobe.analysis.steps import analyse
from tests.support.common import analysed, real_trace
from tests.support.html_pages import (
    HOSTILE,
    HOSTILE_AS_SHOWN,
    PLOTLY_MARKUP,
    SCRIPT,
    hostile_page,
    page_of,
)
from tests.support.long_runs import with_needles
from tests.support.models.pages import model_of, operator, page_with, plan_of

CHARTS = ["stack", "timeline", "ranks", "waiting", "sizes", "graphs", "startup"]
LIGHT, DARK = "rgb(255, 255, 255)", "rgb(20, 23, 28)"


def wait_for_detail(browser, chart, text):
    browser.until(f"return document.querySelector('#{chart}-detail').value.includes('{text}')")


def wait_for_colour(browser, colour):
    browser.until(f"""
        const charts = [...document.querySelectorAll(".chart:not(:empty)")];
        return getComputedStyle(document.body).backgroundColor === "{colour}"
            && charts.every((chart) => chart.layout.paper_bgcolor === "{colour}")""")


def drag_across(browser, chart, pixels):
    area = browser.find(f"#chart-{chart} .nsewdrag")
    browser.run("arguments[0].scrollIntoView({block: 'center'})", area)
    actions = ActionChains(browser.driver, duration=0).click_and_hold(area)
    actions.move_by_offset(pixels // 2, 0).move_by_offset(pixels // 2, 0).release().perform()


def test_every_chart_draws_and_hostile_names_run_nothing(browser, show):
    show(hostile_page())
    assert browser.drawn() == CHARTS
    assert HOSTILE_AS_SHOWN in browser.texts("#compute code")
    labels = browser.texts("#chart-startup .ytick")
    assert labels[0].startswith(PLOTLY_MARKUP) and labels[2].startswith(r"<!--\u2028\u202e\ud800")
    bar = browser.driver.find_elements("css selector", "#chart-startup .point path")[2]
    assert SCRIPT + PLOTLY_MARKUP in browser.hover("startup", bar)
    browser.open_step(".open .step")
    assert HOSTILE_AS_SHOWN in browser.find("#step-summary").text
    assert HOSTILE_AS_SHOWN in browser.texts("#step-operators code")
    assert any(SCRIPT in text for text in browser.read_by_keyboard("kernels", Keys.RIGHT * 3))
    assert browser.texts("img, canvas, .chart a, a:not([href^='#'])") == []
    assert browser.run("return window.ran") is None


def test_the_policy_stops_scripts_and_requests_that_are_not_the_page_s(browser, show):
    show(page_of(analysed(real_trace("nsys/vllm-2gpu-nccl.sqlite"))))
    assert browser.drawn() == ["layers", *CHARTS[:4]]
    browser.run("""
        window.stopped = new Set();
        addEventListener("securitypolicyviolation", (e) => stopped.add(e.effectiveDirective));
        const script = Object.assign(document.createElement("script"), {text: "window.ran = 1"});
        document.head.append(script);
        fetch("data:,").catch(() => {});""")
    browser.until("return stopped.has('script-src-elem') && stopped.has('connect-src')")
    assert browser.run("return window.ran") is None
    assert all("Content Security Policy" in line for line in browser.complaints())


def test_it_follows_the_theme_the_window_and_print(browser, show):
    show(page_of(analysed(real_trace("nsys/mamba-graph-level.sqlite"))), scheme="dark")
    wait_for_colour(browser, DARK)
    browser.prefer("light")
    wait_for_colour(browser, LIGHT)
    browser.find("#theme option[value=dark]").click()
    wait_for_colour(browser, DARK)

    browser.run("dispatchEvent(new Event('beforeprint'))")
    wait_for_colour(browser, LIGHT)
    assert browser.texts("details:not([open])") == []
    browser.run("dispatchEvent(new Event('afterprint'))")
    wait_for_colour(browser, DARK)

    browser.resize(380, 800)
    browser.until("return document.documentElement.scrollWidth === 380")
    assert "Waiting: not known" in browser.hover("stack", browser.find("#chart-stack .nsewdrag"))


def test_it_reads_with_no_javascript(browser, show):
    show(hostile_page(), scheme="dark", scripts=False)
    assert "Proven" in browser.find("#verdict").text
    assert "That costs 9.3 ms a step." in browser.find("#findings").text
    assert "Communication" in browser.find("#breakdown").text
    assert "needs JavaScript" in browser.find("#timeline").text
    assert not browser.find("#theme").is_displayed()
    assert browser.find("body").value_of_css_property("background-color") == "rgba(20, 23, 28, 1)"


def test_one_eager_and_one_slow_step_in_a_million_can_be_seen_and_found(browser, show):
    page = page_of(analyse(with_needles(10**6, ranks=2, eager_at=654_321, slow_at=123_457)))
    assert len(page.encode()) < 10_000_000
    show(page)
    wait_for_detail(browser, "timeline", "up to 5,000 steps")
    labels = [label.strip() for label in browser.texts("#chart-timeline .textpoint")]
    assert labels == ["step 654,321", "step 123,457"]
    eager = browser.hover("timeline", browser.find("#chart-timeline .scatterlayer path.point"))
    assert eager == "decode · eagerstep 654,321rank 1"

    drag_across(browser, "timeline", 30)
    wait_for_detail(browser, "timeline", "up to 100 steps")
    drag_across(browser, "stack", 20)
    wait_for_detail(browser, "stack", "Each bar is one step")
    browser.find("#stack-reset").click()
    wait_for_detail(browser, "stack", "up to 20 steps")

    # Each stands alone in its bucket, so its own figures show.
    browser.go_to_step(123_457)
    hovers = "document.querySelector('#chart-timeline').data.flatMap((t) => t.hovertext ?? [])"
    browser.until(f"return {hovers}.includes('<b>step 123,457</b>, rank 1: 45.00 ms<br>8 tokens')")
    wait_for_detail(browser, "timeline", "report again with --index 123400-123499")
    browser.open_step("#timeline button[data-step='654321']")
    browser.until(f"return {hovers}.includes('step 654,321<br>8 tokens')")
    browser.point_at(browser.find("#timeline-reset")).click().perform()
    wait_for_detail(browser, "timeline", "up to 5,000 steps")
    browser.find("#timeline-rank option[value='0']").click()
    browser.until("return !document.querySelector('#chart-timeline .textpoint')")


def test_an_operator_s_kernels_unfold_by_keyboard_with_no_javascript(browser, show):
    show(page_with(model_of()), scripts=False)
    assert "grouped_gemm" not in browser.find(".operators").text
    browser.find(".operators summary").send_keys(Keys.ENTER)
    rows = browser.find(".operators").text
    assert rows.index("experts") < rows.index("grouped_gemm") < rows.index("lm_head")
    assert "kernel" not in rows


def test_the_bandwidth_chart_tells_ranges_faults_and_unknowns_apart(browser, show):
    show(page_with(model_of()))
    bars = browser.run("""return document.querySelector("#chart-bandwidth").data
        .map((trace) => [trace.name, trace.y, trace.base ?? null, trace.x])""")
    assert bars == [
        ["Achieved", [0, 1, 2], None, [300, 300, 930]],
        ["Over the peak: a cache, or a wrong estimate", [5], None, [1150]],
        ["May be bound by arithmetic", [4], None, [200]],
        ["Somewhere in this range", [0, 1], [300, 300], [200, 550]],
    ]
    assert browser.texts("#chart-bandwidth .annotation-text") == [
        *("30\N{EN DASH}50%", "30\N{EN DASH}85%", "93%", "not known", "20%, arithmetic"),
        *("420% ▲ (cut)", "Peak: 1,000 GB/s"),
    ]


CELLS = """
    const chart = document.querySelector("#chart-layers");
    const { z, hovertext } = chart.data[0];
    const texts = hovertext.flat().map((text) => text.replace(/<.?b>/g, "").split("<br>")[0]);
    return Object.fromEntries(z.flat().map((value, place) => [texts[place], value]))"""


@pytest.mark.parametrize("width", [390, 1280])
@pytest.mark.parametrize("layers", [1, 24, 130])
def test_the_heat_map_is_readable_at_any_size(browser, show, layers, width):
    model, long = model_of(layers), "x" * 200
    model.operators[0].kernels[0].short_name = long
    show(page_with(model, plan_of(f"Pass `{long}`.")), width=width)
    browser.run("document.querySelector('.operators summary').click()")
    assert browser.run("return document.documentElement.scrollWidth") == width
    for table in (".operators", ".plan"):
        assert browser.find(table).rect["width"] <= browser.find("#compute").rect["width"]
    cells, last = browser.run(CELLS), layers - 1
    image = browser.find("#chart-layers .hm image").rect
    upright = (layers, width) == (130, 390)
    assert 5 <= image["height" if upright else "width"] / layers <= 80
    assert browser.texts("#layers .stamp") == ["SYNTHETIC"]
    assert cells["gate_up_proj, layer 0"] == 0
    if layers > 1:
        # Twice the median fills the scale, though `rope` takes a hundredth of the experts' time.
        assert [cells[f"rope, layer {n}"] for n in (0, last)] == [0, 1]
        assert cells["attention, layer 0"] < -0.5 < 0.5 < cells["attention, layer 1"]
        assert cells["experts, layer 0"] is None and cells[f"gate_up_proj, layer {last}"] is None


def test_the_model_s_charts_follow_the_theme_and_print_and_run_nothing(browser, show):
    operators = [operator("o_proj", [1e3, 1e3], 0.001, kernels=[HOSTILE], note=HOSTILE)]
    model = model_of(2, operators=operators, first_layer=40, notes=[HOSTILE])
    show(page_with(model, plan_of(HOSTILE)), scheme="dark")
    wait_for_colour(browser, DARK)
    assert browser.drawn()[:2] == ["bandwidth", "layers"]
    assert "<1%" in browser.texts("#chart-bandwidth .annotation-text")
    assert browser.texts("#chart-layers .xtick text") == ["40", "41"]
    browser.run("dispatchEvent(new Event('beforeprint'))")
    wait_for_colour(browser, LIGHT)
    assert browser.find(".operators .sub").is_displayed()
    assert browser.texts("img, .chart a") == [] and browser.run("return window.ran") is None
