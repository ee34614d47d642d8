"""Runs `gpuprobe accept` on real vLLM on the CPU, with one command line for every release.

Run it as a module. Arguments: the vLLM environment, the folder, then more options for `accept`.
"""

import os
import sys

from tests.support.real_servers import free_port
from tests.support.vllm_cpu.serve import command_of, environment

# Small, since a step takes a fifth of a second in Triton's interpreter.
LOAD = ["--input-tokens", "24", "--output-tokens", "6", "--concurrency", "2"]


def main(venv, folder, *options):
    free_port()  # It brings loopback up.
    port = "8000" if os.environ.get("OWN_NETWORK") else str(free_port())
    _, *arguments = command_of(venv, "--enforce-eager", "-cc", '{"custom_ops": ["none"]}')
    arguments[1] = os.path.relpath(arguments[1])  # the model, named alike in every checkout
    server = ["vllm", *arguments, "--host", "127.0.0.1", "--port", port]
    accept = [sys.executable, "-m", "gpuprobe", "accept", "-o", folder, *LOAD, *options]
    env = environment() | {"PATH": f"{venv}/bin:{os.environ['PATH']}"}
    os.execve(sys.executable, [*accept, "--", *server], env)


if __name__ == "__main__":
    main(*sys.argv[1:])
