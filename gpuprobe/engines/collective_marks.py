"""Marks what an engine's collective calls launch with their kind, their size and their group."""

from __future__ import annotations

import struct
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from .marks import Site, is_compiling_test
from .native import COLLECTIVES, Recorder
from .patching import Method

COLLECTIVE_MARKS = "the sizes and groups of collectives"
NO_GROUP = -1
# As CallStyle in csrc/messages.h. In a plain call, copies only stage the data.
PLAIN, BY_COPY, SECOND_HALF = range(3)

_pack = struct.Struct("4q").pack
_NAMES_OF_THE_INPUT = ("input_", "input", "tensor", "x", "hidden_states")
# Arguments of FlashInfer's `allreduce_fusion`.
_OF_EXPERTS = ("expanded_idx_to_permuted_idx", "moe_reduction_active_experts_token_input")
_LIKE_THE_SUM = ("residual_in", "residual_out", "norm_out")

Measure = Callable[[Sequence[Any], Mapping[str, Any]], int]


def bytes_of(value: Any) -> int:
    """Of a tensor, or of several."""
    if isinstance(value, (list, tuple)):
        return sum(one.nbytes for one in value if one is not None)
    return value.nbytes


def input_at(position: int) -> Measure:
    def measure(args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
        if position < len(args):
            return bytes_of(args[position])
        return bytes_of(next(kwargs[name] for name in _NAMES_OF_THE_INPUT if name in kwargs))

    return measure


def _fused_message(args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """A kernel that first sums the experts' rows sends one row for each token, as in its output."""
    if all(kwargs.get(name) is None for name in _OF_EXPERTS):
        return input_at(0)(args, kwargs)
    return next(kwargs[name].nbytes for name in _LIKE_THE_SUM if kwargs.get(name) is not None)


def no_size(*_: Any) -> int:
    """NCCL's own ranges may still give one."""
    return -1


class Collective(NamedTuple):
    """What a method does."""

    kind: str
    measure: Measure = input_at(0)
    style: int = PLAIN


# These are methods of classes, so the object comes first. A combine is given padded buffers.
_DISPATCH, _COMBINE = Collective("all_to_all", input_at(1)), Collective("all_to_all", no_size)
_BUFFER = {
    **dict.fromkeys(("dispatch", "low_latency_dispatch"), _DISPATCH),
    **dict.fromkeys(("combine", "low_latency_combine"), _COMBINE),
}
_EXPERT_LIBRARIES = {
    "deep_ep:Buffer": _BUFFER,
    "deep_ep:ElasticBuffer": _BUFFER,
    "nixl_ep:Buffer": _BUFFER,
    "mooncake.mooncake_ep_buffer:Buffer": _BUFFER,
    "flashinfer.moe_ep:NVLinkOneSidedAlltoAll": _BUFFER,
    "flashinfer.moe_ep:NVLinkTwoSidedAlltoAll": _BUFFER,
    "flashinfer.comm:MoeAlltoAll": _BUFFER | {"dispatch": Collective("all_to_all", input_at(2))},
}


def live_groups(module_name: str) -> Iterator[tuple[str, Any]]:
    """The coordinators of more than one rank in an engine's `parallel_state`, with their names."""
    for unique_name, find in list(getattr(sys.modules.get(module_name), "_groups", {}).items()):
        group, name = find(), unique_name.partition(":")[0]
        if group is not None and group.world_size > 1 and name != "world":
            yield name, group


class CollectiveMarks:
    def __init__(self, native: Recorder) -> None:
        self._native = native
        self.rank: int | None = None  # as the recording numbers it
        # It only grows, since earlier marks refer to it.
        self._groups: list[dict[str, Any]] = []
        self._latest_send = threading.local()

    def group_of(self, name: str, coordinator: Any) -> int:
        if self.rank is None:
            return NO_GROUP
        # Replicas that share no collective each count their ranks from 0.
        first = self.rank - coordinator.rank
        group = {"name": name, "ranks": [first + rank for rank in coordinator.ranks]}
        if group not in self._groups:
            self._groups.append(group)
            self._native.facts(groups=self._groups)
        return self._groups.index(group)

    def has(self, name: str) -> bool:
        return any(group["name"] == name for group in self._groups)

    def sites(self, owner: Any, methods: Mapping[str, Collective], group: int) -> list[Site]:
        """For those of the methods that it has."""
        return [
            site_of(owner, name, partial(self.marked, collective=collective, group=group))
            for name, collective in methods.items()
            if callable(getattr(owner, name, None))
        ]

    def expert_sites(self, find_group: Callable[[], int]) -> list[Site]:
        """The engines call these libraries directly, from within their MoE op."""
        sites = []
        for path, methods in _EXPERT_LIBRARIES.items():
            module, name = path.split(":")
            # Not `getattr`, on which a lazy module would import something.
            cls = getattr(sys.modules.get(module), "__dict__", {}).get(name)
            for method, collective in methods.items() if isinstance(cls, type) else ():
                if callable(getattr(cls, method, None)):
                    wrap = partial(self._with_its_hook, collective=collective, group=find_group())
                    sites.append(site_of(cls, method, wrap))
        return sites

    def fusion_sites(self, groups: Sequence[int]) -> list[Site]:
        """FlashInfer's fused allreduce. Only the size of its workspace tells which group it has."""
        module = sys.modules.get("flashinfer.comm")
        if "allreduce_fusion" not in getattr(module, "__dict__", {}):
            return []
        by_size: dict[int, int] = {}
        for group in set(groups) - {NO_GROUP}:
            size = len(self._groups[group]["ranks"])
            by_size[size] = NO_GROUP if size in by_size else group

        def wrap(original: Method) -> Method:
            allreduce = Collective("allreduce", _fused_message)
            marked = {size: self.marked(original, allreduce, one) for size, one in by_size.items()}
            other = self.marked(original, allreduce, NO_GROUP)

            def fused(*args: Any, **kwargs: Any) -> Any:
                workspace = args[1] if len(args) > 1 else kwargs.get("workspace")
                return marked.get(getattr(workspace, "world_size", 0), other)(*args, **kwargs)

            return fused

        return [site_of(module, "allreduce_fusion", wrap)]

    def marked(self, original: Method, collective: Collective, group: int) -> Method:
        begin, end = self._native.begin_collective, self._native.end_collective
        kind, measure, style = COLLECTIVES[collective.kind], *collective[1:]
        unsized, is_compiling = _pack(kind, group, -1, style), is_compiling_test()

        def marked(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            try:
                numbers = _pack(kind, group, measure(args, kwargs), style)
            except Exception:
                numbers = unsized
            begin(numbers)
            try:
                return original(*args, **kwargs) if kwargs else original(*args)
            finally:
                end()

        return marked

    def _with_its_hook(self, original: Method, collective: Collective, group: int) -> Method:
        """A low-latency call only sends. It returns a function that launches the receiving half."""
        send = self.marked(original, collective, group)
        alone, joined = (
            self.marked(lambda hook: hook(), _COMBINE._replace(style=style), group)
            for style in (PLAIN, SECOND_HALF)
        )
        latest, is_compiling = self._latest_send, is_compiling_test()

        def receive(token: object, hook: Method) -> Any:
            # Where two batches overlap, the other's call comes between the halves.
            is_next = vars(latest).pop("token", None) is token
            return (joined if is_next else alone)(hook)

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            latest.token = token = object()
            result = send(*args, **kwargs)
            if type(result) is tuple and result and isinstance(result[-1], _FUNCTIONS):
                return *result[:-1], partial(receive, token, result[-1])
            return result

        return call


# Python's and pybind11's.
_FUNCTIONS = type(no_size), type(len)


def site_of(owner: Any, method: str, wrap: Callable[[Method], Method]) -> Site:
    return Site(weakref.ref(owner), method, None, "unassigned", wrap=wrap)
