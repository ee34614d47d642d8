"""Where SGLang's collectives can be marked: on its groups, below the custom ops."""

from __future__ import annotations

from typing import Any

from ..collective_marks import (
    NO_GROUP,
    Collective,
    CollectiveMarks,
    input_at,
    live_groups,
    no_size,
)
from ..marks import Marks, Site
from ..own_allreduce import OwnAllreduce

_STATE = "sglang.srt.distributed.parallel_state"
_OUR_NAMES = {"moe_ep": "ep"}
_ALLREDUCE = Collective("allreduce")
# Only custom ops call these, or else they call NCCL through ctypes, which Dynamo cannot trace.
_OPAQUE = {
    **dict.fromkeys(
        ("_all_reduce_out_place", "_all_reduce_in_place", "_flashinfer_allreduce"), _ALLREDUCE
    ),
    "_all_gather_into_tensor": Collective("allgather", input_at(1)),
    "_reduce_scatter_tensor": Collective("reduce_scatter", input_at(1)),
    "_all_to_all_single": Collective("all_to_all", input_at(1)),
    "all_gatherv": Collective("allgather"),
    "reduce_scatterv": Collective("reduce_scatter"),
}
# The scheduler calls these for every step, replayed or not, so they are marked only in windows.
_BETWEEN_STAGES = dict.fromkeys(
    ("send_tensor_dict", "recv_tensor_dict", "send_recv_tensor_dict"),
    Collective("sendrecv", no_size),
)
# A fused allreduce follows attention or the experts.
_FUSING = ("tp", "attention_tp", "moe_tp", "moe_ep")


def mark_collectives(collectives: CollectiveMarks, marks: Marks) -> None:
    sites: list[Site] = []
    fusing: dict[tuple[int, ...], int] = {}
    groups = list(live_groups(_STATE))
    for name, group in groups:
        index = collectives.group_of(_OUR_NAMES.get(name, name), group)
        sites += collectives.sites(group, _OPAQUE, index)
        # With symmetric memory, an allreduce goes straight to NCCL.
        if getattr(group, "is_symmetric_memory_enabled", bool)():
            sites += collectives.sites(group.pynccl_comm, {"all_reduce": _ALLREDUCE}, index)
        if name in _FUSING:
            fusing.setdefault(tuple(group.ranks), index)
    if groups:
        sites += collectives.fusion_sites(list(fusing.values()))
        # Its dispatchers span the whole TP group.
        whole = dict(groups).get("tp")
        sites += collectives.expert_sites(
            lambda: collectives.group_of("ep", whole) if whole else NO_GROUP
        )
    marks.keep(sites)


def pipeline_sites(collectives: CollectiveMarks) -> list[Site]:
    group = dict(live_groups(_STATE)).get("pp")
    if group is None:
        return []
    return collectives.sites(group, _BETWEEN_STAGES, collectives.group_of("pp", group))


def record_own_allreduce(own: OwnAllreduce, scheduler: Any) -> None:
    group = dict(live_groups(_STATE)).get("tp")
    if group is None or scheduler.tp_worker.model_runner.device != "cuda":
        return
    if group.ca_comm is None:
        own.record_off(None if group.use_custom_allreduce else "flag")
    elif group.ca_comm.disabled:
        own.record_off(None)
    else:
        own.record_on(getattr(group.ca_comm, "max_size", None))
