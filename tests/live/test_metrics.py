"""The metrics, as Prometheus's own parser reads them, and the process that serves them."""

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import urllib.error

import psutil
import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from gpuprobe.cli.metrics_server import MOST_CLIENTS
from gpuprobe.live.recording.snapshot import STEP_TIME_BOUNDS, RankSnapshot, StepTimes
from gpuprobe.live.status import RankStatus, Status
from gpuprobe.render.prometheus import METRICS, render_prometheus
from gpuprobe.util.errors import GpuprobeError
from tests.support.commands import invoke
from tests.support.common import GPUPROBE, PRELUDE, ROOT, python, real_program
from tests.support.live_servers import until
from tests.support.real_servers import NO_PROXY

MANUAL = (ROOT / "docs/monitoring.md").read_text()
NOTHING_KNOWN = RankSnapshot(
    **dict.fromkeys(RankSnapshot.__struct_fields__)
    | {"rank": 0, "pid": 7, "steps": {}, "declared_steps": {}, "rank_is_given": True}
    | {"ends_early": False, "watched": False, "step_times": {}, "polled_ns": 9 * 10**9}
)
# Each line on its stdin is a step. `open` stays open.
SERVER = """
import os, sys, time
native = recorder()
gpu.set_time(time.time_ns())
native.facts(rank=0, group=0, engine={"name": "vllm", "version": "1"})
phase = {"name": "capture", "start_ns": gpu.time}
native.facts(phase=phase, graphs_planned=2, graphs_captured=1)
graph = gpu.graph_of(9)
links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
print(os.getpid(), sum("socket:" in link for link in links), flush=True)
for line in sys.stdin:
    native.facts(phase=phase | {"duration_ns": 1})
    native.begin_step("decode")
    native.decide_step("full", 1, None)
    gpu.kernel() if "eager" in line else gpu.replay(graph)
    gpu.allreduce(8)
    gpu.driver.standin_wait_for_gpu()
    if "open" not in line:
        native.end_step()
print("served to the end", flush=True)
sys.exit(5)
"""


def samples_in(text):
    found = [s for family in text_string_to_metric_families(text) for s in family.samples]
    assert len({(s.name, *sorted(s.labels.items())) for s in found}) == len(found)
    return found


def family_of(name):
    return re.sub("_(bucket|sum|count)$", "", name)


def values(samples, name, **labels):
    own = [s for s in samples if s.name == f"gpuprobe_{name}"]
    return [s.value for s in own if labels.items() <= s.labels.items()]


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


def test_a_status_with_no_recording():
    ranks = [RankStatus(n, "capturing", None, graphs_captured=n, graphs_planned=9) for n in (0, 1)]
    status = Status(1, False, "stalled", ranks, lagging_ranks=[0])
    samples = samples_in(render_prometheus(status))
    assert [s.labels for s in samples if s.name == "gpuprobe_phase" and s.value] == [
        {"phase": "stalled"}
    ]
    assert values(samples, "graphs_captured") == [0, 1] == values(samples, "rank_lagging")[::-1]
    assert not values(samples, "steps_total") and not values(samples, "launches_watched")


def test_labels_stay_text_and_tell_unnumbered_ranks_apart():
    awkward = 'a"} 1\nup{b="\\n é'
    snapshots = [replace(NOTHING_KNOWN, rank=None, pid=pid, host=awkward) for pid in (7, 8)]
    samples = rendered(*snapshots, engine="vllm", engine_version=awkward)
    assert values(samples, "engine_info", version=awkward) == [1]
    assert values(samples, "recording_intact", host=awkward, pid="8") == [1]


class Recorded:
    def __init__(self, standin, folder):
        options = ["-o", folder, "--metrics-port", "0", "--nvml-interval", "0"]
        self.record = subprocess.Popen(
            [*GPUPROBE, "record", *options, "--", *python(PRELUDE + SERVER)],
            cwd=ROOT,
            env=os.environ | {"STANDIN": str(standin)},
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
            text=True,
        )
        told = self.record.stderr.readline() + self.record.stderr.readline()
        self.url, port = re.search(r"metrics at (http://127.0.0.1:(\d+)/metrics)", told).groups()
        self.address = "127.0.0.1", int(port)
        self.pid, self.sockets = map(int, self.record.stdout.readline().split())
        # Unlike children(), this bears a helper that ends meanwhile, as the topology's does.
        (self.helper,) = (
            p
            for p in psutil.process_iter(["ppid", "cmdline"])
            if p.info["ppid"] == self.record.pid
            and "metrics_server" in " ".join(p.info["cmdline"] or [])
        )

    def send(self, *steps):
        print(*steps, sep="\n", file=self.record.stdin, flush=True)

    def scrape_with(self, name, **labels):
        def scrape():
            try:
                samples = samples_in(NO_PROXY.open(self.url, timeout=30).read().decode())
            except urllib.error.HTTPError as error:
                assert error.code == 503, error.read()
                return None
            return any(values(samples, name, **labels)) and samples

        return until(scrape)

    def ask(self, request):
        with socket.create_connection(self.address, 30) as client:
            client.sendall(request)
            with contextlib.suppress(ConnectionResetError):
                return client.makefile("rb").read()
        return b""

    def helper_has_ended(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return self.helper.status() == psutil.STATUS_ZOMBIE
        return True

    def finish(self):
        assert self.record.communicate(timeout=60)[0] == "served to the end\n"
        return self.record.returncode


@pytest.fixture
def recorded(standin, tmp_path):
    started = Recorded(standin, tmp_path / "run")
    yield started
    if not started.record.stdin.closed:
        started.record.communicate(timeout=60)


def test_all_that_the_manual_uses_is_served(recorded):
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
    assert values(samples, "declared_steps_total") == [3]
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
    selectors = re.findall(r"gpuprobe_(\w+)\{(.*?)\}", MANUAL)
    assert len(selectors) == 4
    for name, matchers in selectors:
        for label, wanted in re.findall(r'(\w+)=~?"(.*?)"', matchers):
            assert all(values(samples, name, **{label: value}) for value in wanted.split("|"))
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
