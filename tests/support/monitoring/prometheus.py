"""A real Prometheus on loopback, which runs the shipped configuration and alerts."""

import contextlib
import json
import re
import shutil
import subprocess
import time
import urllib.error
from urllib.parse import urlencode

from tests.support.common import real_part
from tests.support.live_servers import until
from tests.support.monitoring.shipped import FOLDER
from tests.support.real_servers import NO_PROXY, free_port

SCRAPE_SECONDS = 1


def program(name):
    return real_part(f"prometheus/usr/bin/{name}")


class Prometheus:
    def __init__(self, address):
        self.address = address

    def get(self, path, **parameters):
        url = f"http://{self.address}/api/v1/{path}?{urlencode(parameters)}"
        try:
            return json.load(NO_PROXY.open(url, timeout=30))["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{parameters}: {error.read()}") from None

    def query(self, query, at):
        found = self.get("query", query=query, time=at)["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    def moment_when(self, *conditions):
        """A time at which all had data. It is so far back that no scrape can still add to it."""

        def moment():
            time.sleep(0.2)
            at = round(time.time() - 1.5 * SCRAPE_SECONDS, 3)
            return all(self.query(condition, at) for condition in conditions) and at

        return until(moment)

    def is_ready(self):
        with contextlib.suppress(OSError):
            return NO_PROXY.open(f"http://{self.address}/-/ready", timeout=30)


@contextlib.contextmanager
def scraping(targets, folder):
    text = (FOLDER / "prometheus.yml").read_text().replace("15s", f"{SCRAPE_SECONDS}s")
    text, changes = re.subn(r"targets: .*", f"targets: {json.dumps(targets)}", text)
    assert changes == 1
    (folder / "prometheus.yml").write_text(text)
    shutil.copy(FOLDER / "alerts.yml", folder)
    prometheus = Prometheus(f"127.0.0.1:{free_port()}")
    command = [program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command += [f"--web.listen-address={prometheus.address}", "--log.level=warn"]
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            until(lambda: process.poll() is not None or prometheus.is_ready())
            assert process.returncode is None
            yield prometheus
        finally:
            process.kill()
