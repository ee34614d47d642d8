import math
import os
import re
import signal
import sys
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpuprobe.cli.common import FormatOption, StepOption, TextOrJson, emit, load, protect_inputs
from gpuprobe.cli.selftest import find_python
from gpuprobe.cli.suffixes import require_json_name
from gpuprobe.util.errors import GpuprobeError, InputError

if TYPE_CHECKING:
    from gpuprobe.analysis.findings.floor import RunAllreduces
    from gpuprobe.model.nccl_settings import RunSettings

_MOST_CPU_RANKS = 64
_LONGEST_SECONDS = 86_400


class Backend(str, Enum):
    NCCL = "nccl"
    GLOO = "gloo"


class Dtype(str, Enum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


def _count(text: str, least: int = 1) -> Any:
    return typer.Option(metavar="N", min=least, max=10**9, help=text, show_default=False)


def allreduce(
    run: Annotated[
        list[Path] | None,
        typer.Option(
            "--from",
            metavar="RUN",
            help=(
                "Take the message sizes, allreduce count, ranks and NCCL settings from a run "
                "folder or trace. May be repeated."
            ),
        ),
    ] = None,
    own_settings: Annotated[
        bool,
        typer.Option("--own-settings", help="Use this shell's NCCL variables, and not the run's."),
    ] = False,
    hidden: Annotated[int | None, _count("The model's hidden size.")] = None,
    batch: Annotated[
        str | None,
        typer.Option(
            metavar="N,N",
            help=(
                "Decode batch sizes, in tokens. A sweep is ranked by the first.  [default: 1,8,64]"
            ),
        ),
    ] = None,
    prefill: Annotated[
        int | None, _count("Also time a prefill of this many tokens.  [default: 2048 with --sweep]")
    ] = None,
    allreduces: Annotated[int | None, _count("Allreduces in a decode step.")] = None,
    dtype: Annotated[Dtype, typer.Option(help="The data type to reduce.")] = Dtype.BFLOAT16,
    ranks: Annotated[
        int | None, _count("Number of ranks.  [default: as in --from, or one per visible GPU]")
    ] = None,
    sweep: Annotated[
        bool,
        typer.Option(
            "--sweep", help="Also compare a few NCCL settings. Nothing is changed on the host."
        ),
    ] = False,
    rounds: Annotated[
        int | None, _count("How many times a sweep tries each setting.  [default: 3]", least=2)
    ] = None,
    backend: Annotated[
        Backend, typer.Option(help="gloo runs on CPUs, so its times are not a baseline for GPUs.")
    ] = Backend.NCCL,
    no_graph: Annotated[
        bool, typer.Option("--no-graph", help="Time only eager calls, without CUDA graphs.")
    ] = False,
    duration: Annotated[
        float,
        typer.Option(metavar="S", help="Roughly how many seconds to time each size and mode."),
    ] = 1,
    timeout: Annotated[
        float, typer.Option(metavar="S", help="Stop a setting's ranks after this many seconds.")
    ] = 120,
    share: Annotated[
        bool, typer.Option("--share", help="Run even on GPUs that a server seems to be using.")
    ] = False,
    python: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="A Python that has torch. It does not need gpuprobe.  [default: this one]",
        ),
    ] = None,
    step: StepOption = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="FILE", help="Also save the JSON, for `report --floor`."
        ),
    ] = None,
    output_format: FormatOption = TextOrJson.TEXT,
) -> None:
    """Benchmark allreduce on this host's GPUs.

    The result is a baseline, or floor, for a server's allreduces: give it to `report --floor`.

    \b
    Example:
      gpuprobe allreduce --from run --sweep -o floor.json

    Exit codes: 0 measured, 1 a fault, 3 cannot run.
    """
    import shutil
    import tempfile

    import msgspec

    from gpuprobe.hardware.allreduce.benchmark import run_benchmark
    from gpuprobe.hardware.allreduce.launching import Torchrun
    from gpuprobe.hardware.allreduce.plan import Plan, choose_sizes
    from gpuprobe.hardware.allreduce.result import EXIT_CODES
    from gpuprobe.render.json_text import render_document
    from gpuprobe.render.text.allreduce import render_allreduce

    for name, seconds in (("--duration", duration), ("--timeout", timeout)):
        if math.isnan(seconds) or not 0 < seconds <= _LONGEST_SECONDS:
            raise GpuprobeError(f"{name} {seconds:g}: give seconds above 0, up to one day")
    if rounds and not sweep:
        raise GpuprobeError("--rounds is for a sweep; add --sweep")
    if step is not None and not run:
        raise GpuprobeError("--step marks the steps of a run; add --from RUN")
    interpreter, batches, torchrun = find_python(python), _batches(batch), Torchrun.find()
    leads = not (torchrun and torchrun.rank)
    if str(output) == "-":
        output, output_format = None, TextOrJson.JSON
    if output and leads:
        _check_output(output, run or [])

    seen, of_run = _read_run(run, step) if run else ([], None)
    sizes = choose_sizes(seen, hidden, batches, prefill, allreduces, dtype.value, sweep)
    in_run = seen[0].ranks if seen else None
    ranks = _ranks(ranks, in_run, backend, torchrun.world_size if torchrun else None)
    if in_run and ranks != in_run and backend == Backend.NCCL:
        sizes.caveats.append(
            f"The run has {in_run} ranks per group, so this result is not a baseline for it."
        )
    plan = Plan(
        **msgspec.structs.asdict(sizes),
        backend=backend.value,
        dtype=dtype.value,
        ranks=ranks,
        graphs=not no_graph,
        rounds=(rounds or 3) if sweep else None,
        duration=duration,
        timeout=timeout,
        share=share,
    )

    def progress(text: str) -> None:
        if leads:
            print(f"gpuprobe: {text}", file=sys.stderr, flush=True)

    # Leaving by an exception waits for the ranks to end, and removes their files.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    folder, result = Path(tempfile.mkdtemp(prefix="gpuprobe-allreduce-")), None
    try:
        result = run_benchmark(
            plan, None if own_settings else of_run, interpreter, folder, torchrun, progress
        )
    finally:
        if not (result and result.logs):
            shutil.rmtree(folder, ignore_errors=True)
    # torchrun ends every rank when one fails, which could be before rank 0 has printed.
    if not leads and not any(found.id in ("no-torch", "launcher") for found in result.findings):
        return
    document = render_document(result)
    try:
        # Where nothing ran, an earlier result is worth more.
        if output and leads and (result.ranks or not output.exists()):
            emit([document], output)
        elif output and leads:
            progress("nothing was measured, so the earlier result is kept")
    finally:
        emit([document if output_format == TextOrJson.JSON else render_allreduce(result)])
    raise typer.Exit(EXIT_CODES[result.verdict])


def _batches(text: str | None) -> list[int]:
    if text is None:
        return []
    parts = [part.strip() for part in text.split(",")]
    if not all(re.fullmatch("[1-9][0-9]{0,8}", part) for part in parts):
        raise GpuprobeError(f"--batch {text}: give token counts of 1 or more, such as 1,8,64")
    return list(map(int, parts))


def _ranks(
    given: int | None, in_run: int | None, backend: Backend, world: int | None
) -> int | None:
    if world and given not in (None, world):
        raise GpuprobeError(f"--ranks {given}: torchrun started {world}; leave it out")
    if world or backend == Backend.NCCL:
        return world or given or in_run
    if (given or 0) > _MOST_CPU_RANKS:
        raise GpuprobeError(f"--ranks {given}: with gloo, give {_MOST_CPU_RANKS} at most")
    return given or 2


def _check_output(output: Path, inputs: list[Path]) -> None:
    """Now, and not after minutes of measuring."""
    require_json_name(output)
    protect_inputs(output, inputs)
    place = output if os.path.exists(output) else output.parent
    if os.path.isdir(output) or not (os.path.isdir(output.parent) and os.access(place, os.W_OK)):
        raise InputError(output, "cannot write a file there", "choose another with -o")


def _read_run(inputs: list[Path], step: str | None) -> "tuple[list[RunAllreduces], RunSettings]":
    from gpuprobe.analysis.findings.case import Case
    from gpuprobe.analysis.findings.floor import allreduces_of
    from gpuprobe.analysis.nccl_settings import settings_of_run

    case = Case(load(inputs, step))
    if found := [kind for label in case.kinds if (kind := allreduces_of(case, label))]:
        return found, settings_of_run(case.analysis, case.engine)
    raise InputError(
        inputs[0],
        "none of its steps shows an allreduce",
        "give --hidden, --batch and --allreduces in place of --from",
    )
