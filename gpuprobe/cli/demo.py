import shlex
import sys
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from gpuprobe.cli.common import emit
from gpuprobe.cli.selftest import PythonOption, find_python, start_runner
from gpuprobe.cli.suffixes import folder_name
from gpuprobe.render.text.terminal import plain, wrap
from gpuprobe.util.errors import GpuprobeError, InputError

_TITLES = {"graph": "decode replayed as one CUDA graph", "eager": "the same model, run eager"}
_CONFIG = "config.json"
_TARGET = 100
_RECORDING_SECONDS = 180
_TRANSFER_NS = 53_600  # It gives the 43 tokens/s of docs/guides/slow-decode.md.


class Format(str, Enum):
    TEXT = "text"
    JSON = "json"
    MARKDOWN = "markdown"


def demo(
    output: Annotated[
        Path | None,
        typer.Option(
            "-o",
            "--output",
            metavar="DIR",
            callback=folder_name,
            help="Where to write the traces.  [default: temporary]",
        ),
    ] = None,
    synthetic: Annotated[
        bool, typer.Option("--synthetic", help="Use synthetic traces even if there is a GPU.")
    ] = False,
    python: PythonOption = None,
    output_format: Annotated[Format, typer.Option("--format", help="Output format.")] = Format.TEXT,
) -> None:
    """Show example reports, with or without a GPU.

    Records a small workload on this GPU. Without one, it uses synthetic TP=8 traces.

    \b
    Example:
      gpuprobe demo --synthetic -o demo
    """
    import tempfile

    from gpuprobe.analysis.report import SCHEMA, build_report
    from gpuprobe.hardware.harness.machine import has_gpu_device
    from gpuprobe.loading import Given, Input
    from gpuprobe.model.selection import Choice
    from gpuprobe.render.json_text import render_document
    from gpuprobe.render.report_markdown import render_report_markdown
    from gpuprobe.render.text.report import render_report

    if synthetic and python is not None:
        raise GpuprobeError("--synthetic does not run Python; leave out --python")
    tries_gpu = not synthetic and (python is not None or has_gpu_device())
    interpreter = find_python(python)
    folder = output or Path(tempfile.mkdtemp(prefix="gpuprobe-demo-"))
    recorded, not_recorded = _record(interpreter, folder) if tries_gpu else (None, None)
    paths = recorded or _write_synthetic(folder)
    given = Given.read(None if recorded else folder / _CONFIG, None, None, None)
    targets = {} if recorded else {"graph": _TARGET}
    reports = {
        name: build_report(Input([path], None, Choice(), given).summary, targets.get(name))
        for name, path in paths.items()
    }

    if output_format == Format.JSON:
        document = {
            "schema": SCHEMA,
            "synthetic": any(report.synthetic for report in reports.values()),
            "files": {name: str(path) for name, path in paths.items()},
            "reports": reports,
            **({"not_recorded": not_recorded} if not_recorded else {}),
        }
        emit([render_document(document)])
        return
    if output_format == Format.MARKDOWN:
        pages = (
            f"## {title[0].upper()}{title[1:]}\n\n{render_report_markdown(reports[name])}"
            for name, title in _TITLES.items()
        )
        emit(["\n".join(pages)])
        return
    sections = [f"=== {_TITLES[name]} ===\n{render_report(reports[name])}\n" for name in _TITLES]
    where = "On a server" if recorded else "On a GPU"
    trace = plain(shlex.quote(str(paths["graph"])))
    model = plain(shlex.quote(str(folder / _CONFIG)))
    again = f"The first report: gpuprobe report {trace} --model {model} --target {_TARGET}\n"
    emit(
        [
            *sections,
            f"Next: gpuprobe steps {trace} --rank 0\n",
            "" if recorded else again,
            f"{where}: gpuprobe record -o run -- vllm serve MODEL -tp 8\n",
        ]
    )


def _record(python: str, folder: Path) -> tuple[Mapping[str, Path] | None, str | None]:
    """The run folders, or the reason why there are none."""
    from gpuprobe.hardware.selftest.demo import NotRecordedError, record_demo

    try:
        return record_demo(start_runner(python, folder / "gpu", _RECORDING_SECONDS)), None
    except NotRecordedError as error:
        notice = f"gpuprobe: showing synthetic data, because no GPU could be recorded. {error}"
        print(*wrap(notice), sep="\n", file=sys.stderr)
        return None, str(error)


def _write_synthetic(folder: Path) -> Mapping[str, Path]:
    from gpuprobe.synthetic.nsys_writer import write_nsys
    from gpuprobe.synthetic.schedule import Scenario, build_schedule

    paths = {name: folder / f"synthetic-tp8-{name}.sqlite" for name in _TITLES}
    for path in filter(Path.exists, [*paths.values(), folder / _CONFIG]):
        raise InputError(path, "it exists already", "choose another folder with -o")
    for name, path in paths.items():
        scenario = Scenario("full" if name == "graph" else "eager", transfer_ns=_TRANSFER_NS)
        write_nsys(build_schedule(scenario), path)
    scenario.model.write_config(folder / _CONFIG)
    return paths
