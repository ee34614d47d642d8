"""Names for inputs and models that leave out their folders, which may name a user or a customer."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_CACHE = re.compile(r"(?:^|/)models--([^/]+)")


def path_text(path: str | Path) -> str:
    """A file's name need not be UTF-8."""
    return os.fsencode(path).decode(errors="replace")


def input_names(paths: Sequence[Path]) -> list[str]:
    """Each has as many of its folders as tell it from the others."""
    whole = list(dict.fromkeys(Path(os.path.abspath(path)).parts for path in paths))
    ends = Counter(parts[start:] for parts in whole for start in range(len(parts)))
    return [
        path_text(
            Path(*next(parts[n:] for n in range(-1, -len(parts) - 1, -1) if ends[parts[n:]] == 1))
        )
        for parts in whole
    ]


def model_name(given: str) -> str:
    """Its id on the hub, or else the last part of its path or address."""
    if cached := _HUB_CACHE.search(given):
        return cached[1].replace("--", "/")
    if _HUB_ID.fullmatch(given):
        return given
    path = re.sub(r"^\w+://[^/]*@|(?<=[\w/])[?#].*", "", given)
    return path.rstrip("/").rpartition("/")[2] or path
