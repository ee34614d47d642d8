"""The report in Markdown, as a parser reads it."""

import random
import re

import pytest
from markdown_it import MarkdownIt

import gpuprobe
from gpuprobe.render.blocks import Grid, Item, Prose
from gpuprobe.render.markdown import markdown_of
from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import Scenario, build_schedule
from tests.support.commands import give_input, text_of
from tests.support.common import ROOT, real_trace
from tests.support.served_steps import in_lockstep, vllm

PARSER = MarkdownIt().enable(["table", "strikethrough"])
SAMPLES = ROOT / "docs/guides/samples"
ODD = "<img src=x> **a** _b_ [c](d) ~~e~~ $f$ | &amp; \\ @all www.x.org"


def texts_of(markdown):
    """Of each paragraph, heading and cell. None has more markup than bold and code."""
    blocks = PARSER.parse(markdown)
    assert not {block.type for block in blocks} & {"html_block", "code_block", "fence", "hr"}
    inline = [block.children for block in blocks if block.type == "inline"]
    types = {token.type for tokens in inline for token in tokens}
    assert types <= {"text", "code_inline", "strong_open", "strong_close"}
    return ["".join(token.content for token in tokens) for tokens in inline]


def assert_holds_the_text_report(profile):
    def words(text):
        return set(re.findall(r"\w+(?:[.,]\d+)*", text))

    # The terminal cuts long names, and has a head of two lines.
    text = re.sub(r"\S*\.\.\.|Medians  | reduces|all-  ", "", profile.report_text(whole=True))
    markdown = profile.report_markdown(whole=True)
    assert words(text) - words(" ".join(texts_of(markdown))) == set()
    return markdown


def test_it_has_the_sections_and_tables_of_the_text(tmp_path):
    scenario = Scenario(ranks=2, steps=4, layers=4)
    write_nsys(build_schedule(scenario), tmp_path / "t.sqlite")
    scenario.model.write_config(tmp_path / "config.json")
    inputs = {"model": tmp_path / "config.json", "floor": SAMPLES / "floor.json", "target": 5000}
    profile = gpuprobe.load(tmp_path / "t.sqlite", **inputs)
    markdown = assert_holds_the_text_report(profile)
    assert markdown.startswith("### gpuprobe report: PROVEN\n\n**SYNTHETIC DATA")
    page = PARSER.render(markdown)
    titles = {"Verdict", "Target", "Steps", "Breakdown", "Compute", "Collectives"}
    assert titles < set(re.findall("<h4>(.*)</h4>", page)) and page.count("<table>") == 6
    assert "Every kernel" in markdown and "Every kernel" not in profile.report_markdown()


@pytest.mark.parametrize("name", ["run", "crashed.log"])
def test_it_holds_changes_and_a_logs_facts(name):
    assert_holds_the_text_report(gpuprobe.load(SAMPLES / name))


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["kineto/*", "nsys/*.sqlite", "nsys/*.csv", "logs/[sv]*.log"])
def test_it_holds_the_text_report_of_every_real_input(pattern):
    paths = list(real_trace("").glob(pattern))
    assert paths
    for path in paths:
        assert_holds_the_text_report(gpuprobe.load(path))


def test_an_inputs_text_stays_text(monkeypatch):
    ranks = in_lockstep({}, name="k|`x`<T>*a*")
    give_input(monkeypatch, *ranks, engine=vllm(version=ODD), caveats=[f"# {ODD}", f"1. {ODD}"])
    texts = texts_of(text_of("report", "_x_[1].json", "--format", "markdown"))
    assert {"Input: _x_[1].json", f"Engine: vllm {ODD}", f"# {ODD}", f"1. {ODD}"} < set(texts)
    assert [text for text in texts if text.startswith("k|`x`")]


def test_any_text_comes_back_from_the_parser():
    choose = random.Random(1)
    for _ in range(500):
        name = "".join(choose.choices("a1._*`|\\<>&#[]()!~$:@-+=", k=choose.randint(1, 8)))
        prose = name.replace("`", " ").strip() or "a"  # In prose, backticks mark code.
        grid = Grid([["a", "b"], [prose, name]], ends_in_names=True)
        found = texts_of(markdown_of([Prose(prose), Item(prose), grid]))
        assert found == [prose, prose, "a", "b", prose, name]
