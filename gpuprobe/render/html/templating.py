from typing import Any

import jinja2

from gpuprobe._version import __version__
from gpuprobe.analysis.caveats import SYNTHETIC
from gpuprobe.render.html import wording


def render_template(name: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=wording.visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(wording.FILTERS)
    environment.globals.update(wording.NAMES, synthetic_notice=SYNTHETIC, version=__version__)
    return environment.get_template(name).render(values)
