"""An analysis as pandas frames. What is not known is missing, never zero."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpuprobe.analysis.layers import label_kernels
from gpuprobe.analysis.layers.roles import includes_compute
from gpuprobe.analysis.steps import ROW_FIELDS, Analysis, Rank
from gpuprobe.analysis.steps.identities import identify, kind_name, message_bytes
from gpuprobe.analysis.summary.headlines import HEADLINES, NEED_KERNELS, headline_columns
from gpuprobe.model.kernels.categories import COLLECTIVE, category_of
from gpuprobe.model.kernels.names import demangled, short_name
from gpuprobe.model.operators import Operator
from gpuprobe.model.trace import CallKind, OperationKind
from gpuprobe.util.columns import UNKNOWN, Bools, Ints, at

_WORD_FIELDS = ("kind", "path", "draft_path", "declared_path", "reason", "evidence", "traced_for")
_FLAG_FIELDS = ("edge", "synthetic", "traced")

PerRank = Sequence[NDArray[Any]]


def steps_frame(analysis: Analysis) -> pd.DataFrame:
    words = [rank.words() for rank in analysis.ranks]

    def column(name: str) -> Any:
        parts = [rank.steps[name] for rank in analysis.ranks]
        if name in _WORD_FIELDS:
            return _categorical(parts, [meanings[name] for meanings in words])
        if name == "time":
            return _times(parts)
        if name in _FLAG_FIELDS:
            return _flags(parts)
        return _joined(parts) if name in ("rank", "index") else _nullable(parts)

    columns = {name: column(name) for name in ROW_FIELDS}
    headlines = [headline_columns(rank.steps) for rank in analysis.ranks]
    columns |= {name: _nullable([times[name] for times, _ in headlines]) for name in HEADLINES}
    for name in NEED_KERNELS:
        columns[f"{name}_is_lower_bound"] = _flags([bounds[name] for _, bounds in headlines])
    return pd.DataFrame(columns, copy=False)


def kernels_frame(analysis: Analysis) -> pd.DataFrame:
    kernels = _Operations(analysis, lambda rank: rank.work.operations.kind == OperationKind.KERNEL)
    columns = {
        **kernels.places(),
        "name": kernels.from_names(demangled),
        "short_name": kernels.from_names(short_name),
        "category": _categories(kernels),
        **kernels.runs(),
        **_labels(kernels.parts),
    }
    return pd.DataFrame(columns, copy=False)


def _categories(kernels: "_Operations") -> Any:
    """The call that launched a kernel may say more than its name."""
    categories = kernels.from_names(category_of)
    communicates = _joined([rank.work.collective[rows] for rank, rows in kernels.parts]) > 0
    if communicates.any():
        categories = categories.set_categories(sorted({*categories.categories, COLLECTIVE})).copy()
        categories[communicates] = COLLECTIVE
    return categories


def _labels(parts: Sequence[tuple[Rank, Ints]]) -> dict[str, Any]:
    found = [_labels_of(rank, rows) for rank, rows in parts]
    layer, operator, inferred, draft = ([own[column] for own in found] for column in range(4))
    words = {int(one): one.label for one in Operator}
    return {
        "layer": _nullable(layer),
        "operator": _categorical(operator, [words] * len(parts)),
        "inferred": _flags(inferred),
        "draft": _flags(draft),
    }


def _labels_of(rank: Rank, rows: Ints) -> Sequence[Ints]:
    """A kernel of a step in which no layers were found has none of them."""
    unknown = np.full(len(rows), UNKNOWN)
    if (labels := label_kernels(rank)) is None:
        return [unknown] * 4
    is_read = at(labels.layers, rank.work.step_of_operation[rows], 0) > 0
    layer, is_draft = labels.layer[rows].astype(np.int64), labels.is_draft[rows]
    operator = np.where(is_read & (rank.work.collective[rows] <= 0), labels.operator[rows], unknown)
    return (
        np.where((layer == UNKNOWN) | is_draft, layer, layer + labels.first_layer),
        operator,
        np.where(operator > 0, ~labels.is_marked[rows], unknown),
        np.where(is_read, is_draft, unknown),
    )


def collectives_frame(analysis: Analysis) -> pd.DataFrame:
    collectives = _Operations(analysis, lambda rank: rank.work.collective > 0)
    matched = analysis.match_collectives()
    position, transfer, wait, came_last = [], [], [], []
    for rank, rows in collectives.parts:
        found = matched[rank.number]
        slot_of_operation = np.full(len(rank.work.operations), UNKNOWN)
        slot_of_operation[found.rows] = np.arange(len(found.rows))
        slot, split = slot_of_operation[rows], found.transfer != UNKNOWN
        position.append(at(np.arange(len(found.rows)) - found.first[found.step], slot))
        transfer.append(at(found.transfer, slot))
        wait.append(at(np.where(split, found.duration - found.transfer, UNKNOWN), slot))
        came_last.append(at(np.where(split, found.came_last, UNKNOWN), slot))
    parts = collectives.parts
    seen = [identify(rank, rows) for rank, rows in parts]
    kinds = [{kind: kind_name(kind) for kind in np.unique(own.kind).tolist()} for own in seen]
    columns = {
        **collectives.places(),
        "position": _nullable(position),
        "kind": _categorical([own.kind for own in seen], kinds),
        "backend": _categorical(
            [own.backend for own in seen], [dict(enumerate(own.backends)) for own in seen]
        ),
        "name": (names := collectives.from_names(demangled)),
        **collectives.runs(),
        "transfer_ns": _nullable(transfer),
        "wait_ns": _nullable(wait),
        "came_last": _flags(came_last),
        "bytes": _nullable([message_bytes(rank.work, rows) for rank, rows in parts]),
        "group": _categorical(
            [own.group for own in seen], [dict(enumerate(own.groups)) for own in seen]
        ),
        "fused": names.isin([name for name in names.categories if includes_compute(name)]),
        "begins": _flags([rank.work.begins_collective[rows] for rank, rows in parts]),
    }
    return pd.DataFrame(columns, copy=False)


class _Operations:
    """Some operations of each rank. Where steps were chosen, only those that they launched."""

    def __init__(self, analysis: Analysis, select: Callable[[Rank], Bools]) -> None:
        self.parts: list[tuple[Rank, Ints]] = []
        self._indexes = []
        for rank in analysis.ranks:
            index_of_step = np.full(len(rank.markers), UNKNOWN)
            index_of_step[rank.places] = rank.steps["index"]
            index = at(index_of_step, rank.work.step_of_operation)
            in_choice = (index != UNKNOWN) | (not analysis.choice.narrows_steps)
            rows = np.flatnonzero(select(rank) & in_choice)
            self.parts.append((rank, rows))
            self._indexes.append(index[rows])
        self._names = self._column("name")

    def _column(self, name: str) -> PerRank:
        return [getattr(rank.work.operations, name)[rows] for rank, rows in self.parts]

    def places(self) -> dict[str, Any]:
        ranks = [np.full(len(rows), rank.number) for rank, rows in self.parts]
        return {"rank": _joined(ranks), "index": _nullable(self._indexes)}

    def runs(self) -> dict[str, Any]:
        start, end = _joined(self._column("start")), _joined(self._column("end"))
        in_graph = []
        for rank, rows in self.parts:
            kind = at(rank.work.calls.kind, rank.work.call_of_operation[rows])
            unknown = (kind == UNKNOWN) | rank.work.calls_are_implied
            in_graph.append(np.where(unknown, UNKNOWN, kind == CallKind.GRAPH))
        return {
            "start_ns": start,
            "end_ns": end,
            "duration_ns": end - start,
            "stream": _nullable(self._column("stream")),
            "correlation": _nullable(self._column("correlation")),
            "in_graph": _flags(in_graph),
        }

    def from_names(self, describe: Callable[[str], str | None]) -> Any:
        """`describe` sees each distinct name once."""
        meanings = []
        for (rank, _), numbers in zip(self.parts, self._names, strict=True):
            used = np.flatnonzero(np.bincount(numbers[numbers != UNKNOWN])).tolist()
            names = rank.process.names
            meanings.append({i: describe(names[i]) for i in used if names[i]})
        return _categorical(self._names, meanings)


def _joined(parts: PerRank) -> Ints:
    return np.concatenate([np.empty(0, np.int64), *parts], dtype=np.int64)


def _nullable(parts: PerRank) -> Any:
    values = _joined(parts)
    return pd.arrays.IntegerArray(values, values == UNKNOWN)


def _times(parts: PerRank) -> Any:
    """In microseconds, as the commands print them, so that one may be given back as `since`."""
    values = _joined(parts)
    times = (values // 1000 * 1000).view("datetime64[ns]")
    times[values == UNKNOWN] = np.datetime64("NaT")
    return pd.DatetimeIndex(times).tz_localize("UTC").array


def _flags(parts: PerRank) -> Any:
    values = _joined(parts)
    return pd.arrays.BooleanArray(values == 1, values == UNKNOWN)


def _categorical(parts: PerRank, meanings: Sequence[Mapping[int, str | None]]) -> Any:
    """Each rank numbers its words in its own way. A number with no word is missing."""
    categories = sorted({word for words in meanings for word in words.values() if word})
    code_of = {word: code for code, word in enumerate(categories)}
    codes = []
    for numbers, words in zip(parts, meanings, strict=True):
        table = np.full(int(numbers.max(initial=0)) + 1, UNKNOWN)
        for number, word in words.items():
            if word and number < len(table):
                table[number] = code_of[word]
        codes.append(at(table, numbers))
    return pd.Categorical.from_codes(_joined(codes), pd.Index(categories, dtype=object))
