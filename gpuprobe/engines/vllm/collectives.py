"""Where vLLM's collectives can be marked: on its device communicators, below the custom ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ..collective_marks import (
    BY_COPY,
    NO_GROUP,
    Collective,
    CollectiveMarks,
    bytes_of,
    live_groups,
    no_size,
    site_of,
)
from ..marks import Marks, Site
from ..own_allreduce import OwnAllreduce
from ..patching import Method

_STATE = "vllm.distributed.parallel_state"
_ALLGATHER, _REDUCE_SCATTER = Collective("allgather"), Collective("reduce_scatter")
# Only custom ops call these, or else they call NCCL through ctypes, which Dynamo cannot trace.
_OPAQUE = {
    "all_reduce": Collective("allreduce"),
    **dict.fromkeys(("all_gather", "all_gatherv"), _ALLGATHER),
    **dict.fromkeys(
        ("reduce_scatter", "reduce_scatterv", "reduce_scatterv_into_output"), _REDUCE_SCATTER
    ),
    "all_to_all_single": Collective("all_to_all"),
    **dict.fromkeys(("send", "recv"), Collective("sendrecv", no_size)),
    "broadcast": Collective("other"),
}
_TRACEABLE = {
    "custom_all_gather": _ALLGATHER,
    "custom_reduce_scatter": _REDUCE_SCATTER,
    "gather": Collective("other"),
}
# The worker calls these in every step, replayed or not, so they are marked only in windows.
_BETWEEN_STAGES = dict.fromkeys(
    ("send_tensor_dict", "recv_tensor_dict", "isend_tensor_dict", "irecv_tensor_dict"),
    Collective("sendrecv", no_size),
)


def mark_collectives(collectives: CollectiveMarks, marks: Marks, runner: Any) -> None:
    """Once the model has been compiled, so that no wrapper is among the files that were traced."""
    sites: list[Site] = []
    groups = {}
    for name, group in live_groups(_STATE):
        communicator = group.device_communicator
        if communicator is None:
            continue
        groups[name] = collectives.group_of(name, group)
        if runner.compilation_config.mode.name == "NONE":
            sites += collectives.sites(communicator, _OPAQUE | _TRACEABLE, groups[name])
        elif group.use_custom_op_call:
            sites += collectives.sites(communicator, _OPAQUE, groups[name])
    if groups:
        sites += collectives.fusion_sites([groups.get("tp", NO_GROUP)])
        sites += collectives.expert_sites(lambda: groups.get("ep", NO_GROUP))
    marks.keep(sites)


def pipeline_sites(collectives: CollectiveMarks, worker: Any) -> list[Site]:
    group = dict(live_groups(_STATE)).get("pp")
    if group is None:
        return []
    index = collectives.group_of("pp", group)
    sites = collectives.sites(group, _BETWEEN_STAGES, index)
    # From 0.35, copy engines may take NCCL's place. Their waits leave no GPU record.
    if (transport := getattr(worker, "_pp_transport", None)) is not None:
        to_peer = {"copy": Collective("sendrecv", _bytes_of_rows, BY_COPY)}
        sites += collectives.sites(getattr(transport, "copier", None), to_peer, index)
        sites.append(site_of(transport, "recv", partial(_receiving, collectives, index)))
    return sites


def _bytes_of_rows(args: Sequence[Any], _: Mapping[str, Any]) -> int:
    layout, rows = args[1:3]
    return sum(count * layout[key].row_bytes for key, count in rows.items())


def _receiving(collectives: CollectiveMarks, group: int, original: Method) -> Method:
    """The copy out of the shared buffer is launched only when the tensors are first read."""

    def recv(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        with suppress(Exception):
            own = result.__dict__  # Reading `tensors` as an attribute would launch the copy now.
            size = bytes_of(list(own["tensors"].values()))
            received = Collective("sendrecv", lambda *_: size, BY_COPY)
            own["_comm_postprocess"] = [
                collectives.marked(later, received, group) for later in own["_comm_postprocess"]
            ]
        return result

    return recv


def record_own_allreduce(own: OwnAllreduce, worker: Any) -> None:
    group = dict(live_groups(_STATE)).get("tp")
    communicator: Any = group and group.device_communicator
    if not hasattr(communicator, "ca_comm"):
        return  # There is one rank, or the platform has no such thing.
    custom, parallel = communicator.ca_comm, worker.vllm_config.parallel_config
    if custom is None:
        # Older releases set the flag themselves on several nodes.
        is_spread = parallel.world_size > getattr(parallel, "local_world_size", parallel.world_size)
        by_flag = "nodes" if is_spread else "flag"
        own.record_off(by_flag if parallel.disable_custom_all_reduce else None)
    elif custom.disabled:
        own.record_off(None)
    elif getattr(custom, "mnnvl_only", False):
        own.record_off("nodes")
    else:
        # It takes what is below its limit, and torch's symmetric memory takes over from there.
        symmetric = getattr(communicator, "symm_mem_comm", None)
        limit = max(
            custom.max_size - 1, symmetric.max_size if symmetric and not symmetric.disabled else 0
        )
        own.record_on(None if getattr(custom, "batch_invariant", False) else limit)
