"""Environment variables in each consumer's syntax. A value arrives unchanged, or is refused."""

import json
import re
import shlex
from collections.abc import Callable, Iterable, Mapping

from gpuprobe.util.errors import GpuprobeError

Variables = Mapping[str, str]

# Python holds the bytes of a name that is not UTF-8 as lone surrogates.
_NOT_UTF8 = ("[\ud800-\udfff]", "bytes that are not UTF-8")
_CONTROL = (r"[\x00-\x1f\x7f]", "a line break or other control character")
_RAY_EXPANDS = (r"\$[\w{]", "$ before a name, which Ray would expand")


def _refuse(variables: Variables, consumer: str, *rules: tuple[str, str]) -> None:
    for name, value in variables.items():
        for pattern, what in rules:
            if re.search(pattern, value):
                raise GpuprobeError(
                    f"{name}={value}: {consumer} cannot carry {what}; change that path or "
                    "pattern, or use --format shell"
                )


def _lines(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def as_shell(variables: Variables) -> str:
    own = {"PYTHONPATH": '"${PYTHONPATH:+:$PYTHONPATH}"'}
    return _lines(
        f"export {name}={shlex.quote(value)}{own.get(name, '')}"
        for name, value in variables.items()
    )


def as_systemd(variables: Variables) -> str:
    """A drop-in. `Environment=` expands % and C escapes, and leaves $ alone."""
    _refuse(variables, "systemd", _NOT_UTF8, _CONTROL)
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "%": "%%"})
    return "[Service]\n" + _lines(
        f'Environment="{name}={value.translate(escapes)}"' for name, value in variables.items()
    )


def as_docker(variables: Variables) -> str:
    """For `docker run --env-file`, which takes the rest of a line as it is, quotes included."""
    _refuse(variables, "Docker's env file", _NOT_UTF8, _CONTROL)
    return _lines(f"{name}={value}" for name, value in variables.items())


def as_ray(variables: Variables) -> str:
    """A runtime_env. It has no "schema", because its fields are Ray's."""
    _refuse(variables, "Ray's runtime_env", _NOT_UTF8, _RAY_EXPANDS)
    # With braces, a node that has no PYTHONPATH would get an empty entry: the current folder.
    joined = {**variables, "PYTHONPATH": variables["PYTHONPATH"] + ":$PYTHONPATH"}
    return json.dumps({"env_vars": joined}, indent=2) + "\n"


def as_json(variables: Variables) -> str:
    _refuse(variables, "JSON", _NOT_UTF8)
    return json.dumps({"schema": 1, "variables": dict(variables)}, indent=2) + "\n"


RENDERERS: dict[str, Callable[[Variables], str]] = {
    "shell": as_shell,
    "systemd": as_systemd,
    "docker": as_docker,
    "ray": as_ray,
    "json": as_json,
}


def docker_mount(path: str, read_only: bool) -> str:
    """As shell words. --mount takes a row of CSV, whereas -v cannot hold a colon."""
    fields = ["type=bind", f"src={path}", f"dst={path}", *(["readonly"] if read_only else [])]
    row = ('"' + f.replace('"', '""') + '"' if re.search('[,"]', f) else f for f in fields)
    return f"--mount {shlex.quote(','.join(row))}"
