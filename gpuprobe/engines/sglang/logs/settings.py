"""SGLang's settings and graph backends, from the lines that print them."""

import re
from itertools import pairwise

from ...downgrades import read_downgrade
from ...logs.record import Record
from ...logs.rules import read_custom_allreduce_flag, setting, sizes, switch, whole_number
from ...logs.start import Start

_DISABLED = "disabled"


def _backends(text: str) -> dict[str, str]:
    found = re.findall(
        r"\b(decode|prefill)(?:=PhaseConfig\(backend=|': \{'backend': )'(\w+)'", text
    )
    if found or (is_off := switch(text, "disable_cuda_graph")) is None:
        return dict(found)
    has_pieces = switch(text, "enable_piecewise_cuda_graph") or (
        switch(text, "disable_piecewise_cuda_graph") is False
    )
    return {
        "decode": _DISABLED if is_off else "full",
        "prefill": "piecewise" if has_pieces else _DISABLED,
    }


def _mode(backends: dict[str, str]) -> str | None:
    is_known = {"decode", "prefill"} <= set(backends)
    return "decode={decode},prefill={prefill}".format(**backends) if is_known else None


def read_settings(start: Start, record: Record) -> None:
    text, engine = record.message, start.engine
    start.move("read its arguments")
    is_headless = bool(whole_number(text, "node_rank"))
    if start.has_settings and is_headless and not record.is_rejoined:
        return
    start.has_settings, start.headless, start.settings = True, is_headless, text
    engine.tensor_parallel = whole_number(text, "tp_size")
    engine.pipeline_parallel = whole_number(text, "pp_size")
    replicas, groups = whole_number(text, "dp_size"), whole_number(text, "attn_dp_size") or 1
    if switch(text, "enable_dp_attention") and groups == 1:
        replicas, groups = 1, replicas or 1
    engine.data_parallel = replicas and replicas * groups
    engine.attention_groups = groups if replicas else None
    general = setting(text, "attention_backend")
    names = {
        setting(text, f"{part}_attention_backend") or general for part in ("decode", "prefill")
    }
    engine.attention_backend = ", ".join(sorted(filter(None, names))) or engine.attention_backend
    engine.speculative_method = (setting(text, "speculative_algorithm") or "").lower() or None
    if engine.speculative_method:
        engine.tokens_per_request = whole_number(text, "speculative_num_draft_tokens")
    elif re.search(r"speculative_algorithm(?:=|': )None", text):
        engine.tokens_per_request = 1
    if (is_off := switch(text, "disable_overlap_schedule")) is not None:
        engine.overlap_scheduling = not is_off
    host, port = setting(text, "host"), whole_number(text, "port")
    start.address = (host, port) if host and port and not is_headless else None
    read_custom_allreduce_flag(start, text)
    _read_modes(start, text)
    _read_flags(start, text)


def _read_flags(start: Start, text: str) -> None:
    """The log has no version, so the names of the settings tell which flags this release has."""
    engine = start.engine
    if re.search(r"\bcuda_graph_(?:config|\w+_decode)['=]", text):
        is_listed = sizes(text, "cuda_graph_bs_decode")
        engine.capture_option = "cuda_graph_bs_decode" if is_listed else "cuda_graph_max_bs_decode"
    elif re.search(r"\b(?:cuda_graph_max_bs|disable_cuda_graph)['=]", text):
        is_given = not _is_usual_grid(sizes(text, "cuda_graph_bs") or [1])
        engine.capture_option = "cuda_graph_bs" if is_given else "cuda_graph_max_bs"
    given = {
        "--disable-decode-cuda-graph": switch(text, "disable_decode_cuda_graph"),
        "--disable-cuda-graph": switch(text, "disable_cuda_graph"),
        "--cuda-graph-backend-decode disabled": setting(text, "cuda_graph_backend_decode")
        == _DISABLED,
    }
    engine.eager_flag = next((flag for flag, is_set in given.items() if is_set), None)


def _is_usual_grid(listed: list[int]) -> bool:
    """Older releases print their own list as they do one that was given."""
    steps = ((high - low, 8 if high <= 256 else 32) for low, high in pairwise(listed))
    return listed[:2] in ([1], [1, 2]) and all(step <= widest for step, widest in steps)


def _read_modes(start: Start, text: str) -> None:
    """The printed settings are what the front end made of those that were given."""
    engine, start.backends = start.engine, _backends(text)
    defaults = {"decode": "full", "prefill": "breakable" if "graph_config" in text else "piecewise"}
    requested = dict(start.backends)
    changed = {(downgrade.mode or "").partition("=")[0] for downgrade in engine.downgrades or ()}
    if "decode" in changed and "graph_config" in text:  # That turns both off.
        changed.add("prefill")
    for part in changed & set(requested):
        if not switch(text, f"disable_{part}_cuda_graph"):
            requested[part] = setting(text, f"cuda_graph_backend_{part}") or defaults[part]
    engine.requested_mode = _mode(requested)
    engine.enforce_eager = requested["decode"] == _DISABLED if "decode" in requested else None
    start.settled |= {part for part, backend in start.backends.items() if backend == _DISABLED}
    resolve_mode(start)


def resolve_mode(start: Start) -> None:
    if "decode" in start.settled and ("prefill" in start.settled or start.is_initialised):
        start.engine.effective_mode = _mode(start.backends)


def read_mode_change(start: Start, record: Record) -> None:
    downgrade = read_downgrade(record.message.rstrip())
    if downgrade is None or re.search(r"because --\S+ is (?:not )?set", record.message):
        return
    part = (downgrade["mode"] or "").partition("=")[0]
    if part in ("decode", "prefill") and start.backends.get(part) != _DISABLED:
        start.add_downgrade(downgrade)
        start.move(f"turned {part} graphs off")
        if start.has_settings:
            start.backends[part] = _DISABLED
            start.settled.add(part)
            resolve_mode(start)


def read_default_backend(start: Start, record: Record) -> None:
    if found := re.search(r"Use (\w+) backend", record.message):
        start.engine.attention_backend = start.engine.attention_backend or found[1]
    start.move("chose an attention backend")
