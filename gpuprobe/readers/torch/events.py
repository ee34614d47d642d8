"""Sorts the torch profiler's events into columns, a batch at a time."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cache, lru_cache
from itertools import count
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.model.trace import OperationKind
from gpuprobe.readers.common.api_calls import role_of
from gpuprobe.readers.common.modules import BY_CLASS, operator_of_custom
from gpuprobe.readers.torch.groups import Groups
from gpuprobe.util.columns import UNKNOWN, Ints, constant, joined

Table = dict[str, Ints]

# Older releases use the capitalised names.
_OPERATION_KINDS = {
    **dict.fromkeys(("kernel", "Kernel"), OperationKind.KERNEL),
    **dict.fromkeys(("gpu_memcpy", "Memcpy", "gpu_memset", "Memset"), OperationKind.MEMORY),
}
_CALLS = ("cuda_runtime", "cuda_driver", "Runtime")
_OPERATORS = ("cpu_op", "Operator")
# Operators whose first tensor is the one that they reduce.
_ALLREDUCE_OPERATOR = re.compile(
    r"nccl:all_reduce$|symm_mem::\w*all_reduce|"
    r"\w+::((inplace_|outplace_|qr_)?all_reduce(_reg|_unreg)?|\w*fused_allreduce_norm)$"
)
# Which of a matrix product's inputs is its right-hand matrix.
_PRODUCTS = {"aten::mm": 1, "aten::_scaled_mm": 1, "aten::addmm": 2}
_ELEMENT_BYTES = {
    name: size
    for size, names in {
        1: "bool byte char signedchar unsignedchar float8_e4m3fn float8_e4m3fnuz float8_e5m2",
        2: "half bfloat16 short shortint",
        4: "float int",
        8: "double long longint",
    }.items()
    for name in names.split()
}
# In the argument `Collective name`, without its underscores. The first match wins.
_COLLECTIVES = (
    ("barrier", Collective.OTHER),
    ("allreduce", Collective.ALLREDUCE),
    ("allgather", Collective.ALLGATHER),
    ("reducescatter", Collective.REDUCE_SCATTER),
    ("alltoall", Collective.ALL_TO_ALL),
    ("send|recv", Collective.SENDRECV),
    ("broadcast|reduce|gather|scatter", Collective.OTHER),
)
_EVENTS_SEARCHED = 500_000
_MOST_MICROSECONDS = 2**62 // 2000


class _Arguments(msgspec.Struct, gc=False):
    # Events that are not read may use these names for anything.
    correlation: Any = None
    device: Any = None
    stream: Any = None
    dtype: Any = None
    collective: Any = msgspec.field(default=None, name="Collective name")
    elements: Any = msgspec.field(default=None, name="In msg nelems")
    shapes: msgspec.Raw = msgspec.field(default=msgspec.Raw(b"[]"), name="Input Dims")
    types: msgspec.Raw = msgspec.field(default=msgspec.Raw(b"[]"), name="Input type")
    group_ranks: Any = msgspec.field(default=None, name="Process Group Ranks")
    group_size: Any = msgspec.field(default=None, name="Group size")
    group_name: Any = msgspec.field(default=None, name="Process Group Description")


class Event(msgspec.Struct, gc=False):
    ph: str | None = None
    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    dur: float | None = None
    args: _Arguments | None = None


class EventTables:
    """Times count from the trace's base time, which may be stated after the events."""

    def __init__(self) -> None:
        self.names: dict[str, int] = defaultdict(count().__next__)
        self.scope_names: dict[str, int] = defaultdict(count().__next__)
        self.pids: set[int | str | None] = set()
        self.groups = Groups()
        self._threads: dict[Hashable, int] = defaultdict(count().__next__)
        self._role_of = cache(role_of)
        self._parts: dict[str, list[Table]] = defaultdict(list)
        self._events, self._has_own_event = 0, False
        self.add([])

    @property
    def is_foreign(self) -> bool:
        """Many events have come, and none was of a kind that the torch profiler writes."""
        return self._events > _EVENTS_SEARCHED and not self._has_own_event

    def table(self, name: str) -> Table:
        """`operations`, `calls`, `ranges`, `messages`, `scopes` or `operators`."""
        parts = self._parts.pop(name)
        return {column: joined([part.pop(column) for part in parts]) for column in list(parts[0])}

    def add(self, events: list[Event]) -> None:
        ran: list[Event] = []
        called: list[Event] = []
        annotations: list[Event] = []
        operators: list[Event] = []
        functions: list[Event] = []
        lists: dict[str | None, list[Event]] = {
            "user_annotation": annotations,
            "python_function": functions,
        }
        for categories, chosen in (
            (_OPERATION_KINDS, ran),
            (_CALLS, called),
            (_OPERATORS, operators),
        ):
            lists |= dict.fromkeys(categories, chosen)
        for event in events:
            if event.ph == "X" and (own := lists.get(event.cat)) is not None:
                own.append(event)
        for own in (ran, called, annotations, operators, functions):
            for event in _named(own, lambda name: name != name.strip()):
                event.name = (event.name or "").strip()
        self._events += len(events)
        self._has_own_event = self._has_own_event or any(event.cat in lists for event in events)

        starts = _nanoseconds([event.ts or 0 for event in operators])
        self._parts["operators"].append({"start": starts, "thread": self._thread_ids(operators)})
        self._add_operations(ran)
        self._add_calls(_named(called, lambda name: self._role_of(name) != UNKNOWN))
        ranges = annotations + _named(operators, lambda name: name.startswith("ProfilerStep#"))
        self._parts["ranges"].append(_spans(ranges) | {"name": self._name_ids(ranges)})
        reducing = _named(annotations + operators, _is_allreduce_operator)
        self._add_messages(reducing)
        modules = _named(functions, lambda name: name.startswith(BY_CLASS))
        self._add_scopes(modules + _named(operators, _tells_of_operator))

    def _add_operations(self, events: list[Event]) -> None:
        arguments = _arguments(events)
        sizes = [UNKNOWN if a.elements is None else _bytes(a.elements, a.dtype) for a in arguments]
        self._parts["operations"].append(
            _spans(events)
            | {
                "kind": np.array([_OPERATION_KINDS[e.cat or ""] for e in events], np.int8),
                "name": self._name_ids(events),
                "group": self._group_ids(arguments),
                "stream": _integers([a.stream or 0 for a in arguments]),
                "device": _integers([a.device or 0 for a in arguments]),
                "correlation": _integers([a.correlation or UNKNOWN for a in arguments]),
                "message_bytes": _integers(sizes),
                "collective": _collectives(events, arguments),
            }
        )

    def _add_calls(self, events: list[Event]) -> None:
        self.pids.update(map(attrgetter("pid"), events))
        self._parts["calls"].append(
            _spans(events)
            | {
                "role": np.array([self._role_of(e.name) for e in events], np.int8),
                "correlation": _integers([a.correlation or UNKNOWN for a in _arguments(events)]),
                "thread": self._thread_ids(events),
            }
        )

    def _add_messages(self, events: list[Event]) -> None:
        sizes = _integers(
            [_first_tensor(bytes(a.shapes), bytes(a.types)) for a in _arguments(events)]
        )
        columns = _spans(events) | {
            "thread": self._thread_ids(events),
            "kind": np.full(len(events), Collective.ALLREDUCE),
            "size": sizes,
        }
        self._parts["messages"].append({k: v[sizes != UNKNOWN] for k, v in columns.items()})

    def _add_scopes(self, events: list[Event]) -> None:
        # These only describe, so one without its times is passed over.
        events = [event for event in events if event.ts is not None and event.dur is not None]
        widths = [
            _output_width(bytes(e.args.shapes), _PRODUCTS[e.name])
            if e.args and e.name in _PRODUCTS
            else UNKNOWN
            for e in events
        ]
        # A module's name ends in the number of its instance.
        names = [(event.name or "").rstrip("0123456789").removesuffix("_") for event in events]
        columns = _spans(events) | {
            "thread": self._thread_ids(events),
            "name": _integers([self.scope_names[name] for name in names]),
            "output_width": _integers(widths),
        }
        is_product = np.array([event.name in _PRODUCTS for event in events], bool)
        tells = ~is_product | (columns["output_width"] != UNKNOWN)
        self._parts["scopes"].append({name: column[tells] for name, column in columns.items()})

    def _name_ids(self, events: list[Event]) -> Ints:
        return _integers([self.names[event.name or ""] for event in events])

    def _group_ids(self, arguments: list[_Arguments]) -> Ints:
        if not any(map(attrgetter("group_ranks"), arguments)):
            return constant(UNKNOWN, len(arguments))
        index = self.groups.index
        ids = [
            index(a.group_ranks, a.group_size, a.group_name) if a.group_ranks else UNKNOWN
            for a in arguments
        ]
        return np.array(ids, np.int16)

    def _thread_ids(self, events: list[Event]) -> Ints:
        return _integers([self._threads[event.tid] for event in events])


def _named(events: list[Event], is_wanted: Callable[[str], object]) -> list[Event]:
    wanted = {name for name in set(map(attrgetter("name"), events)) if name and is_wanted(name)}
    return [event for event in events if event.name in wanted] if wanted else []


def _collectives(events: list[Event], arguments: list[_Arguments]) -> Ints:
    """A copy inside a collective may be a local one."""
    if not any(map(attrgetter("collective"), arguments)):
        return constant(UNKNOWN, len(events))
    kinds = np.full(len(events), UNKNOWN, np.int8)
    for row, event in enumerate(events):
        if event.args and isinstance(name := event.args.collective, str):
            is_kernel = _OPERATION_KINDS[event.cat or ""] == OperationKind.KERNEL
            kinds[row] = _collective_named(name) if is_kernel else UNKNOWN
    return kinds


@lru_cache(maxsize=256)
def _collective_named(name: str) -> int:
    word = name.lower().replace("_", "")
    return next((kind for pattern, kind in _COLLECTIVES if re.search(pattern, word)), UNKNOWN)


def _is_allreduce_operator(name: str) -> bool:
    return "reduce" in name and bool(_ALLREDUCE_OPERATOR.match(name))


def _tells_of_operator(name: str) -> bool:
    return name in _PRODUCTS or operator_of_custom(name) is not None


def _arguments(events: list[Event]) -> list[_Arguments]:
    none = _Arguments()
    return [event.args or none for event in events]


def _integers(values: list[Any]) -> Ints:
    return np.fromiter(values, np.int64, len(values))


def _spans(events: list[Event]) -> Table:
    start = _nanoseconds([event.ts for event in events])
    return {"start": start, "end": start + _nanoseconds([event.dur for event in events])}


def _nanoseconds(values: list[float | None]) -> Ints:
    """In two parts: multiplying the whole timestamp as a float would lose its last digits."""
    microseconds = np.fromiter(values, np.float64, len(values))
    if not (abs(microseconds) < _MOST_MICROSECONDS).all():
        raise ValueError("its ts or dur is missing or out of range")
    fraction, whole = np.modf(microseconds)
    return whole.astype(np.int64) * 1000 + np.rint(fraction * 1000).astype(np.int64)


def _bytes(elements: Any, type_name: Any) -> int:
    """The profiler spells a type as `BFloat16` in one place and `c10::BFloat16` in another."""
    each = _ELEMENT_BYTES.get(str(type_name).removeprefix("c10::").replace(" ", "").lower())
    is_count = isinstance(elements, int) and 0 <= elements < 2**50
    return elements * each if each and is_count else UNKNOWN


@lru_cache(maxsize=1024)
def _first_tensor(shapes: bytes, types: bytes) -> int:
    """Its size in bytes, which is in a trace made with `record_shapes`."""
    try:
        inputs = zip(msgspec.json.decode(shapes), msgspec.json.decode(types), strict=True)
        return next((_bytes(math.prod(shape), name) for shape, name in inputs if shape), UNKNOWN)
    except (TypeError, ValueError):
        return UNKNOWN


@lru_cache(maxsize=1024)
def _output_width(shapes: bytes, matrix: int) -> int:
    try:
        _, width = msgspec.json.decode(shapes)[matrix]
    except (TypeError, ValueError, LookupError):
        return UNKNOWN
    return width if isinstance(width, int) and 0 < width < 2**31 else UNKNOWN
