"""The process groups that the torch profiler names in a collective kernel's arguments."""

import re
from typing import Any

from gpuprobe.model.trace import Group
from gpuprobe.util.columns import UNKNOWN

_MOST_GROUPS, _MOST_RANKS = 256, 1 << 14
# Of over 30 ranks the profiler lists the first, and newer releases also the last.
_RANKS = re.compile(r"\[(\d{1,7}(?:, ?\d{1,7})*)(, ?\.\.\.(?:, ?(\d{1,7}))?)?\]")
_UNNAMED = "undefined"


class Groups:
    """A group that cannot be read is not known."""

    def __init__(self) -> None:
        self.found: list[Group] = []
        self._indexes: dict[tuple[str, ...], int] = {}

    def index(self, ranks: Any, size: Any, description: Any) -> int:
        key = str(ranks), str(size), str(description)
        if key not in self._indexes and len(self._indexes) < _MOST_GROUPS:
            members = _members(str(ranks), size)
            self._indexes[key] = len(self.found) if members else UNKNOWN
            if members:
                is_named = isinstance(description, str) and description not in ("", _UNNAMED)
                self.found.append(Group(description if is_named else None, members))
        return self._indexes.get(key, UNKNOWN)


def _members(text: str, size: Any) -> tuple[int, ...]:
    if len(text) > 9 * _MOST_RANKS or not (match := _RANKS.fullmatch(text)):
        return ()
    listed = [int(rank) for rank in match[1].split(",")]
    if not match[2]:
        return tuple(sorted(set(listed)))
    # The profiler lists only groups whose ranks are evenly spaced.
    if len(listed) < 2 or (stride := listed[1] - listed[0]) <= 0:
        return ()
    count = min(size, _MOST_RANKS + 1) if isinstance(size, int) else 0
    stop = int(match[3]) + 1 if match[3] else listed[0] + stride * count
    ranks = range(listed[0], stop, stride)
    is_even = list(ranks[: len(listed)]) == listed
    return tuple(ranks) if is_even and len(ranks) <= _MOST_RANKS else ()
