from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuprobe.cli.common import FormatOption, TextOrJson, emit
from gpuprobe.cli.selftest import find_python, start_runner
from gpuprobe.util.errors import GpuprobeError

if TYPE_CHECKING:
    from gpuprobe.hardware.doctor.result import Diagnosis

_MOST_SECONDS = 3600


def doctor(
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[SAVED]...",
            help=(
                "Check saved output instead of this host: `nvidia-smi topo -m` or `topo -p2p r`, "
                "nccl-tests, a log written with NCCL_DEBUG=INFO, or a run folder. - is stdin."
            ),
            readable=False,  # The reader's own error names the remedy.
        ),
    ] = None,
    python: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="The server's Python. It does not need gpuprobe.  [default: this one]",
        ),
    ] = None,
    timeout: Annotated[
        float,
        typer.Option(
            metavar="S", help="Seconds to wait for NVML, and again for the server's Python."
        ),
    ] = 60,
    output_format: FormatOption = TextOrJson.TEXT,
) -> None:
    """Check the GPU interconnect, and that recording will work.

    Looks at PCIe links, P2P, ACS, the IOMMU and NCCL settings. It changes nothing.

    \b
    Examples:
      gpuprobe doctor --python VENV/bin/python
      gpuprobe doctor nccl.log

    Exit codes: 0 no fault found, 1 a fault, 3 cannot tell.
    """
    from gpuprobe.hardware.doctor.diagnosis import diagnose_saved
    from gpuprobe.hardware.doctor.result import EXIT_CODES
    from gpuprobe.render.json_text import render_document
    from gpuprobe.render.text.doctor import render_diagnosis

    if not 0 < timeout <= _MOST_SECONDS:
        raise GpuprobeError(f"--timeout {timeout:g}: give seconds above 0, up to {_MOST_SECONDS}")
    if inputs and python:
        raise GpuprobeError(
            "--python checks this host, so it cannot be used with saved files; drop one"
        )
    found = diagnose_saved(inputs) if inputs else _this_host(find_python(python), timeout)
    render = render_document if output_format == TextOrJson.JSON else render_diagnosis
    emit([render(found)])
    raise typer.Exit(EXIT_CODES[found.verdict])


def _this_host(python: str, seconds: float) -> "Diagnosis":
    import tempfile

    from gpuprobe.hardware.doctor.diagnosis import diagnose_host

    try:
        scratch = tempfile.TemporaryDirectory("-gpuprobe", ignore_cleanup_errors=True)
    except OSError as error:
        raise GpuprobeError(f"no temporary folder: {error.strerror}; set TMPDIR") from error
    with scratch as folder:
        runner = start_runner(python, Path(folder), seconds)
        runner.run_seconds = seconds
        return diagnose_host(runner, seconds)
