import io
import os
import shlex
import sys
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from gpuprobe.cli.common import emit
from gpuprobe.cli.recording_options import (
    DEFAULT_MAX_SIZE,
    MaxSizeOption,
    RangeOption,
    Timing,
    TimingOption,
    checked_options,
)
from gpuprobe.record import environment
from gpuprobe.render.text.terminal import plain
from gpuprobe.util.errors import InputError


class Consumer(str, Enum):
    SHELL = "shell"
    SYSTEMD = "systemd"
    DOCKER = "docker"
    RAY = "ray"
    JSON = "json"


def env(
    output: Annotated[
        Path,
        typer.Option(
            "-o",
            "--output",
            metavar="DIR",
            help="A new run folder, or one that `env` made with the same options.",
        ),
    ],
    timing: TimingOption = Timing.SAMPLED,
    step: RangeOption = None,
    max_size: MaxSizeOption = DEFAULT_MAX_SIZE,
    pythonpath: Annotated[
        str | None,
        typer.Option(
            metavar="PATHS",
            help="The service's own PYTHONPATH, which is kept after gpuprobe's entry.",
        ),
    ] = None,
    consumer: Annotated[
        Consumer, typer.Option("--format", help="The syntax to print the variables in.")
    ] = Consumer.SHELL,
) -> None:
    """Print environment variables that turn recording on.

    Use it where `record` cannot wrap the command: under systemd, Docker, Slurm or Ray.

    \b
    Example:
      gpuprobe env -o /var/tmp/run --format systemd > gpuprobe.env
    """
    from gpuprobe.hardware.topology.survey import add_to_manifest
    from gpuprobe.record.open_folder import create_or_join
    from gpuprobe.render.variables import RENDERERS

    package = environment.LIBRARY.parent
    if os.pathsep in str(package):
        raise InputError(package, "PYTHONPATH cannot hold a colon", "install gpuprobe elsewhere")
    options = checked_options(timing, step, max_size)
    folder = Path(os.path.realpath(output))
    # Only a shell's environment is likely to be ours as well.
    taken = environment.held_by_another_tool(os.environ) if consumer == Consumer.SHELL else []
    ours = environment.recording_environment({"PYTHONPATH": pythonpath or ""}, folder, options)
    names = sorted(set(ours) - set(taken))
    text = RENDERERS[consumer.value]({name: ours[name] for name in names})
    create_or_join(folder, options)
    add_to_manifest(folder)

    if isinstance(sys.stdout, io.TextIOWrapper):
        # A path must come out as the bytes that it is, whatever the terminal can show.
        sys.stdout.reconfigure(encoding=sys.getfilesystemencoding(), errors="surrogateescape")
    emit([text])
    notes = [f"another tool has set {name}, so it is left as it is" for name in taken]
    for note in (*notes, *_conditions(consumer, folder, package, pythonpath is not None)):
        print(f"gpuprobe: {plain(note)}", file=sys.stderr)
    print(f"Next: gpuprobe report {plain(shlex.quote(str(folder)))}", file=sys.stderr)


def _conditions(
    consumer: Consumer, folder: Path, package: Path, pythonpath_given: bool
) -> Iterator[str]:
    """What must hold for anything to be recorded. None of it can be checked from here."""
    from gpuprobe.render.variables import docker_mount

    yield f"on each host, the service must be able to read {package} and to write in {folder}"
    yield (
        "the folder is private, so the service's user must own it: if that is not you, run "
        f"chown -R USER {shlex.quote(str(folder))}"
    )
    if consumer == Consumer.DOCKER:
        mounts = docker_mount(str(package), True), docker_mount(str(folder), False)
        yield f"mount both: docker run --env-file FILE {' '.join(mounts)} ..."
        yield "the image's glibc must be no older than the one that gpuprobe was built with"
    if consumer == Consumer.SYSTEMD:
        yield "ProtectHome=, ProtectSystem=, PrivateTmp= and DynamicUser= may hide those paths"
    if consumer == Consumer.RAY:
        yield "Ray does not make the folder: unless it is shared, run this command on every node"
    if consumer not in (Consumer.SHELL, Consumer.RAY) and not pythonpath_given:
        yield "this REPLACES the service's PYTHONPATH: if it has one, give it with --pythonpath"
