"""What the dashboard must keep to be believed and to import, and the alerts under promtool."""

import json
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpuprobe.model.phases import PHASES
from gpuprobe.render.prometheus import METRICS
from tests.support.common import ROOT
from tests.support.monitoring.prometheus import program
from tests.support.monitoring.shipped import (
    ALERTS,
    DASHBOARD,
    FOLDER,
    PANELS,
    TARGETS,
    WORDS,
    filled,
    unserved,
)

CASES = Path(__file__).with_name("alert_cases.yml")
each_panel = pytest.mark.parametrize(
    "panel", PANELS, ids=lambda panel: panel["targets"][0]["refId"]
)


def test_it_needs_no_plugin_and_no_answer_at_import():
    assert {panel["type"] for panel in PANELS} <= {"table", "timeseries", "state-timeline"}
    # File provisioning does not fill in `__inputs`, and an `id` belongs to one Grafana.
    assert DASHBOARD["uid"] and not {"id", "__inputs"} & set(DASHBOARD)
    source, *variables = DASHBOARD["templating"]["list"]
    assert (source["name"], source["type"]) == ("datasource", "datasource")
    assert {user["datasource"]["uid"] for user in PANELS + variables} == {"${datasource}"}


def test_panels_have_their_own_ids_queries_and_places():
    panels = DASHBOARD["panels"]
    assert len({panel["id"] for panel in panels}) == len(panels)
    assert len(TARGETS) == sum(len(panel["targets"]) for panel in PANELS)
    cells = [
        (place["x"] + x, place["y"] + y)
        for place in (panel["gridPos"] for panel in panels)
        for x in range(place["w"])
        for y in range(place["h"])
    ]
    assert len(set(cells)) == len(cells) and max(x for x, _ in cells) == 23


def test_every_metric_and_phase_is_shown():
    queries = " ".join(target["expr"] for target in TARGETS.values())
    assert [name for name in METRICS if f"gpuprobe_{name}" not in queries] == []
    codes = re.findall(r'(\d+) \* .*phase="(\w+)"', TARGETS["Phase"]["expr"])
    assert (
        [WORDS["Phase"][int(code)] for code, _ in codes] == [name for _, name in codes] == [*PHASES]
    )


@each_panel
def test_a_panel_does_not_mislead(panel):
    defaults = panel["fieldConfig"]["defaults"]
    assert defaults["noValue"].startswith("not known") and panel["description"]
    assert not defaults["custom"].get("spanNulls") and "stacking" not in defaults["custom"]
    assert "SYNTHETIC" in json.dumps(panel)
    for target in panel["targets"]:
        assert not re.search(r"\bvector\(|\babsent", target["expr"])
        # Only kinds and paths are ever added up.
        sums = re.findall(r"\bsum\b(?: without \((.*?)\))?", target["expr"])
        assert set(sums) <= {"path", "kind, path"}
        if "declared" in target["expr"]:
            assert "claims" in panel["title"] and "claims" in target["legendFormat"]


@pytest.mark.parametrize(
    ("query", "missing"),
    [
        ('max by (job, kind) (gpuprobe_a{kind=~"decode|empty", job="any"})', []),
        ("gpuprobe_a / gpuprobe_b", ["gpuprobe_b"]),
        ('gpuprobe_a{kind!~"decode|encode"}', ["encode"]),
        ('gpuprobe_a{rank=~"$rank"}', ["rank"]),
        ("sum without (kind, route) (gpuprobe_a)", ["route"]),
        ("label_values(gpuprobe_a, route)", ["route"]),
    ],
)
def test_a_name_that_is_not_served_is_noticed(query, missing):
    samples = [SimpleNamespace(name="gpuprobe_a", labels={"kind": "decode"})]
    assert unserved(query, samples) == missing


def test_each_alert_is_in_the_manual_and_has_a_firing_case_and_a_near_miss():
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert re.findall(r"^\| `([A-Z]\w+)` \|", manual, re.MULTILINE) == list(ALERTS)
    cases = re.findall(r"alertname: (\w+),?\s+exp_alerts:( \[\])?", CASES.read_text())
    assert set(cases) == {(name, none) for name in ALERTS for none in ("", " []")}


@pytest.mark.parametrize(
    "arguments",
    [
        ("check", "config", FOLDER / "prometheus.yml"),
        ("check", "rules", "--lint-fatal", FOLDER / "alerts.yml"),
        ("test", "rules", CASES),
    ],
    ids=["config", "rules", "cases"],
)
def test_promtool_passes(arguments):
    assert_promtool_passes(*arguments)


def assert_promtool_passes(*arguments):
    result = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
    assert result.returncode == 0 and "SUCCESS" in result.stdout, result.stdout + result.stderr


RANK = 'rank="0",host="h",pid="7"'
WATCHED = {f"launches_watched{{{RANK}}}": "1x5"}
INTACT = {f"recording_intact{{{RANK}}}": "1x5"}
UNSEEN = {"steps_unseen{}": "1x5"}
DECODE_STEPS = f'steps_total{{{RANK},kind="decode",path="%s"}}'
EAGER = {DECODE_STEPS % "eager": "0+9x5"}


def in_phase(name):
    return {f'phase{{phase="{phase}"}}': f"{phase == name:d}x5" for phase in PHASES}


@pytest.mark.parametrize(
    ("query", "series", "shown"),
    [
        ("Health", in_phase("failed") | WATCHED | EAGER, "failed"),
        ("Health", in_phase("stalled") | WATCHED | EAGER, "stalled"),
        ("Health", in_phase("serving") | WATCHED | EAGER, "off the graph"),
        ("Health", in_phase("stopped") | WATCHED, "stopped"),
        ("Health", in_phase("loading") | dict.fromkeys(WATCHED, "0x5"), "starting"),
        ("Health", in_phase("unknown") | WATCHED, "not known"),
        ("Health", in_phase("ready"), "not known"),
        ("Health", in_phase("ready") | WATCHED | {"steps_unseen{}": "0x5"}, "no fault seen"),
        ("Health", in_phase("ready") | WATCHED | UNSEEN, "steps not seen"),
        ("Health", in_phase("ready") | UNSEEN, "steps not seen"),
        ("Sight", WATCHED | INTACT | UNSEEN, "no steps, though the log shows requests"),
        ("Steps", {DECODE_STEPS % "full": "9x5", f"recording_intact{{{RANK}}}": "0x5"}, None),
    ],
)
def test_states_that_the_recorded_fleet_does_not_reach(query, series, shown, tmp_path):
    server = 'job="gpuprobe",instance="a"'
    named = {"gpuprobe_" + name.replace("{", f"{{{server},"): v for name, v in series.items()}
    named[f"up{{{server}}}"] = "1x5"
    values = [value for value, word in WORDS[query].items() if word == shown] if shown else []
    assert bool(values) == bool(shown)
    check = {
        "expr": filled(TARGETS[query]["expr"], "5m"),
        "eval_time": "5m",
        "exp_samples": [{"labels": f"{{{server}}}", "value": value} for value in values],
    }
    inputs = [{"series": name, "values": text} for name, text in named.items()]
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}
    (path := tmp_path / "case.yml").write_text(json.dumps({"tests": [case]}))
    assert_promtool_passes("test", "rules", path)
