"""A server's setup, from the arguments that it printed."""

import ast
import re
import warnings
from collections.abc import Iterator
from typing import Any

from gpuprobe.engines.arguments import flatten
from gpuprobe.engines.known import dialects
from gpuprobe.model.log_state import LogState
from gpuprobe.model.trace import Configuration

_DEEPEST = 6
_OPENING = re.compile(r"with config: |(?:ServerArgs|Namespace)\(|\{")
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[][(){},'"]""")
_ITEM = re.compile(r"""\s*(?:(\w+)=|['"]([\w.-]+)['"]: ?)(.*)""", re.DOTALL)
_NESTED = re.compile(r"\{(?=.*:)|[A-Z]\w*\((?=\w+=)")
_ENUM = re.compile(r"<\w+\.(\w+): .*>")
_JSON_WORDS = {"true": True, "false": False, "null": None}


def configuration_of(state: LogState) -> Configuration:
    printed: dict[str, Any] = {}
    for line in state.setting_lines:
        if opening := _OPENING.search(line):
            printed |= _items(line[opening.end() :], _DEEPEST)
    arguments, resources = flatten(printed), state.resources
    dialect = dialects().get(state.engine.name or "")
    settings = dialect.settings(arguments, state.engine) if dialect else {}
    resolved = {
        "max_model_len": resources.max_model_length,
        "max_num_batched_tokens": resources.max_batched_tokens,
    }
    return Configuration(
        versions={"nccl": state.nccl_version} if state.nccl_version else {},
        settings=settings | {name: value for name, value in resolved.items() if value},
        arguments=arguments or None,
        kv_capacity_tokens=resources.kv_cache_tokens,
    )


def _parts(text: str) -> Iterator[str]:
    """Up to the bracket that closes `text`. One that may have been cut short is left out."""
    depth = start = 0
    for token in _TOKEN.finditer(text):
        if token[0] in ("'", '"'):
            return
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth < 0 or (depth == 0 and token[0] == ","):
            yield text[start : token.start()]
            start = token.end()
        if depth < 0:
            return
    if depth == 0 and text.rstrip().endswith((")", "}")):
        yield text[start:]


def _items(text: str, depth: int) -> dict[str, Any]:
    found = filter(None, map(_ITEM.fullmatch, _parts(text)))
    return {item[1] or item[2]: _value(item[3].strip(), depth) for item in found}


def _value(text: str, depth: int) -> Any:
    if (
        depth
        and (nested := _NESTED.match(text))
        and (items := _items(text[nested.end() :], depth - 1))
    ):
        return items
    if member := _ENUM.fullmatch(text):
        return member[1]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return _JSON_WORDS.get(text, re.sub(r"^torch\.| at 0x[0-9a-f]+", "", text))
