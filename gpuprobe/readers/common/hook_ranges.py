"""The NVTX ranges in which the hooks repeat themselves under nsys (csrc/nvtx_emitter.cpp)."""

import re
from dataclasses import replace

import msgspec
import numpy as np

from gpuprobe.model.step_fields import StepKind, StepPath
from gpuprobe.model.trace import Markers, Process, Ranges
from gpuprobe.readers.common.facts import Facts, known_context, merge_facts
from gpuprobe.util.columns import EARLIEST, LATEST, UNKNOWN, Ints, at, max_by, sum_by

_PREFIX = "gpuprobe."
_ROLES = ("step", "decision", "context", "draft", "facts")
_FIELD = re.compile(r" (\w+)=(\d{1,18})\b")


def adopt_hook_ranges(process: Process) -> Facts:
    """Gives the process the steps and identity that its ranges hold, if they hold any."""
    steps, decisions, contexts, drafts, facts = _ranges_by_role(process)
    if not len(steps):
        return Facts()
    labels = [process.names[name] for name in steps.name]
    columns = {name: _numbers(labels, name) for name in ("requests", "tokens")}
    columns["padded_tokens"], columns["reason"] = np.full((2, len(steps)), UNKNOWN)
    columns["declared_path"] = np.full(len(steps), StepPath.UNKNOWN)
    for step, name in zip(_holder(steps, decisions.start), decisions.name, strict=True):
        if step != UNKNOWN:
            for column, value in _decision(process.names[name], process.names).items():
                columns[column][step] = value
    lengths = _numbers([process.names[name] for name in contexts.name], "tokens")
    context = max_by(_holder(steps, contexts.start), len(steps), lengths, 0)
    columns["context_tokens"] = known_context(context, columns["tokens"])
    process.hook_steps = Markers.of(
        len(steps),
        **{name: getattr(steps, name) for name in ("start", "end", "closed")},
        **columns,
        kind=[StepKind.__members__.get(_word(label), StepKind.UNKNOWN) for label in labels],
        number=_numbers(labels, "n"),
        request_waiting=_numbers(labels, "waiting"),
        drafted=sum_by(_holder(steps, drafts.start), len(steps)) > 0,
    )
    in_draft = _holder(drafts, process.calls.start) != UNKNOWN
    process.calls = replace(process.calls, draft=in_draft.astype(np.int64))

    known = _facts(process.names[facts.name[-1]]) if len(facts) else Facts()
    process.rank, process.group = known.rank, known.group
    process.phases, process.weights = known.phases, known.weights
    process.pauses, process.pauses_left_out = known.pauses, known.pauses_left_out
    return known


def _ranges_by_role(process: Process) -> list[Ranges]:
    roles: dict[str, list[int]] = {role: [] for role in _ROLES}
    for name in np.unique(process.ranges.name).tolist():
        if process.names[name].startswith(_PREFIX):
            roles.get(process.names[name][len(_PREFIX) :].partition(" ")[0], []).append(name)
    chosen = [process.ranges.take(np.isin(process.ranges.name, names)) for names in roles.values()]
    return [ranges.take(np.argsort(ranges.start, kind="stable")) for ranges in chosen]


def _holder(ranges: Ranges, times: Ints) -> Ints:
    """For each time, the range that holds it, or UNKNOWN."""
    last_begun = np.searchsorted(ranges.start, times, side="right") - 1
    end = np.where(ranges.closed == 1, ranges.end, LATEST)
    return np.where(times <= at(end, last_begun, EARLIEST), last_begun, UNKNOWN)


def _word(label: str) -> str:
    return label.partition(" ")[2].partition(" ")[0].upper()


def _numbers(labels: list[str], field: str) -> Ints:
    return np.array(
        [int(dict(_FIELD.findall(label)).get(field, UNKNOWN)) for label in labels], np.int64
    )


def _decision(label: str, names: list[str]) -> dict[str, int]:
    """Adds its reason to `names`."""
    label, _, reason = label.partition(" reason=")
    numbers = {name: int(value) for name, value in _FIELD.findall(label)}
    if reason:
        names.append(reason)
    return {
        "declared_path": StepPath.__members__.get(_word(label), StepPath.UNKNOWN),
        "padded_tokens": numbers.get("padded", UNKNOWN),
        "reason": len(names) - 1 if reason else UNKNOWN,
        **({"tokens": numbers["tokens"]} if "tokens" in numbers else {}),
    }


def _facts(label: str) -> Facts:
    try:
        documents = msgspec.json.decode(label.partition(" ")[2], type=list[msgspec.Raw])
    except msgspec.MsgspecError:
        return Facts()
    return merge_facts(bytes(document).decode() for document in documents)[0]
