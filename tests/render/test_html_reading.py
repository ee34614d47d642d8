"""That the page cannot be misread: in tooltips, on a phone, in print and for a log."""

import re

import pytest

from tests.support.common import analysed, real_trace
from tests.support.html_pages import page_of

# Whatever an edge cuts: of the window, of a box that scrolls, or of a chart.
CUT_OFF = """
    const cut = [];
    const check = (selector, frame) => document.querySelectorAll(selector).forEach((element) => {
      const [box, outer] = [element, frame(element)].map((one) => one.getBoundingClientRect());
      const isBeyond = box.left < outer.left - 1 || box.right > outer.right + 1;
      if (box.width && isBeyond && element.textContent.trim()) cut.push(element.textContent);
    });
    check("nav a, nav + label, main p, main li, dd", () => document.documentElement);
    check(".scroll td, .scroll th", (cell) => cell.closest(".scroll"));
    check(".chart text", (text) => text.closest(".chart"));
    return cut"""
STAMPS_OVER_TEXT = """
    const stamps = [...document.querySelectorAll(".stamp")];
    return stamps.filter((stamp) => stamp.offsetParent).map((stamp) => {
      const own = stamp.getBoundingClientRect();
      return [...stamp.parentElement.querySelectorAll("text")].filter((text) => {
        const box = text.getBoundingClientRect();
        return box.width && box.bottom > own.top && box.top < own.bottom;
      }).length;
    })"""


def test_a_bar_answers_anywhere_on_it_in_one_unit(browser, show, real_page):
    show(real_page)
    for chart, area, place in ("stack", ".nsewdrag", 5), ("timeline", ".xy3 .nsewdrag", 7):
        browser.run(f"byId('chart-{chart}').zoomable.show([{place - 0.2}, {place + 0.2}])")
        bar = browser.find(f"#chart-{chart} {area}")
        said = {browser.hover(chart, bar, *at) for at in ((0.12, 0.9), (0.5, 0.5), (0.88, 0.3))}
        assert len(said) == 1 and re.match(r"step 7\b.*12\.85 ms", said.pop())
    assert "GPU gaps: 0.06 ms" in browser.hover("stack", browser.find("#chart-stack .nsewdrag"))


def test_no_tooltip_mixes_units_and_the_late_rank_s_cost_is_in_the_tables(browser, show, demo_page):
    show(demo_page)
    browser.open_step(".open .step")
    for chart in browser.drawn():
        for text in browser.plotted(chart, "data.flatMap((t) => t.hovertext ?? []).flat()"):
            assert len(set(re.findall(r"\d (ms|µs|s)\b", text))) <= 1, text
    cost, theirs, own = map(float, re.findall(r"(\S+) ms", browser.texts(".cost")[0]))
    waiting = browser.table("#ranks table")["Rank"].index("Waiting")
    waits = [float(browser.table("#ranks table")[str(rank)][waiting]) for rank in range(8)]
    assert (own, theirs) == (waits.pop(5), sorted(waits)[3])
    assert cost == pytest.approx(theirs - own)


def test_findings_are_numbered_in_the_order_in_which_to_act(browser, show, demo_page):
    show(demo_page)
    assert "In the order in which to act" in browser.find("#findings .note").text
    assert browser.texts(".severity") == ["1. ▲ Warning", "2. ● Info", "3. ● Info"]
    assert browser.texts(".tags code") == ["straggler-rank", "comm-bound", "slow-operators"]
    assert {"--all", "--model", "--tp"} <= set(browser.texts("p code"))
    assert not re.search(r"--[a-z]", browser.run("""
        const main = document.querySelector("main").cloneNode(true);
        main.querySelectorAll("code, pre").forEach((code) => code.remove());
        return main.textContent"""))  # fmt: skip


def test_with_no_finding_it_says_what_was_checked(browser, show, real_page):
    show(real_page)
    text = browser.find("#findings").text
    assert "4 checks found nothing to act on" in text and "None" not in text
    assert "Graph replay: checked on 15 decode steps." in text
    assert "PCIe links: not checked, since" in text


@pytest.mark.parametrize("width", [390, 1280])
def test_kernels_names_show_that_they_unfold_differ_and_print_whole(
    browser, show, real_page, width
):
    show(real_page, width=width)
    browser.run("document.querySelectorAll('.operators th details').forEach((d) => d.open = true)")
    names = browser.run("""return [...document.querySelectorAll(".operators tbody")].map((rows) =>
        [...rows.querySelectorAll(".name > summary, code.name")].map((name) => name.innerText))""")
    assert all(len(set(own)) == len(own) for own in names)
    assert any(re.search(r" \[\w+.*\]$", name) for own in names for name in own)
    looks = browser.run("""return [...document.querySelectorAll(".name > summary")].map((name) => {
        const {display, listStyleType} = getComputedStyle(name);
        return `${display} ${listStyleType} ${name.scrollWidth <= name.clientWidth}`})""")
    assert set(looks) == {"list-item disclosure-closed true"}
    whole = browser.find("details.name > code")
    assert not whole.is_displayed()
    browser.run("dispatchEvent(new Event('beforeprint'))")
    assert whole.is_displayed() and not browser.texts("details:not([open])")
    browser.run("dispatchEvent(new Event('afterprint'))")
    assert not whole.is_displayed()


@pytest.mark.parametrize(
    ("name", "width"), [("demo", 390), ("demo", 340), ("long", 390), ("real", 340)]
)
def test_nothing_is_cut_off_or_covered_on_a_phone(request, browser, show, name, width):
    show(request.getfixturevalue(f"{name}_page"), width=width)
    assert browser.run(CUT_OFF) == []
    browser.open_step(".open .step")
    browser.run("document.querySelectorAll('details').forEach((fold) => fold.open = true)")
    browser.run("fitTables()")
    assert browser.run(CUT_OFF) == []
    assert browser.run("return document.documentElement.scrollWidth") == width
    stamps = browser.run(STAMPS_OVER_TEXT)
    assert stamps == [0] * len(browser.drawn()) * (name != "real")
    if name == "demo":
        assert re.search(r"11\.02.11\.04\s+11\.02.13\.18", browser.find(".budget").text)
        assert browser.find(".budget tbody .range").get_attribute("data-heading").startswith("p10")


def test_a_log_s_page_explains_its_times_and_claims_no_steps(browser, show):
    show(page_of(analysed(real_trace("logs/vllm-0.25-downgraded.log"))))
    browser.run("document.querySelectorAll('details').forEach((fold) => fold.open = true)")
    assert (
        "compiling 47 s, capturing 11 s (each until the next began)"
        in browser.find("#verdict").text
    )
    assert "compile · 34.8 s " in browser.texts("#chart-startup .ytick")
    assert "each lasts until the next begins" in browser.find("#startup").text
    text = browser.find("main").text
    assert (
        "cause: speculation-with-backend, subject: FlashInferBackend" in text and '{"' not in text
    )
    processes = browser.table("#manifest")
    assert processes["0"][processes["Rank"].index("Steps")] == "not known"
    assert re.search(r"\bsteps\s+not known", browser.find("#findings").text)
    assert "A log does not show steps." in text and "give all their files" not in text
    assert re.search(r"GPU busy in recorded work\s+not known", text)
