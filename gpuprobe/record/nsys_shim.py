"""What nsys is told to run: it becomes the real command, with the streams that `record` made.

nsys would put pipes in place of a terminal, mix its progress into stdout, and copy the arguments,
the environment and the output into its report. Run by path, with the standard library alone.
Argument: the descriptor of the plan. Our pid is appended to it, for `record` to signal.
"""

import json
import os
import signal
import sys


def _with_nsys_variables(own: dict[str, str], given_to_nsys: dict[str, str]) -> dict[str, str]:
    # Not os.environ, to which Python may have added a locale. The library that is preloaded here
    # too would hide a whole path to this file.
    folder = os.open("/proc/self", os.O_PATH)
    with open(os.open("environ", os.O_RDONLY, dir_fd=folder), "rb") as file:
        entries = os.fsdecode(file.read()).split("\0")
    ours = dict(entry.split("=", 1) for entry in entries if "=" in entry)
    added = {name: value for name, value in ours.items() if given_to_nsys.get(name) != value}
    libraries = added.pop("LD_PRELOAD", "").split(":")
    preloaded = [own.get("LD_PRELOAD", ""), *libraries]
    if wanted := [name for name in preloaded if name not in ("", given_to_nsys["LD_PRELOAD"])]:
        added["LD_PRELOAD"] = ":".join(wanted)
    return own | added


def main(descriptor: int) -> None:
    plan = json.loads(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
    os.write(descriptor, f"\n{os.getpid()}".encode())
    os.close(descriptor)
    environment = _with_nsys_variables(plan["environment"], plan["given_to_nsys"])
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
