"""How the templates spell values. An input's text stays text."""

import re
import shlex
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from markupsafe import Markup

from gpuprobe.analysis.charts.close_ups.notable import first_step_of
from gpuprobe.analysis.findings.finding import with_effects
from gpuprobe.analysis.roofline.result import Model, OperatorCost, OperatorKernel
from gpuprobe.analysis.summary.communication import collective_noun
from gpuprobe.analysis.summary.compute import TopKernel
from gpuprobe.render import topology_tables
from gpuprobe.render.text import communication
from gpuprobe.render.text.breakdown import left_out_text
from gpuprobe.render.text.changes import basis_text, slowest_text
from gpuprobe.render.text.compute import category_title, mean_step_text
from gpuprobe.render.text.heading import heading_facts
from gpuprobe.render.text.log import log_facts, log_sentence
from gpuprobe.render.text.operators import bandwidth_cells, names_text, step_text
from gpuprobe.render.text.plan import has_work
from gpuprobe.render.text.terminal import NOT_KNOWN, microseconds, milliseconds, plain
from gpuprobe.render.text.verdict import evidence_text, scope_text
from gpuprobe.util import words

_LONGEST_TEXT = 4_000
_MOST_ITEMS = 200
_CODE = re.compile(r"`([^`]+)`|(?<![\w-])(--[a-z][\w-]*(?:=[\w-]+| \d[\w-]*| [A-Z]{1,8}\b)?)")
_WORD = re.compile(r"\w+")
Kernel = TopKernel | OperatorKernel
_NOT_KNOWN = Markup('<span class="unknown">not known</span>')


def visible(value: Any) -> Any:
    """Control characters, bidi marks and lone surrogates are spelled out, as in the terminal."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    rest = len(value) - _LONGEST_TEXT
    return plain(value[:_LONGEST_TEXT]) + (f"… ({rest:,} more characters)" if rest > 0 else "")


def with_code(text: str) -> Markup:
    """What is in backticks is shown as code, and so is a flag with its value."""
    forms = (Markup("{}"), Markup("<code>{}</code>"), Markup("<code>{}</code>"))
    pieces = enumerate(_CODE.split(visible(text)))
    return Markup("").join(forms[place % 3].format(piece) for place, piece in pieces if piece)


def told_apart(kernel: Kernel, among: Sequence[Kernel]) -> str:
    """Its short name, and if others share that, the words of its full name that they do not."""
    own, marks = _WORD.findall(kernel.name), []
    twins = [_WORD.findall(k.name) for k in among if k.short_name == kernel.short_name]
    for place, word in enumerate([*own, "…"]):
        alike = [other for other in twins if other[place : place + 1] == own[place : place + 1]]
        marks += [word] * (len(alike) < len(twins))
        twins = alike
    return kernel.short_name + (f" [{', '.join(marks)}]" if marks else "")


def value_text(value: Any, name: str = "") -> str:
    """Of a finding's evidence, or of what the engine says. `name` is its field's."""
    if value is None:
        return _NOT_KNOWN
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        if re.search(r"(^|_)ns(_|$)", name):
            return "-" * (value < 0) + words.duration(abs(value))
        return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, str):
        return value if isinstance(value, Markup) else with_code(value)
    value = msgspec.to_builtins(value)
    items: list[str]
    if isinstance(value, dict):
        known = [(str(key), item) for key, item in value.items() if item is not None]
        items = [Markup("{}: {}").format(visible(key), value_text(v, key)) for key, v in known]
    else:
        items = [str(item) if type(item) is int else value_text(item, name) for item in value]
    rest = [f"and {len(items) - _MOST_ITEMS:,} more"] * (len(items) > _MOST_ITEMS)
    is_nested = any(isinstance(item, dict) for item in value)
    return Markup("<br>" if is_nested else ", ").join([*items[:_MOST_ITEMS], *rest]) or "none"


def size_text(size: float) -> str:
    unit, scale = ("MiB", 2**20) if size >= 2**20 else ("KiB", 2**10) if size >= 2**10 else ("B", 1)
    return f"{words.number(size / scale)} {unit}"


def bandwidth_texts(of: Model | OperatorCost) -> tuple[str, str]:
    """GB/s, and the share of peak."""
    rate, share = (cell.replace("-", "\N{EN DASH}") for cell in bandwidth_cells(of))
    return rate, share


def _if_known(show: Callable[[Any], str]) -> Callable[[Any], str]:
    """A spread is shown as its median."""
    return lambda value: _NOT_KNOWN if value is None else show(getattr(value, "median", value))


FILTERS: dict[str, Callable[..., Any]] = {
    "ms": _if_known(milliseconds),
    "duration": _if_known(words.duration),
    "number": _if_known(lambda value: "<0.1" if 0 < value < 0.05 else words.number(value)),
    "percent": _if_known(words.percent),
    "rate": "{:,.1f}".format,
    "at_most": words.at_most,
    "size": _if_known(size_text),
    "bytes": words.byte_size,
    "bandwidth": lambda of: [_NOT_KNOWN if t == NOT_KNOWN else t for t in bandwidth_texts(of)],
    "has_work": has_work,
    "names": names_text,
    "roofline": step_text,
    "counted": words.counted,
    "ranks": words.ranks_text,
    "shares": words.shares_text,
    "us": _if_known(microseconds),
    "collective": collective_noun,
    "message_size": lambda row: (
        (communication.size_text(row) or "").replace("-", "\N{EN DASH}") or _NOT_KNOWN
    ),
    "places": communication.places_in_model,
    "shares_of_kinds": communication.shares_of_kinds,
    "category": category_title,
    "code": with_code,
    "told_apart": told_apart,
    "first_step": first_step_of,
    "heading": heading_facts,
    "value": value_text,
    "command": shlex.join,
    "fields": msgspec.structs.asdict,
    "evidence": evidence_text,
    "scope": scope_text,
    "slowest": slowest_text,
    "mean_step": mean_step_text,
    "basis": basis_text,
    "left_out": left_out_text,
    "log_sentence": log_sentence,
    "log_facts": log_facts,
    "with_effects": with_effects,
    "step_noun": lambda kind: words.step_noun(kind or "unknown"),
}
NAMES: dict[str, Any] = {
    "topology_tables": topology_tables,
    "MOST_KERNELS": 12,  # listed under one operator
    "VERDICTS": {"proven": "Proven", "failed": "Failed", "unknown": "Cannot tell"},
    "SIGNS": {"proven": "✓", "failed": "✕", "unknown": "?"},
    "ROLES": {
        "only": "Only {}",
        "median": "Median",
        "slowest": "Slowest",
        "slowest_timed": "Slowest timed",
        "change": "Change to {}",
    },
    "REACH": {
        "met": "Met",
        "within_reach": "May be within reach",
        "out_of_reach": "Needs more than launches and communication",
        "unknown": "Cannot tell",
    },
    "MEANINGS": {
        "compute": "kernels, copies and sets",
        "communication": "collectives, with nothing else running",
        "launches": "GPU idle while the host launched kernels",
        "gpu_gaps": "GPU idle with work queued",
        "host": "GPU idle between steps",
        "not_visible": "the input does not show it",
    },
}
