"""What SGLang captures each graph for: which size, and whether for the draft model."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from ..captures import CAPTURES, PROGRESS, Progress, capturing
from ..collective_marks import COLLECTIVE_MARKS
from ..marks import MARKS, Marks
from ..native import Recorder
from ..patching import Call, Hook, Patcher
from .graphs import tokens_per_request
from .marks import sites_for_capture

_METHODS = ("capture_one_shape", "capture_one_batch_size")
_PREFILL_RUNNERS = ("PrefillCudaGraphRunner", "PiecewiseCudaGraphRunner")


def observe_captures(
    native: Recorder, patcher: Patcher, progress: Progress, marks: Marks, mark_collectives: Hook
) -> None:
    """Of every graph runner imported so far. A draft's are imported late, so this is repeated."""
    for module_name, module in list(sys.modules.items()):
        if not (module_name.startswith("sglang.srt.") and module_name.endswith("graph_runner")):
            continue
        for name, cls in list(vars(module).items()):
            if name.endswith("GraphRunner") and isinstance(cls, type):
                for method in vars(cls).keys() & _METHODS:
                    patcher.observe_around(cls, method, CAPTURES, partial(_one_size, native))
                    patcher.observe_around(cls, method, PROGRESS, partial(_one_turn, progress))
                    patcher.observe(cls, method, COLLECTIVE_MARKS, mark_collectives)
                    if marks.are_wanted:
                        patcher.observe_around(cls, method, MARKS, partial(_marking, marks))


def _marking(marks: Marks, call: Call) -> AbstractContextManager[None]:
    return marks.at(sites_for_capture(call.owner) if _is_for_draft(call.owner) is False else ())


@contextmanager
def _one_turn(progress: Progress, call: Call) -> Iterator[None]:
    """A runner settles its sizes as it is made, so the plan grows when a second one begins."""
    graphs = call.owner
    if _is_for_draft(graphs) is not False:
        yield
        return
    sizes = getattr(graphs, "capture_num_tokens", None) or graphs.capture_bs
    progress.plan(id(graphs), len(set(sizes)))
    # A size may be captured in several variants, as with and without LoRA.
    with progress.turn((id(graphs), call.first_argument())):
        yield


def _one_size(native: Recorder, call: Call) -> AbstractContextManager[None]:
    graphs, size = call.owner, call.first_argument()
    # Prefill runners count tokens, and the others requests.
    for_prefill = any(cls.__name__ in _PREFILL_RUNNERS for cls in type(graphs).__mro__)
    backend = getattr(graphs, "backend", None)
    return capturing(
        native,
        tokens=int(size if for_prefill else size * tokens_per_request(graphs)),
        draft=_is_for_draft(graphs),
        piecewise=for_prefill if backend is None else "Full" not in type(backend).__name__,
    )


def _is_for_draft(graphs: Any) -> bool | None:
    if graphs.model_runner.is_draft_worker:
        return True
    # UNO drafts with the target's own model.
    return None if ".speculative." in type(graphs).__module__ else False
