"""From a step to its cause, in headless Chromium."""

import html
import re

import pytest
from selenium.webdriver import ActionChains, Keys

from gpuprobe.analysis.charts import close_ups
from gpuprobe.analysis.steps import analyse
from gpuprobe.analysis.steps.choosing import choose
from gpuprobe.model.selection import Choice
from gpuprobe.model.trace import Pause, Trace
from tests.support.common import analysed, real_trace, steps_of
from tests.support.html_pages import hostile_page, page_of
from tests.support.programs.long_run import EAGER_FROM
from tests.support.served_steps import Served, in_lockstep, vllm
from tests.support.timelines import DECODE, PREFILL, Timeline

BAND = "layout.shapes?.filter((s) => s.name === 'chosen').map((s) => [s.x0, s.x1]) ?? []"
LABEL = "layout.annotations?.filter((a) => a.name === 'chosen').map((a) => a.text) ?? []"
MARKERS = "data.filter((t) => /[Ss]tep \\d/.test(t.name)).flatMap((t) => t.hovertext)"


def shown(browser, chart):
    return browser.plotted(chart, "layout.xaxis.range")


def test_a_link_and_go_to_step_zoom_a_short_run_and_open_the_step(browser, show, real_page):
    show(real_page)
    assert shown(browser, "timeline") == [-0.5, 17.5]
    assert not browser.find("#step-detail").is_displayed()
    assert browser.open_step("#timeline button[data-step='7']") == "Step 7"
    assert (shown(browser, "timeline"), shown(browser, "stack")) == ([2.5, 11.5], [1.5, 8.5])
    # It is the sixth decode step, and the stack counts only those.
    assert [browser.plotted(c, BAND) for c in ("timeline", "stack")] == [[[6.5, 7.5]], [[4.5, 5.5]]]
    top = browser.run("return byId('step-title').getBoundingClientRect().top")
    assert 0 < top < 900 - 200, "the detail is in view"

    row = steps_of(real_trace("kineto/vllm-full-decode-rtx3090.json.gz"))[7]
    parts = browser.table("#step-parts")
    assert parts["Whole step"][0] == f"{row['wall_ns'] / 1e6:.2f}" == "12.85"
    assert parts["Launches"][0] == f"{(row['launch_ns'] + row['dispatch_ns']) / 1e6:.2f}"
    assert "largest difference is Compute, +0.43 ms" in browser.find("#step-summary").text
    assert browser.table("#step-operators")["experts"] == ["192", "6.28", "5.85", "+0.43"]
    assert "It ran none." in browser.find("#step-collectives").text

    assert browser.go_to_step(10) == "Step 10"
    assert shown(browser, "timeline") == [5.5, 14.5]
    assert browser.go_to_step(0) == "Step 0"
    assert browser.find("#stack-series option:checked").text.startswith("prefill")
    assert "median" not in browser.find("#step-summary").text, (
        "a prefill is not held against decode"
    )
    browser.find("#step-next").click()
    browser.until("return byId('step-title').textContent === 'Step 1'")
    previous = browser.find("#step-previous")
    previous.send_keys(Keys.ENTER, Keys.ENTER)
    assert browser.find("#step-title").text == "Step 0"
    assert browser.driver.switch_to.active_element == previous, "though it leads no further"
    browser.find("#step-close").click()
    browser.until("return byId('step-detail').hidden && document.activeElement.matches('input')")
    assert browser.plotted("timeline", BAND) == browser.plotted("stack", BAND) == []


def test_a_click_opens_a_step_and_a_double_click_does_not(browser, show, real_page):
    show(real_page)
    bars = browser.find("#chart-stack .nsewdrag")
    browser.point_at(bars, 3.9 / 15, 0.7).pause(0.2).click().perform()
    assert browser.opened() == "Step 5"
    assert shown(browser, "timeline") == [-0.5, 17.5], "nothing moves under the pointer"
    times = browser.find("#chart-timeline .xy3 .nsewdrag")
    browser.point_at(times, 12.2 / 18, 0.9).pause(0.2).click().perform()
    assert browser.opened(12) == "Step 12"

    browser.go_to_step(7)
    browser.point_at(times, 0.1, 0.9).pause(0.2).double_click().pause(0.8).perform()
    browser.until("return byId('chart-timeline').layout.xaxis.range[1] === 17.5")
    assert browser.find("#step-title").text == "Step 7"


def test_the_address_names_the_step(browser, show, demo_page):
    show(demo_page)
    browser.open_step(".open .step")
    assert browser.driver.current_url.endswith("#step=8&rank=0")
    browser.run("location.hash = 'step=3&rank=5'")
    assert browser.opened(3).startswith("Step 3 on rank 5")
    browser.requests()
    browser.driver.refresh()
    assert browser.opened(3).startswith("Step 3 on rank 5")


def test_a_step_shows_each_rank_s_kernels_with_waiting_apart(browser, show, demo_page):
    show(demo_page)
    assert browser.go_to_step(6) == "Step 6 on rank 0 SYNTHETIC"
    assert browser.texts("#chart-kernels .ytick") == [f"rank {rank} " for rank in range(8)]
    # Each box is five corners and a gap.
    boxes = """data.filter((t) => t.fill).map((t) => [t.name, t.x.flatMap((x, i) =>
        i % 6 ? [] : [[t.x[i + 1] - x, t.y[i], t.y[i + 2]]])])"""
    drawn, ranks = dict(browser.plotted("kernels", boxes)), browser.table("#step-ranks")
    for part in "Compute", "Transfer", "Waiting":
        for rank in range(8):
            ms = sum(width for width, top, _ in drawn[part] if round(top) == rank)
            assert f"{ms:.2f}" == ranks[str(rank)][ranks["Rank"].index(part)]
    lowest = max(bottom for _, top, bottom in drawn["Transfer"] if round(top) == 0)
    assert lowest < min(top for _, top, _ in drawn["Waiting"])
    assert browser.table("#step-collectives")["allreduce"][1:] == ["157", "10.72", "8.47", "2.25"]
    assert browser.table("#step-operators")["qkv_proj"][0] == "78"
    assert len(browser.plotted("ranks", MARKERS)) == len(browser.plotted("waiting", MARKERS)) == 8

    browser.run("byId('chart-kernels').zoomable.show([0.8, 1.1])")
    assert "qkv_proj" in browser.texts("#chart-kernels .bartext")
    said = browser.read_by_keyboard("kernels", Keys.RIGHT * 10)
    assert any("qkv_proj, layer 0; Compute: " in text for text in said)
    browser.point_at(browser.find("#step-ranks button[data-rank='5']")).click().perform()
    browser.until("return byId('step-title').textContent.includes('rank 5')")
    assert browser.table("#step-parts")["Waiting"][0] == "0.12"
    assert shown(browser, "kernels") == pytest.approx([0.8, 1.1]), "it is the same step"


def test_a_slow_step_leads_to_the_rank_that_held_it_up(browser, show):
    late = {"host": [10] * 5 + [3010] + [10] * 4}
    show(page_of(analyse(Trace([r.build() for r in in_lockstep({}, {}, late, steps=10)]))))
    assert browser.open_step("#verdict .open span:nth-of-type(2) .step") == "Step 5 on rank 0"
    said = browser.find("#step-summary").text
    assert "The largest difference is Waiting, +3.00 ms. Rank 2 waited least" in said
    browser.find("#step-summary button[data-rank='2']").click()
    browser.until("return byId('step-summary').textContent.includes('is Host, +3.00 ms')")
    gap = browser.read_by_keyboard("kernels", Keys.HOME + Keys.DOWN * 2 + Keys.HOME)[-1]
    assert gap.startswith("Idle before gemm; Host: 3.01 ms; rank 2")


def test_a_step_is_never_mixed_with_another_rank_s_of_the_same_index(browser, show, monkeypatch):
    monkeypatch.setattr(close_ups, "_MOST_STEPS", 1)
    lines = in_lockstep({"compute": range(1000, 1300)}, {}, {}, steps=300)
    lines[1].ranges = lines[1].ranges[2:]
    show(page_of(analyse(Trace([line.build() for line in lines]))), width=340)
    browser.go_to_step(76)
    assert "For this one's, run" in browser.find("#step-summary").text
    assert [re.search(r"rank \d", text)[0] for text in browser.plotted("ranks", MARKERS)] == [
        *("rank 0", "rank 2")
    ]
    assert browser.find("#chart-timeline .xtick").text.startswith("76"), "100 would overhang"


def test_a_chosen_kind_is_stepped_through_and_a_kernel_that_is_gone_is_listed(browser, show):
    line = Timeline()
    for index, start in enumerate(range(0, 9 * 10**6, 10**6)):
        line.label(start, name=PREFILL if index in (5, 6) else DECODE).call(start + 1)
        line.ran(start + 2, start + 10**6, "fallback" if index == 7 else "fused")
    show(page_of(choose(analyse(Trace([line.build()])), Choice(kinds=("decode",)))))
    browser.go_to_step(4)
    browser.find("#step-next").click()
    assert browser.find("#step-title").text == "Step 7"
    kernels = browser.table("#step-operators")
    assert kernels["fallback"] == ["1", "1.00", "0.00", "+1.00"]
    assert kernels["fused"] == ["0", "0.00", "1.00", "\N{MINUS SIGN}1.00"]


def test_the_page_of_one_step_shows_it_in_a_notebook_s_frame(browser, show):
    page = page_of(analyse(Trace([line.build() for line in in_lockstep({}, steps=1)])))
    show(f'<link rel="icon" href="data:,"><html data-charts="drawn">'
         f'<iframe width="900" height="600" srcdoc="{html.escape(page)}"></iframe>')  # fmt: skip
    browser.driver.switch_to.frame(0)
    browser.until("return document.documentElement.dataset.charts")
    assert "kernels" in browser.drawn() and "median" not in browser.find("#step-summary").text
    browser.find("nav a[href='#graphs']").click()
    assert browser.run("return [location.href, scrollY > 0]") == ["about:srcdoc", True]
    browser.driver.switch_to.default_content()


def test_a_failed_verdict_leads_to_the_first_step_that_lost_its_graph(browser, show):
    run = Served().steps(40, requests=8).steps(30, "eager", 40, 30_000, reason="above-capture-size")
    process = run.steps(1, period=90_000).steps(5).build()
    process.pauses = [Pause("garbage-collection", int(process.hook_steps.start[70]) + 5, 8 * 10**7)]
    show(page_of(analyse(Trace([process], engine=vllm()))))
    assert "Failed" in browser.find("#verdict h2").text
    assert [" ".join(text.split()) for text in browser.texts("#verdict .open span")][1:] == [
        *("Slowest step 70", "Change to eager step 40", "Change to full step 70")
    ]
    assert browser.open_step("#findings .step") == "Step 40"
    said = browser.find("#step-summary").text
    assert "decode · eager" in said and "310 kernel launches" in said and "above-capture" in said
    assert "30.00 ms on the host, against 10.00 ms" in said and "It was not timed" in said
    assert not browser.texts("#step-detail table") and "kernels" not in browser.drawn()
    browser.go_to_step(70)
    assert (
        "garbage collector ran on rank 0 in this step, for 80.00 ms"
        in browser.find("#step-summary").text
    )
    browser.go_to_step(55)
    assert "It took 30.00 ms" in browser.find("#step-summary").text


def test_a_recording_s_step_is_marked_among_its_graphs_and_message_sizes(browser, show, record):
    folder = record(
        """
        graphs = {}
        for size in 2, 8:
            gpu.begin_capture()
            gpu.kernel(), gpu.allreduce(4096 * size)
            graphs[size] = gpu.end_capture(), 2
        for index in range(300):
            tokens, size = (2, 2) if index % 3 else (6, 8)
            with step("decode", requests=tokens, tokens=tokens):
                gpu.replay(graphs[size])
        gpu.driver.standin_wait_for_gpu()
        """,
        *("--timing", "full"),
    )
    analysis = analysed(folder)
    steps = analysis.ranks[0].steps  # Only an engine's hooks tell of padding.
    steps["padded_tokens"] = 2 + 6 * (steps["tokens"] > 2)
    show(page_of(analysis))
    assert browser.drawn() == ["stack", "timeline", "sizes", "graphs"]
    browser.go_to_step(30)
    assert "6 tokens padded to 8" in browser.find("#step-summary").text
    assert browser.table("#step-collectives")["allreduce"][:2] == ["32 KiB", "1"]
    assert browser.table("#step-collectives")["allreduce"][3:] == ["not known"] * 2
    assert browser.plotted("graphs", BAND) == [[0.5, 1.5]]
    assert browser.plotted("sizes", MARKERS)[0].endswith("1 allreduce<br>32 KiB: 0.9 µs")
    # The page holds the kernels of a hundred steps, and the parts of all.
    browser.go_to_step(250)
    assert "--index 250 -o step.html" in browser.find("#step-summary").text
    assert "Whole step" in browser.table("#step-parts")
    assert not browser.find("#step-kernels").is_displayed()


def test_a_step_s_time_of_day_is_its_own_replica_s(browser, show):
    replicas = [Served(n, group=n).steps(50, period=2 * 10**6 * (n + 1)).build() for n in (0, 1)]
    for process in replicas:
        process.wall_clock = [(0, 1_792_888_200 * 10**9)]
    show(page_of(analyse(Trace(replicas))))
    hover = browser.plotted("timeline", "data.find((t) => t.name === 'Slowest step').hovertext[9]")
    assert re.search(r"step 9</b>, rank 1.*:37$", hover)
    assert browser.texts("#verdict .open small")[1] == "step 0, rank 1"
    browser.run("location.hash = 'step=9&rank=1'")
    browser.opened(9)
    assert "2,000.00 ms for the median step on rank 0" in browser.find("#step-summary").text


def test_a_long_run_has_the_time_of_day_and_says_which_steps_are_gone(browser, show, long_page):
    show(long_page)
    times = browser.texts("#chart-timeline .x2tick text")
    assert len(times) > 3 and re.fullmatch(r"\d\d:\d\d:\d\d2026-09-2\d", times[0])
    assert browser.texts("#chart-timeline .x2title")[0].startswith("Time of day on rank 0, UTC")
    assert all(re.search(r"\d\d:\d\d", tick) for tick in browser.texts("#chart-stack .xtick"))
    eager = "data.find((t) => t.name === 'decode · eager')"
    assert browser.plotted("timeline", f"{eager}.x[0] - {eager}.width[0] / 2") == EAGER_FROM - 0.5

    assert browser.open_step("#findings .step").startswith(f"Step {EAGER_FROM:,} on rank 0")
    assert [row[1] for row in browser.table("#step-ranks").values()] == ["Path", "eager", "eager"]
    assert browser.plotted("stack", LABEL) == [f"step {EAGER_FROM:,}, not among these"]
    browser.open_step("#step-summary .note .step")
    assert "kernels" in browser.drawn() and "decode · eager" in browser.find("#step-summary").text

    browser.go_to_step(12_345)
    said = browser.find("#step-summary").text + browser.find("#timeline-detail").text
    assert said.count("has dropped most single steps") == 2 and "--index" not in said
    assert "It took" not in said and not browser.texts("#step-detail table")


@pytest.mark.parametrize("name", ["demo", "hostile"])
def test_every_figure_of_every_chart_can_be_reached_by_keyboard(browser, show, demo_page, name):
    show(demo_page if name == "demo" else hostile_page())
    browser.open_step(".open .step")
    walk = """
        const chart = byId(`chart-${arguments[0]}`), said = new Set();
        const press = (key) => {
          chart.dispatchEvent(new KeyboardEvent("keydown", {key}));
          said.add(chart.nextElementSibling.textContent);
        };
        const rows = chart.data.flatMap((t) => t.z ? t.hovertext : [t.hovertext ?? []]);
        const shown = Plotly.Fx.hover;
        Plotly.Fx.hover = () => {};  // Drawing thousands of tooltips takes a minute.
        rows.forEach(() => press("ArrowUp"));
        for (const row of rows) {
          press("Home");
          for (let count = Math.max(...rows.map((r) => r.length)); count--; ) press("ArrowRight");
          press("ArrowDown");
        }
        Plotly.Fx.hover = shown;
        return [rows.flat().length, rows.flat().map(withoutMarkup).filter((t) => !said.has(t))]"""
    for chart in browser.drawn():
        first, last = browser.read_by_keyboard(chart, Keys.HOME + Keys.END)
        assert re.search(r"\d", first) and re.search(r"\d", last), chart
        browser.until(f"return document.querySelector('#chart-{chart} .hovertext')")
        figures, missed = browser.run(walk, chart)
        assert figures and not missed, chart


def test_the_keys_zoom_and_open_a_step(browser, show, real_page):
    show(real_page)
    browser.find("#stack-reset").send_keys(Keys.TAB)
    assert browser.driver.switch_to.active_element == browser.find("#chart-stack")
    assert "Enter opens a step" in browser.find("#readout-stack").text
    assert browser.read_by_keyboard("stack", Keys.RIGHT * 6)[-1].startswith("step 7: 12.85 ms; ")
    browser.read_by_keyboard("stack", "+")
    assert shown(browser, "stack") == pytest.approx([2.5, 7.5])
    ActionChains(browser.driver).send_keys(Keys.ENTER).perform()
    assert browser.opened() == "Step 7"
