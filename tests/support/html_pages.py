"""HTML reports, and what they say with no browser."""

import base64
import gzip
import json
import re
from html.parser import HTMLParser

from gpuprobe.analysis.charts import build_charts
from gpuprobe.analysis.findings.finding import Cost, Finding
from gpuprobe.analysis.report import build_report
from gpuprobe.analysis.steps import analyse
from gpuprobe.model.engine import Phase
from gpuprobe.model.manifest import Manifest
from gpuprobe.render.html import render_html
from tests.support.common import unwrapped
from tests.support.long_runs import LongRun, trace_of
from tests.support.timelines import ALLREDUCE

SCRIPT = "</script><img src=x onerror=window.ran=1>"
PLOTLY_MARKUP = "<a href=x><b>%{y}&lt;"
INVISIBLE = "<!--\u2028\u202e\ud800"
HOSTILE = SCRIPT + PLOTLY_MARKUP + INVISIBLE
HOSTILE_AS_SHOWN = SCRIPT + PLOTLY_MARKUP + r"<!--\u2028\u202e\ud800"


def charts_for(analysis):
    return build_charts(analysis, build_report(analysis))


def page_of(analysis, target=None, findings=None):
    report = build_report(analysis, target)
    if findings is not None:
        report.findings = findings
    return render_html(report, build_charts(analysis, report))


def finding(name, explained_by=None, text="It is slow.", advice="Pass `--fast`."):
    cost = Cost("That costs 9.3 ms a step.")
    return Finding(name, "warning", None, text, {text: [text]}, advice, cost, explained_by)


def hostile_page():
    """It has every section, and HOSTILE wherever an input's text can go."""
    run = LongRun.steady(600, timed_share=0.5)
    processes = [run.process(rank) for rank in range(2)]
    for process in processes:
        process.names, process.host = [HOSTILE, ALLREDUCE + HOSTILE], HOSTILE
        process.phases = [Phase(PLOTLY_MARKUP, 0, 10**9), Phase(HOSTILE, 10**9, 10**9)]
        process.phases.append(Phase(INVISIBLE, 2 * 10**9))
        object.__setattr__(process.hook_steps, "reason", 0 * run.tokens)
    trace = trace_of(processes)
    trace.caveats.append(f"`{HOSTILE}`")
    trace.engine.attention_backend = trace.engine.version = HOSTILE
    texts = dict.fromkeys(("timing", "step", "host", "started"), HOSTILE)
    trace.manifests.append(Manifest(command=[HOSTILE], environment={HOSTILE: HOSTILE}, **texts))
    findings = [finding(HOSTILE, text=HOSTILE, advice=f"`{HOSTILE}`")]
    return page_of(analyse(trace), 100, findings)


def series_of(page, part="charts"):
    packed = re.search(r'id="series">([^<]*)', page)[1]
    return json.loads(gzip.decompress(base64.b64decode(packed)))[part]


class Sections(HTMLParser):
    """`text` is by the id of the section."""

    def __init__(self, page):
        super().__init__()
        self.text, self.tags, self._inside = {}, set(), None
        self.feed(page[page.index("<body>") : page.index("<footer>")])
        self.text = {name: unwrapped(text) for name, text in self.text.items()}

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "section":
            self._inside = dict(attributes)["id"]
        if tag in ("td", "th", "dd", "dt"):
            self.handle_data(" ")

    def handle_data(self, data):
        self.text[self._inside] = self.text.get(self._inside, "") + data
