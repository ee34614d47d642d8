"""Real vLLM on the CPU, with its Ray executor and a worker on each of two recorded nodes.

Arguments: a folder to work in, and the vLLM environment.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from tests.support.ray_cluster.nodes import HOSTS, NODE_ADDRESS, Cluster, on_host, recorded
from tests.support.real_servers import MODEL, wait_until_ready
from tests.support.vllm_cpu import serve


def main(work, venv):
    variables = serve.environment() | serve.NO_COMPILER
    plugin = Path(__file__).parent / "plugin"
    variables["PYTHONPATH"] += f":{plugin}:{os.environ['PYTHONPATH']}"
    os.environ.update(variables)
    # The plugin sets the first later, and with the second vLLM would load no platform plugin.
    del os.environ["CUDA_VISIBLE_DEVICES"], os.environ["VLLM_TARGET_DEVICE"]
    cluster = Cluster(work, f"{venv}/bin/python")
    # 0.16 wants an address for each node, and its front end on the head's.
    for host, address in zip(HOSTS, (NODE_ADDRESS, "127.0.0.1"), strict=False):
        os.environ["VLLM_HOST_IP"] = address
        cluster.start(host, "--num-gpus", "1")
    os.environ["VLLM_HOST_IP"] = NODE_ADDRESS
    command = [
        *(f"{venv}/bin/vllm", "serve", MODEL, "--served-model-name", "m"),
        *("--load-format", "dummy", "--skip-tokenizer-init", "--dtype", "float32"),
        *("--host", "127.0.0.1", "--port", "8000", "--max-model-len", "256"),
        *("--max-num-batched-tokens", "64", "--max-num-seqs", "8"),
        *("-cc", '{"custom_ops": ["none"]}', "--enforce-eager"),
        *("-tp", "2", "--distributed-executor-backend", "ray"),
    ]
    server = subprocess.Popen(on_host(HOSTS[0], recorded(cluster.work / "server", command)))
    wait_until_ready(server, "http://127.0.0.1:8000")
    serve.complete("http://127.0.0.1:8000", 0, [3], 5)
    time.sleep(1)  # Only rank 0 answers, so the other may still be in its last step.
    server.terminate()
    server.wait(60)
    cluster.stop()


main(*sys.argv[1:])
