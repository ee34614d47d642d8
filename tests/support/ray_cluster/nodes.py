"""Real Ray nodes, each with a host name of its own.

This must run in the ISOLATED namespaces: it then has loopback and nothing else, and all that it
started ends with it.
"""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.support.real_servers import free_port

ISOLATED = ["--net", "--mount-proc", "--pid", "--fork", "--kill-child"]
# Loopback too. Ray would replace 127.0.0.1 by the address that leads to a public server.
NODE_ADDRESS = "127.0.0.2"
ADDRESS = f"{NODE_ADDRESS}:6379"
HOSTS = ("node-a", "node-b", "node-c")
_AS_HOST = "import os, socket, sys; socket.sethostname(sys.argv[1]); "
_AS_HOST += "os.execv(sys.argv[2], sys.argv[2:])"


def on_host(host, command):
    return ["unshare", "--uts", sys.executable, "-c", _AS_HOST, host, *command]


def recorded(folder, command):
    return [sys.executable, "-m", "gpuprobe", "record", "-o", folder, "--", *command]


class Cluster:
    def __init__(self, work, python):
        assert os.getpid() == 1 and os.environ["OWN_NETWORK"], "run this under ISOLATED"
        free_port()  # brings loopback up
        self.work, self.python, self.nodes = Path(work), python, []
        hosts = self.work / "hosts"
        names = " ".join((socket.gethostname(), *HOSTS))
        # So that no look-up, forward or reverse, goes to a name server.
        lines = (f"127.0.0.1 localhost {names}", f"{NODE_ADDRESS} ray")
        hosts.write_text("".join(f"{line}\n::ffff:{line}\n" for line in lines))
        subprocess.run(["mount", "--bind", hosts, "/etc/hosts"], check=True)
        # A short path, because Ray makes sockets there. It also goes when we do.
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], check=True)
        # With no such file the head asks cloud metadata servers, even with usage statistics off.
        (self.work / "ray_bootstrap_config.yaml").write_text("{}")
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            del os.environ[name]
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ.update(
            HOME=str(work),
            RAY_ADDRESS=ADDRESS,
            RAY_TMPDIR="/dev/shm",
            RAY_USAGE_STATS_ENABLED="0",
            RAY_memory_monitor_refresh_ms="0",
        )

    def start(self, host, *flags, record=True):
        """The first node is the head. A recorded node's folder is named after its host."""
        role = ["--address", ADDRESS] if self.nodes else ["--head", "--include-dashboard=false"]
        first_port = 20_000 + 1000 * len(self.nodes)
        command = [
            *(self.python, "-m", "ray.scripts.scripts", "start", "--block", *role),
            *("--disable-usage-stats", "--node-ip-address", NODE_ADDRESS, "--num-cpus", "0"),
            *("--object-store-memory", "80000000", "--resources", f'{{"{host}": 8}}'),
            *("--min-worker-port", str(first_port), "--max-worker-port", str(first_port + 999)),
            *flags,
        ]
        log = self.work / f"{host}.log"
        with log.open("w") as output:
            node = subprocess.Popen(
                on_host(host, recorded(self.work / host, command) if record else command),
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                stdout=output,
                stderr=output,
            )
        self.nodes.append(node)
        while "Ray runtime started" not in log.read_text():
            assert node.poll() is None, log.read_text()
            time.sleep(0.2)

    def stop(self):
        for node in reversed(self.nodes):
            node.terminate()
            node.wait(90)
