"""Keeps secrets out of nsys's files.

nsys stores its own environment, and that of every process it may read. So it gets only the
variables that it needs, and a library that hides the others'. The command gets its own
from nsys_shim.py.
"""

import json
import os
import re
import signal
import sqlite3
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from gpuprobe.record.signals import STOPPING
from gpuprobe.util.errors import GpuprobeError
from gpuprobe.util.masking import MASK, mask_setting

SHIM = (sys.executable, "-I", "-S", str(Path(__file__).with_name("nsys_shim.py")))
_LIBRARY = Path(__file__).with_name("libprivate_processes.so")
_NEEDED = re.compile(
    r"PATH|HOME|USER|LOGNAME|TMPDIR|LANG|LC_ALL|LC_CTYPE|TZ|LD_LIBRARY_PATH|CUDA_VISIBLE_DEVICES"
    r"|CUDA_DEVICE_ORDER|XDG_(CONFIG_HOME|RUNTIME_DIR)|QUADD_INSTALL_DIR"
    r"|NSYS_(TMPDIR|CONFIG_DIRECTIVES|CUPTI_LIBRARY_PATH|LD_LIBRARY_PATH|HW_ID|SYSTEM_ID)"
)
# A variable that the command has and nsys has not.
_SIGN_OF_THE_COMMAND = b"GPUPROBE_NSYS_STEPS="


def open_library() -> str:
    """Returns a name for it. LD_PRELOAD cannot hold a space, as the library's own path may."""
    try:
        descriptor = os.open(_LIBRARY, os.O_RDONLY)
    except OSError as error:
        raise GpuprobeError(
            f"--nsys: cannot open {_LIBRARY} ({error.strerror}); reinstall gpuprobe with pip"
        ) from error
    os.set_inheritable(descriptor, True)  # We may become nsys.
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def variables_for_nsys(environment: Mapping[str, str], library: str) -> dict[str, str]:
    needed = {
        name: value
        for name, value in environment.items()
        if _NEEDED.fullmatch(name)
        or (name.startswith(("NSYS_", "QUADD_")) and mask_setting(name, value) == value)
    }
    return needed | {"LD_PRELOAD": library}


def write_plan(
    command: Sequence[str],
    environment: Mapping[str, str],
    given_to_nsys: Mapping[str, str],
    outputs: Sequence[int],
) -> int:
    """Returns the argument of SHIM, a file in memory that nsys passes on without reading it."""
    plan = {
        "command": list(command),
        "environment": dict(environment),
        "given_to_nsys": dict(given_to_nsys),
        "streams": outputs,
        "ignored": [n for n in STOPPING if signal.getsignal(n) == signal.SIG_IGN],
    }
    descriptor = os.memfd_create("gpuprobe-plan", 0)
    os.write(descriptor, json.dumps(plan).encode())
    for output in outputs:
        os.set_inheritable(output, True)
    return descriptor


def remove_environments(export: Path) -> bool:
    """Returns whether the export held any, as that of an nsys which gets past our library would."""
    with closing(sqlite3.connect(export)) as database, database:
        holding = "instr(CAST(value AS BLOB), ?)"
        found = database.execute(
            f"SELECT 1 FROM StringIds WHERE {holding} LIMIT 1", [_SIGN_OF_THE_COMMAND]
        ).fetchall()
        if found:
            database.execute("PRAGMA secure_delete = ON")
            # Variables are stored as the kernel gives them, with a NUL between two.
            are_variables = f"{holding} OR value GLOB '[A-Z_]*=*' AND value NOT GLOB '* *=*'"
            database.execute(f"UPDATE StringIds SET value = ? WHERE {are_variables}", [MASK, b"\0"])
    return bool(found)


def _become_nsys(*words: str) -> None:
    """For scripts/nsys/capture: nsys and its arguments, `--`, and the command."""
    nsys, command = words[: words.index("--")], words[words.index("--") + 1 :]
    variables = variables_for_nsys(os.environ, open_library())
    plan = write_plan(command, os.environ, variables, (os.dup(1), os.dup(2)))
    os.execvpe(nsys[0], [*nsys, *SHIM, str(plan)], variables)


if __name__ == "__main__":
    try:
        _become_nsys(*sys.argv[1:])
    except (GpuprobeError, OSError) as error:
        sys.exit(f"gpuprobe: cannot run {sys.argv[1]}: {error}")
