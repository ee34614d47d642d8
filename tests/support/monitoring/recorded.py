"""A program under `gpuprobe record --metrics-port`, and the samples that it serves."""

import contextlib
import os
import re
import socket
import subprocess
import urllib.error

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.common import GPUPROBE, PRELUDE, ROOT, python
from tests.support.live_servers import until
from tests.support.real_servers import NO_PROXY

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
print("INFO 01-01 00:00:00 [api_server.py:1] vLLM API server version 1", file=sys.stderr)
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


class Recorded:
    def __init__(self, standin, folder, command=None):
        command = command or python(PRELUDE + SERVER)
        options = ["-o", folder, "--metrics-port", "0", "--nvml-interval", "0"]
        self.record = subprocess.Popen(
            [*GPUPROBE, "record", *options, "--", *command],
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

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if not self.record.stdin.closed:
            self.record.communicate(timeout=60)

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
