"""What the page carries so that it needs no network: styles, scripts, plotly.js and the series."""

import base64
import gzip
import hashlib
import json
import re
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from markupsafe import Markup

from gpuprobe.util.errors import GpuprobeError

_SCRIPTS = (
    *("text.js", "tables.js", "plot.js", "keys.js", "marks.js", "timeline.js", "stack.js"),
    *("figures.js", "operators.js", "choice.js", "detail.js", "kernels.js", "page.js"),
)


class Embedded(NamedTuple):
    """None of it can hold an input's text as markup: the series are in base64."""

    policy: Markup
    style: Markup
    script: Markup
    library: Markup
    library_notice: str
    data: Markup


def embed(data: dict[str, Any]) -> Embedded:
    script = '"use strict";\n' + "\n".join(map(_static, _SCRIPTS))
    library, library_hash, notice = _plotly()
    # Only these two scripts may run. plotly sets styles inline, and draws a heat map as an image.
    policy = (
        f"default-src 'none'; script-src {_hash(script.encode())} {library_hash}; "
        "style-src 'unsafe-inline'; img-src data: blob:; base-uri 'none'; form-action 'none'"
    )
    # Unlike msgspec, json can write a lone surrogate.
    builtins = msgspec.to_builtins(data, enc_hook=lambda array: array.tolist())
    series = _packed(json.dumps(builtins, separators=(",", ":")).encode(), level=4)
    return Embedded(Markup(policy), page_style(), Markup(script), library, notice, series)


def page_style() -> Markup:
    return Markup(_static("page.css"))


def _static(name: str) -> str:
    return (files(__package__) / "static" / name).read_text(encoding="utf-8")


@cache
def _plotly() -> tuple[Markup, str, str]:
    """Packed, with its hash and its licence notice. The package itself is never imported."""
    spec = find_spec("plotly")
    path = Path(spec.origin).parent / "package_data/plotly.min.js" if spec and spec.origin else None
    if not (path and path.is_file()):
        raise GpuprobeError(
            "the HTML report needs the plotly.js that comes with the plotly package; "
            "run `pip install --force-reinstall plotly`"
        )
    source = path.read_bytes()
    banner = re.match(rb"\s*/\*(.*?)\*/", source, re.DOTALL)
    lines = (line.strip("* .") for line in (banner[1].decode() if banner else "").splitlines())
    return _packed(source, level=6), _hash(source), ". ".join(filter(None, lines))


def _packed(content: bytes, level: int) -> Markup:
    return Markup(base64.b64encode(gzip.compress(content, level, mtime=0)).decode())


def _hash(script: bytes) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script).digest()).decode()}'"
