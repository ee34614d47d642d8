"""`status` and `wait` on real vLLM that knows nothing of gpuprobe.

Run it as a module. Arguments: the vLLM environment, and a folder for the log.
"""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.real_servers import ask, free_port, wait_for
from tests.support.vllm_cpu.serve import command_of, complete, environment


@contextlib.contextmanager
def started(command, log):
    with log.open("ab") as output:
        server = subprocess.Popen(
            command, env=environment(), stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def main(venv, folder):
    log, port = Path(folder, "server.log"), free_port()
    flags = ["--enforce-eager", "-cc", '{"custom_ops": ["none"]}']
    command = command_of(venv, *flags, "--host", "127.0.0.1", "--port", str(port))
    with started([*command, "--no-such-flag"], log):
        exit_code, status = ask("wait", log, "--timeout", 120)
        assert exit_code == 1 and "--no-such-flag" in status["summary"], status

    # The same log, whose last start has failed.
    with started(command, log) as server:
        wait_for(log)
        complete(f"http://127.0.0.1:{port}", 0, [3], 2)
        exit_code, status = ask("status", "--pid", server.pid, "--stall-after", 0.5)
        assert exit_code == 0 and status["takes_requests"], status
    exit_code, status = ask("wait", log, "--timeout", 2)
    assert exit_code != 0, "the log of a killed server still ends with its readiness"


if __name__ == "__main__":
    main(*sys.argv[1:])
