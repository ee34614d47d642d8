import shlex
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from gpuprobe.cli.common import FormatOption, TextOrJson, emit, load
from gpuprobe.errors import InputError
from gpuprobe.render.terminal import plain

_TITLES = {"graph": "decode replayed as one CUDA graph", "eager": "the same model, run eager"}


def demo(
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="DIR", help="Where to write the traces.  [default: temporary]"
        ),
    ] = None,
    output_format: FormatOption = TextOrJson.TEXT,
) -> None:
    """Write and report on two synthetic TP=8 traces. Needs no GPU."""
    from gpuprobe.analysis.report import SCHEMA, build_report
    from gpuprobe.render.json_text import render_document
    from gpuprobe.render.report_text import render_report
    from gpuprobe.synthetic.nsys_writer import write_nsys
    from gpuprobe.synthetic.schedule import Scenario, build_schedule

    folder = output or Path(tempfile.mkdtemp(prefix="gpuprobe-demo-"))
    paths = {name: folder / f"synthetic-tp8-{name}.sqlite" for name in _TITLES}
    for path in filter(Path.exists, paths.values()):
        raise InputError(path, "it exists already", "choose another folder with -o")
    reports = {}
    for name, path in paths.items():
        write_nsys(build_schedule(Scenario(path="full" if name == "graph" else "eager")), path)
        reports[name] = build_report(load([path]))

    if output_format == TextOrJson.JSON:
        files = {name: str(path) for name, path in paths.items()}
        document = {"schema": SCHEMA, "synthetic": True, "files": files, "reports": reports}
        emit([render_document(document)])
        return
    sections = [f"=== {_TITLES[name]} ===\n{render_report(reports[name])}\n" for name in _TITLES]
    emit(
        [
            *sections,
            f"Next: gpuprobe steps {plain(shlex.quote(str(paths['graph'])))} --rank 0\n",
            "On a GPU: gpuprobe record -o run -- vllm serve MODEL -tp 8\n",
        ]
    )
