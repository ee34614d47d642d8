"""The dashboard's queries, as a real Prometheus answers them for a small fleet.

`falling` has two ranks that run some decode steps eager, and then hangs. `steady` has one, which
replays them all until gpuprobe loses sight of it. Nothing listens on `gone`.
"""

import contextlib
import math
import re
import socket
import sys

import pytest
from pytest import approx

from tests.support.monitoring.prometheus import SCRAPE_SECONDS, program, scraping
from tests.support.monitoring.recorded import Recorded
from tests.support.monitoring.shipped import TARGETS, VARIABLES, WORDS, filled

FALLING_MS, STEADY_MS = 5.2, 2.1


class Fleet:
    def __init__(self, prometheus, addresses):
        self.prometheus, self.addresses = prometheus, addresses
        self.names = {address: name for name, address in addresses.items()}
        self.spans = {}  # by stage, its first and last moment

    def filled(self, query, stage, server=None, rank=".*"):
        """The rate's interval is the whole stage."""
        first, last = self.spans[stage]
        instance = self.addresses[server].replace(".", r"\\.") if server else ".*"
        return filled(query, f"{round((last - first) * 1000)}ms", instance, rank)

    def series(self, name, stage, **chosen):
        query = self.filled(TARGETS[name]["expr"], stage, **chosen)
        return self.prometheus.query(query, self.spans[stage][1])

    def shown(self, name, stage, *labels, **chosen):
        """Each value, or the word for it, by its server's name and those labels."""
        found = {}
        for own, value in self.series(name, stage, **chosen):
            key = " ".join([self.names[own["instance"]], *(own[label] for label in labels)])
            assert key not in found
            found[key] = WORDS[name][value] if name in WORDS else value
        return found


@pytest.fixture(scope="module")
def fleet(standin, tmp_path_factory):
    program("prometheus")
    folder = tmp_path_factory.mktemp("fleet")
    server = [sys.executable, "-m", "tests.support.monitoring.server"]
    with contextlib.ExitStack() as stack:
        falling = stack.enter_context(Recorded(standin, folder / "falling", [*server, "2"]))
        steady = stack.enter_context(Recorded(standin, folder / "steady", [*server, "1"]))
        (gone := stack.enter_context(socket.socket())).bind(("127.0.0.1", 0))
        places = {"falling": falling.address, "steady": steady.address, "gone": gone.getsockname()}
        addresses = {name: f"{host}:{port}" for name, (host, port) in places.items()}
        prometheus = stack.enter_context(scraping(list(addresses.values()), folder))
        fleet = Fleet(prometheus, addresses)

        def stage(name, *conditions):
            last = prometheus.moment_when(*conditions)
            first = max((end for _, end in fleet.spans.values()), default=last)
            fleet.spans[name] = first - SCRAPE_SECONDS, last

        stage("start-up", "count(gpuprobe_graphs_planned) == 3", "count(up) == 3")
        # The first round gives the counters a past, without which rate() treats each differently.
        for name, steps in ("warm-up", 199), ("serving", 399):
            falling.send(f"rank.serve({FALLING_MS}, falls_off=True)")
            steady.send(f"rank.serve({STEADY_MS})")
            # Two scrapes in a row have all the steps, so the next stage can begin with one of them.
            counted = 'gpuprobe_step_duration_seconds_count{kind="decode"}'
            settled = f"count({counted} == {steps} and {counted} offset 1s == {steps}) == 3"
            stage(name, settled, "count(gpuprobe_step_allreduce_seconds) == 3")
        falling.send("rank.hang()")
        steady.send("rank.native.step_aside('another profiler')", f"rank.serve({STEADY_MS})")
        stage(
            "trouble",
            "gpuprobe_rank_lagging == 1",
            "gpuprobe_open_step_age_seconds",
            'gpuprobe_steps_total{kind="decode", path="unknown"} == 200',
        )
        yield fleet


@pytest.mark.slow
def test_the_dashboard(fleet):
    """One test, so that only one of pytest's workers starts the fleet."""
    every_query_has_data(fleet)
    variables_list_and_choose(fleet)
    start_up_is_shown(fleet)
    figures_are_right(fleet)
    trouble_is_shown_and_is_never_zero(fleet)
    alerts_are_pending(fleet)


def every_query_has_data(fleet):
    end = fleet.spans["trouble"][1]
    begin = end - math.ceil(end - fleet.spans["start-up"][1])  # So that a point falls on the end.
    for name, target in TARGETS.items():
        found = [series for stage in fleet.spans for series in fleet.series(name, stage)]
        assert found and all(math.isfinite(value) for _, value in found), name
        if target.get("instant"):
            continue
        query = fleet.filled(target["expr"], "serving")
        lines = fleet.prometheus.get("query_range", query=query, start=begin, end=end, step=0.25)
        legends = []
        for line in lines["result"]:
            assert all(math.isfinite(float(value)) for _, value in line["values"]), name
            legends.append(legend := legend_of(target, line["metric"]))
            # A failed scrape is Prometheus's own observation.
            is_observed = name == "Phase" and {value for _, value in line["values"]} == {"11"}
            assert legend.startswith("SYNTHETIC ") != is_observed, name
        assert legends and len(set(legends)) == len(legends), name
    # Rates outlast their server, so a row cannot take the mark from its phase alone.
    for name in "ServerPhase", "ServerStep", "RankPhase", "RankStep":
        found = fleet.series(name, "serving", server="falling")
        assert {labels.get("synthetic") for labels, _ in found} == {"true"}


def legend_of(target, labels):
    return re.sub(r"{{(\w+)}}", lambda found: labels.get(found[1], ""), target["legendFormat"])


def variables_list_and_choose(fleet):
    def options(name, **chosen):
        query = fleet.filled(VARIABLES[name], "serving", **chosen)
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
        return set(fleet.prometheus.get(f"label/{label}/values", **{"match[]": selector}))

    assert {name: options(name) for name in VARIABLES} == {
        "job": {"gpuprobe"},
        "instance": set(fleet.names),
        "rank": {"0", "1"},
    }
    assert options("rank", server="steady") == {"0"}
    assert fleet.shown("OffGraph", "serving", server="falling", rank="0") == approx(
        {"falling": 0.05}
    )
    for name in TARGETS:
        for stage in "start-up", "trouble":
            found = fleet.series(name, stage, server="steady")
            assert {fleet.names[labels["instance"]] for labels, _ in found} <= {"steady"}, name


def start_up_is_shown(fleet):
    def both(value):
        return {"falling": value, "steady": value}

    assert fleet.shown("Health", "start-up") == both("starting") | {"gone": "scrape fails"}
    assert fleet.shown("Phase", "start-up") == both("capturing") | {"gone": "scrape fails"}
    # If only one of a table's queries has rows, Grafana may name its column "Value", with no refId.
    assert set(fleet.shown("ServerPhase", "start-up", server="gone")) == {"gone"}
    assert fleet.shown("Captured", "start-up") == both(0.25)
    assert set(fleet.shown("StartUp", "start-up", "phase")) == {
        *("falling capturing", "steady capturing")
    }
    for name in "ServerOffGraph", "ServerStep", "OffGraph", "Decode", "P50", "GraphLaunches":
        assert fleet.shown(name, "start-up") == {}, name


def figures_are_right(fleet):
    def shown(name, *labels):
        return fleet.shown(name, "serving", *labels)

    assert shown("Health") == {
        "falling": "off the graph",
        "steady": "no fault seen",
        "gone": "scrape fails",
    }
    assert shown("Engine", "engine", "version") == {"falling vllm 1": 1, "steady vllm 1": 1}
    assert shown("OffGraph") == approx({"falling": 0.1, "steady": 0})
    assert shown("ServerOffGraph") == approx(shown("OffGraph"))
    assert shown("RankOffGraph", "rank") == approx(
        {"falling 0": 0.05, "falling 1": 0.1, "steady 0": 0}
    )
    assert shown("Paths", "path") == approx(
        {"falling full": 0.95, "falling eager": 0.1, "steady full": 1}
    )
    assert shown("Claims", "path") == {"falling full": 1, "steady full": 1}
    # Of 202 steps, each has an allreduce, and one kernel more if it is eager.
    assert shown("GraphLaunches") == approx({"falling": 190 / 202, "steady": 200 / 202})
    assert shown("KernelLaunches") == approx({"falling": 224 / 202, "steady": 204 / 202})

    usual = {"falling": FALLING_MS / 1000, "steady": STEADY_MS / 1000}
    for name, factor, error in (
        *(("Decode", 1.1, 1e-3), ("ServerStep", 1.1, 1e-3)),
        *(("P50", 1, 0.25), ("P99", 3, 0.25)),
    ):
        assert shown(name) == approx({s: factor * t for s, t in usual.items()}, rel=error), name
    assert shown("RankStep", "rank")["falling 1"] == approx(1.1 * usual["falling"], rel=1e-3)
    assert shown("Prefill", "kind") == approx(
        {f"{s} {kind}": t for s in usual for kind, t in (("prefill", 0.04), ("mixed", 0.03))},
        rel=1e-3,
    )
    assert shown("Allreduce", "rank") == dict.fromkeys(("falling 0", "falling 1", "steady 0"), 5e-6)
    assert shown("Sight") == dict.fromkeys(usual, "steps and launches")
    assert shown("NoneLags") == dict.fromkeys(usual, "none lags") and shown("Lags") == {}

    # Two ranks show what each of them does, and not twice that.
    for name, label in ("Steps", ["kind"]), ("AllGraphs", []), ("AllKernels", []):
        ranks = [fleet.shown(name, "serving", *label, server="falling", rank=r) for r in "01"]
        for key in ranks[0]:
            assert shown(name, *label)[key] == max(rank[key] for rank in ranks) > 0
    steps = shown("Steps", "kind")
    assert steps["falling decode"] == approx(200 * steps["falling prefill"])


def trouble_is_shown_and_is_never_zero(fleet):
    def shown(name, *labels):
        return fleet.shown(name, "trouble", *labels)

    assert shown("Health")["steady"] == "not watched"
    assert shown("Sight") == {"falling": "steps and launches", "steady": "steps only"}
    assert shown("Paths", "path") == {"steady unknown": 1}
    assert shown("Claims", "path") == {"steady full": 1}
    assert shown("Decode")["steady"] > 0  # Now by the real clock.
    for name in "OffGraph", "GraphLaunches", "KernelLaunches":
        assert shown(name) == {}, name
    assert set(shown("ServerOffGraph")) == {"falling"}
    assert set(shown("AllGraphs")) == set(shown("AllKernels")) == {"falling"}
    assert shown("Lags", "rank") == {"falling 1": "lags"}
    assert shown("ServerLagging") == {"falling": "yes", "steady": "no"}
    assert set(shown("OpenStep")) == {"falling"}


def alerts_are_pending(fleet):
    at = fleet.prometheus.moment_when('ALERTS{alertname="LaunchesNotWatched"}')
    found = {
        (labels["alertname"], fleet.names[labels["instance"]], labels.get("rank"))
        for labels, _ in fleet.prometheus.query("last_over_time(ALERTS[5m])", at)
    }
    # On a busy machine any scrape may time out.
    assert found - {("ScrapeFails", name, None) for name in ("falling", "steady")} == {
        ("DecodeFellOffTheGraph", "falling", "0"),
        ("DecodeFellOffTheGraph", "falling", "1"),
        ("LaunchesNotWatched", "steady", "0"),
        ("ScrapeFails", "gone", None),
    }
