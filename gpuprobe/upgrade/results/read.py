"""Inputs that hold results and no trace: `accept`'s, and those of `vllm bench serve`."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from gpuprobe.model.manifest import RESULT
from gpuprobe.readers.common.result_forms import ResultForm, result_form
from gpuprobe.readers.forms import Form, identify
from gpuprobe.upgrade.results.benchmarks import Benchmark, as_acceptance
from gpuprobe.upgrade.results.result import Acceptance
from gpuprobe.util.errors import ForeignFileError, InputError, ResultFileError
from gpuprobe.util.files import Content, read_text, text_decoder, unreadable
from gpuprobe.util.words import some_of

_SEARCHED_BYTES = 1 << 20
_SCHEMA = 1
_COPY_AGAIN = "copy it again, or repeat the run"
# What `vllm bench serve` may write beside a result.
_BY_PRODUCTS = (".pytorch.json", ".timeline.html", ".dataset_stats.png")
_CONTENT = re.compile(r"\S")


def read_result(path: Path) -> Acceptance | None:
    """Of a file, or of the folder that `accept` wrote. None if it is some other input."""
    try:
        if (path / RESULT).is_file():
            return _read_acceptance(path / RESULT)
        if _form(path) == "acceptance":
            return _read_acceptance(path)
        files = _files_in(path) if path.is_dir() else [path]
        if any(map(_may_hold_a_run, files)):
            return None
        if not (found := [file for file in files if _form(file) == "benchmark"]):
            return None
        result = as_acceptance(path, [one for file in found for one in _benchmarks(file)])
        if others := [file for file in files if file not in found]:
            names = some_of([os.fsencode(file.name).decode(errors="replace") for file in others])
            result.caveats.append(
                f"These files were skipped because they are not results: {names}."
            )
        return result
    except OSError as error:
        raise unreadable(path, error) from error


def _files_in(folder: Path) -> list[Path]:
    return [
        file
        for file in sorted(folder.iterdir())
        if not (file.name.startswith(".") or file.name.endswith(_BY_PRODUCTS))
    ]


def _may_hold_a_run(path: Path) -> bool:
    """A log does not: it would stand in for the figures, and give no verdict."""
    try:
        return path.is_dir() or identify(path) != Form.SERVER_LOG
    except ResultFileError:
        return _form(path) != "benchmark"
    except ForeignFileError:
        return False
    except (InputError, OSError):  # The readers of traces will say what is wrong with it.
        return True


def _form(path: Path) -> ResultForm | None:
    if not path.is_file():
        return None
    return result_form(path, text_decoder().decode(Content(path).head(_SEARCHED_BYTES)))


def _documents(path: Path) -> Iterator[tuple[int, Any]]:
    """With the line of each. The benchmarks write Infinity and NaN, which only `json` reads."""
    text, end = read_text(path), 0
    while start := _CONTENT.search(text, end):
        line = text.count("\n", 0, start.start()) + 1
        try:
            document, end = json.JSONDecoder().raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            cause = f"the result is cut off or damaged at line {getattr(error, 'lineno', line)}"
            raise InputError(path, cause, _COPY_AGAIN) from error
        yield line, document


def _read_acceptance(path: Path) -> Acceptance:
    documents = [document for _, document in _documents(path)]
    if len(documents) != 1 or not isinstance(documents[0], dict):
        cause = "it is not one result of `gpuprobe accept`" if documents else "the file is empty"
        raise InputError(path, cause, _COPY_AGAIN)
    schema = documents[0].get("schema")
    if isinstance(schema, int) and schema > _SCHEMA:
        cause = f"it has schema {schema}, and this gpuprobe reads up to {_SCHEMA}"
        raise InputError(path, cause, "upgrade gpuprobe")
    try:
        # As strict JSON, in which a figure that is not finite becomes null.
        result = msgspec.json.decode(msgspec.json.encode(documents[0]), type=Acceptance)
    except (ValueError, OverflowError, msgspec.MsgspecError) as error:
        raise InputError(path, f"the result is damaged ({error})", _COPY_AGAIN) from error
    result.setup = result.setup.masked()
    return result


def _benchmarks(path: Path) -> Iterator[Benchmark]:
    for line, document in _documents(path):
        try:
            yield msgspec.convert(document, Benchmark, strict=False)
        except (ValueError, msgspec.MsgspecError) as error:
            cause = f"the result at line {line} is damaged ({error})"
            raise InputError(path, cause, _COPY_AGAIN) from error
