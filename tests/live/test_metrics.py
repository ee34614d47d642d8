"""The metrics, as Prometheus's own parser reads them, and the process that serves them."""

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from itertools import pairwise

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from gpuprobe.cli.metrics_server import MOST_CLIENTS
from gpuprobe.live.recording.snapshot import STEP_TIME_BOUNDS, RankSnapshot, StepTimes
from gpuprobe.live.status import Cause, RankStatus, Status
from gpuprobe.render.prometheus import METRICS, render_prometheus
from gpuprobe.util.errors import GpuprobeError
from tests.support.commands import invoke
from tests.support.common import ROOT, real_program
from tests.support.live_servers import until
from tests.support.monitoring import shipped
from tests.support.monitoring.recorded import Recorded, family_of, samples_in, values

MANUAL = (ROOT / "docs/monitoring.md").read_text()
NOTHING_KNOWN = RankSnapshot(
    **dict.fromkeys(RankSnapshot.__struct_fields__)
    | {"rank": 0, "pid": 7, "steps": {}, "declared_steps": {}, "rank_is_given": True}
    | {"ends_early": False, "watched": False, "step_times": {}, "polled_ns": 9 * 10**9}
)


def rendered(*snapshots, **fields):
    ranks = [RankStatus(snapshot.rank, "ready", snapshot) for snapshot in snapshots]
    return samples_in(render_prometheus(Status(1, False, "ready", ranks, **fields)))


def test_what_is_not_known_has_no_series():
    samples = rendered(replace(NOTHING_KNOWN, steps={"decode": {"unknown": 3}}))
    assert {s.name.removeprefix("gpuprobe_") for s in samples} == {
        *("phase", "rank_phase", "recording_intact", "launches_watched"),
        "steps_total",
    }
    assert values(samples, "steps_total") == [3] and values(samples, "launches_watched") == [0]
    assert not any("synthetic" in s.labels for s in samples)


def test_times_are_in_seconds_and_a_damaged_recording_claims_no_silence():
    snapshot = replace(NOTHING_KNOWN, last_step_ns=6_500_000_000, allreduce_ns_per_step=2.5e6)
    assert values(rendered(snapshot), "last_step_age_seconds") == [2.5]
    assert values(rendered(snapshot), "step_allreduce_seconds") == [0.0025]
    full = rendered(replace(snapshot, ends_early=True))
    assert (values(full, "last_step_age_seconds"), values(full, "recording_intact")) == ([], [0])


def test_step_times_are_a_histogram():
    at_most = {bound: 3 * (float(bound) >= 0.02) for bound in STEP_TIME_BOUNDS}
    snapshot = replace(NOTHING_KNOWN, step_times={"decode": StepTimes(4, 60_050_000_000, at_most)})
    text = render_prometheus(Status(1, False, "ready", [RankStatus(0, "ready", snapshot)]))
    (family,) = (f for f in text_string_to_metric_families(text) if f.type == "histogram")
    *buckets, total, count = family.samples
    bounds = [float(bucket.labels["le"]) for bucket in buckets]
    assert bounds == sorted(set(bounds)) and bounds[-1] == float("inf")
    assert [bucket.value for bucket in buckets] == [*at_most.values(), 4]
    assert total[:3] == (f"{family.name}_sum", {"rank": "0", "kind": "decode"}, 60.05)
    assert (count.name, count.value) == ("gpuprobe_step_duration_seconds_count", 4)


def test_buckets_are_narrow_and_keep_the_bounds_that_queries_may_name():
    bounds = [float(bound) for bound in STEP_TIME_BOUNDS if float(bound) <= 1]
    assert (bounds[0], bounds[-1]) == (0.001, 1)
    assert max(high / low for low, high in pairwise(bounds)) == pytest.approx(1.25)
    earlier = "0.001 0.002 0.003 0.005 0.0075 0.01 0.015 0.02 0.03 0.04 0.05 0.075 0.1 0.15 0.25"
    assert {*earlier.split(), "0.5", "1.0", "2.5", "5.0", "10.0", "30.0"} <= set(STEP_TIME_BOUNDS)


def test_a_rare_path_is_there_at_0_before_its_first_step():
    watched = replace(NOTHING_KNOWN, watched=True, graph_launches=0)
    for path in "eager", "partial", "unknown":
        assert values(rendered(watched), "steps_total", kind="decode", path=path) == [0]
    assert not values(rendered(replace(watched, watched=False)), "steps_total", path="eager")
    assert not values(rendered(watched), "declared_steps_total")
    claiming = rendered(replace(watched, declared_steps={"prefill": {"piecewise": 1}}))
    assert values(claiming, "declared_steps_total", kind="decode", path="eager") == [0]


def test_a_status_with_no_recording():
    ranks = [RankStatus(n, "capturing", None, graphs_captured=n, graphs_planned=9) for n in (0, 1)]
    status = Status(1, False, "stalled", ranks, lagging_ranks=[0])
    samples = samples_in(render_prometheus(status))
    assert [s.labels for s in samples if s.name == "gpuprobe_phase" and s.value] == [
        {"phase": "stalled"}
    ]
    assert values(samples, "graphs_captured") == [0, 1] == values(samples, "rank_lagging")[::-1]
    assert not values(samples, "steps_total") and not values(samples, "launches_watched")


def test_whether_steps_are_unseen_needs_a_log():
    def unseen(sources, *causes):
        found = [Cause(name, "") for name in causes]
        return values(rendered(sources=sources, causes=found), "steps_unseen")

    assert unseen(["recording"]) == unseen(["log"]) == []
    assert unseen(["log", "recording"], "other") == [0]
    assert unseen(["log", "recording"], "unseen-steps") == unseen(["log"], "unseen-steps") == [1]


def test_labels_stay_text_and_tell_unnumbered_ranks_apart():
    awkward = 'a"} 1\nup{b="\\n é'
    snapshots = [replace(NOTHING_KNOWN, rank=None, pid=pid, host=awkward) for pid in (7, 8)]
    samples = rendered(*snapshots, engine="vllm", engine_version=awkward)
    assert values(samples, "engine_info", version=awkward) == [1]
    assert values(samples, "recording_intact", host=awkward, pid="8") == [1]


@pytest.fixture
def recorded(standin, tmp_path):
    with Recorded(standin, tmp_path / "run") as started:
        yield started


def test_all_that_the_manual_the_dashboard_and_the_alerts_use_is_served(recorded):
    at_first = recorded.scrape_with("graphs_planned")
    assert values(at_first, "steps_total", kind="decode", path="eager", rank="0") == [0]
    assert values(at_first, "phase", phase="capturing") == [1]
    recorded.send("full", "full", "eager", "open")
    recorded.scrape_with("open_step_age_seconds")
    recorded.scrape_with("steps_total", path="eager")
    samples = recorded.scrape_with("step_allreduce_seconds")
    assert [values(samples, "steps_total", kind="decode", path=p) for p in ("full", "eager")] == [
        *([2], [1])
    ]
    assert values(samples, "declared_steps_total", kind="decode") == [3, 0, 0]
    assert values(samples, "graph_launches_total") == [2]
    assert values(samples, "kernel_launches_total") == [4]
    assert values(samples, "step_allreduce_seconds") == [5e-6]
    assert values(at_first, "step_duration_seconds_count", kind="decode", rank="0") == [0]
    assert values(samples, "step_duration_seconds_count", kind="decode") == [3]
    assert all(s.labels["synthetic"] == "true" for s in samples)

    samples += at_first
    rows = re.findall(r"^\| `(gpuprobe_\w+)` \|([^|]*)\|", MANUAL, re.MULTILINE)
    assert {name for name, _ in rows} == {f"gpuprobe_{name}" for name in METRICS}
    named = set(re.findall(r"gpuprobe_\w+", MANUAL))
    assert set(map(family_of, named)) == {family_of(s.name) for s in samples}
    for name, labels in rows:
        served = {label for s in samples if family_of(s.name) == name for label in s.labels}
        assert served - {"rank", "synthetic"} == set(re.findall(r"\w+", labels))
    examples = re.findall(r"```promql\n(.*?)```", MANUAL, re.DOTALL)
    queries = [*examples, *shipped.ALERTS.values(), *shipped.VARIABLES.values()]
    queries += [target["expr"] for target in shipped.TARGETS.values()]
    assert {query: names for query in queries if (names := shipped.unserved(query, samples))} == {}
    assert recorded.finish() == 5 and recorded.helper_has_ended()


@pytest.mark.slow
def test_bad_clients_and_its_own_death_leave_the_command_alone(recorded):
    recorded.scrape_with("graphs_planned")
    assert recorded.sockets == 0 and recorded.helper.nice() == min(os.nice(0) + 10, 19)
    own, *others = (
        {os.readlink(f"/proc/{pid}/fd/{descriptor}") for descriptor in range(3)}
        for pid in (recorded.helper.pid, recorded.pid, recorded.record.pid)
    )
    assert (
        all(map(own.isdisjoint, others)) and os.getsid(recorded.helper.pid) == recorded.helper.pid
    )

    assert recorded.ask(b"GET /../manifest.json HTTP/1.1\r\n\r\n").startswith(b"HTTP/1.1 404")
    assert recorded.ask(b"POST /metrics HTTP/1.1\r\n\r\n").startswith(b"HTTP/1.1 405")
    assert recorded.ask(b"HEAD /metrics?a HTTP/1.1\r\n\r\n").endswith(b"close\r\n\r\n")
    assert recorded.ask(b"\xff\x00\n\n").startswith(b"HTTP/1.1 404")
    assert recorded.ask(b"x" * 20_000) == b""
    with contextlib.ExitStack() as silent:
        for _ in range(MOST_CLIENTS + 30):
            silent.enter_context(socket.create_connection(recorded.address, 30))
        recorded.send("eager")
        recorded.scrape_with("steps_total", path="eager")

    recorded.helper.kill()
    until(lambda: not recorded.helper.is_running())  # A zombie counts as running.
    until(lambda: not is_listening(recorded.address))
    recorded.send("full")
    assert recorded.finish() == 5


def is_listening(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


def test_it_ends_when_record_is_killed_and_the_command_does_not(recorded):
    recorded.record.kill()
    until(recorded.helper_has_ended)
    recorded.send("full")
    assert recorded.finish() == -signal.SIGKILL


def test_a_port_in_use_or_a_bad_address_leaves_no_folder(tmp_path):
    def refused(*options, words):
        with pytest.raises(GpuprobeError, match=words):
            invoke("record", "-o", tmp_path / "run", *options, "--", "touch", tmp_path / "ran")
        assert not list(tmp_path.iterdir())

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        refused("--metrics-port", port, words="already in use; choose another --metrics-port")
    refused("--metrics-port", 0, "--metrics-host", "a..b", words="not a valid host name; give")
    refused("--metrics-host", "127.0.0.1", words="add --metrics-port")


def test_systemd_accepts_the_manuals_unit(tmp_path):
    analyse = real_program("systemd-analyze")
    (program := tmp_path / "gpuprobe").symlink_to(sys.executable)
    text = re.search(r"```ini\n(.*?)```", MANUAL, re.DOTALL)[1]
    text = text.replace("/opt/vllm/bin/gpuprobe", str(program))
    (unit := tmp_path / "vllm.service").write_text(
        text.replace("]", "]\nDefaultDependencies=no", 1)
    )
    result = subprocess.run([analyse, "verify", "--man=no", unit], capture_output=True, text=True)
    assert result.returncode == 0 and "vllm.service" not in result.stderr, result.stderr

    for line in re.findall(r"^Exec\w+=(.*)", text.replace("\\\n", ""), re.MULTILINE):
        _, command, *words = shlex.split(line.partition(" -- ")[0])
        usage = invoke(command, "--help").stdout
        assert all(word in usage for word in words if word.startswith("-"))
