"""What nsys is told to run: it becomes the real command, with the streams that `record` made.

nsys would put pipes in place of a terminal, mix its progress into stdout, and copy the arguments
and the output into its report. Run by path, with the standard library alone.
Argument: the descriptor of the plan. Our pid is appended to it, for `record` to signal.
"""

import json
import os
import signal
import sys
from pathlib import Path


def main(descriptor: int) -> None:
    plan = json.loads(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
    os.write(descriptor, f"\n{os.getpid()}".encode())
    os.close(descriptor)
    # Not os.environ, to which Python may have added a locale.
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    environment = dict(entry.split("=", 1) for entry in entries if "=" in entry)
    for source, destination in zip(plan["streams"], (1, 2), strict=True):
        os.dup2(source, destination)
    for source in set(plan["streams"]):
        os.close(source)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python has ignored these.
        signal.signal(number, signal.SIG_DFL)
    for number in plan["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    try:
        os.execvpe(plan["command"][0], plan["command"], environment)
    except OSError as error:
        print(f"gpuprobe: cannot run {plan['command'][0]!r}: {error.strerror}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


if __name__ == "__main__":
    main(int(sys.argv[1]))
