"""The queries of the files in monitoring/, and the names that they use."""

import json
import re

from gpuprobe.model.step_fields import StepKind, StepPath
from tests.support.common import ROOT

FOLDER = ROOT / "monitoring"
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
TARGETS = {target["refId"]: target for panel in PANELS for target in panel["targets"]}
VARIABLES = {v["name"]: v["query"] for v in DASHBOARD["templating"]["list"] if v["type"] == "query"}
ALERTS = dict(
    re.findall(r"alert: (\w+)\s+expr: >?(.*?)\n +for:", (FOLDER / "alerts.yml").read_text(), re.S)
)

_TARGET_LABELS = {"job", "instance"}
_OF_UNNUMBERED_RANKS = {"host", "pid"}
# These have no series until such a step has run.
_RARE = {("kind", StepKind.EMPTY.label), ("path", StepPath.EMPTY.label)}


def _mappings():
    for panel in PANELS:
        if mappings := panel["fieldConfig"]["defaults"].get("mappings"):
            yield from ((target["refId"], mappings) for target in panel["targets"])
        for column in panel["fieldConfig"]["overrides"]:
            name = column["matcher"]["options"].removeprefix("Value #")
            yield from ((name, s["value"]) for s in column["properties"] if s["id"] == "mappings")


# By query, the word that the dashboard shows for each value.
WORDS = {
    name: {int(value): shown["text"] for value, shown in mapping["options"].items()}
    for name, (mapping,) in _mappings()
    if name in TARGETS
}


def filled(query, rate_interval, instance=".*", rank=".*"):
    """As Grafana fills in its variables."""
    known = {"job": "gpuprobe", "instance": instance, "rank": rank}
    known["__rate_interval"] = rate_interval
    return re.sub(r"\$(\w+)", lambda found: known[found[1]], query)


def unserved(query, samples):
    """The metrics, labels and labels' values in `query` that none of the samples has."""
    missing, labels = [], _TARGET_LABELS | _OF_UNNUMBERED_RANKS
    for name, matchers in re.findall(r"(gpuprobe_\w+)(?:\{(.*?)\})?", query):
        pairs = {pair for s in samples if s.name == name for pair in s.labels.items()}
        own = _TARGET_LABELS | {label for label, _ in pairs}
        missing += [] if pairs else [name]
        for label, wanted in re.findall(r'(\w+)[=!~]+"(.*?)"', matchers):
            missing += [] if label in own else [label]
            if label not in _TARGET_LABELS and not wanted.startswith("$"):
                missing += [v for v in wanted.split("|") if (label, v) not in pairs | _RARE]
        labels |= own
    grouped = re.findall(r"\b(?:by|without|on|ignoring) \((.*?)\)", query)
    grouped += re.findall(r"^label_values\(.*, (\w+)\)$", query)
    return missing + [name for name in re.findall(r"\w+", " ".join(grouped)) if name not in labels]
