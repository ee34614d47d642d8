"""Where SGLang's speculative workers run their draft model.

Its graph runners bypass ModelRunner.forward, so the workers' own methods are observed. They also
hold the sampling between the draft's forwards, which is no work of the target's.
"""

from __future__ import annotations

from typing import Any

# A worker that has all of one set launches its draft's work nowhere else.
_COMPLETE_SETS = (
    ("draft", "_draft_extend_for_prefill", "_draft_extend_for_decode"),  # EAGLE, MTP, standalone
    ("draft", "forward_draft_extend", "forward_draft_extend_after_decode"),  # 0.5.9, no overlap
    ("_run_draft_block",),  # UNO, which drafts with the target's own runner
)
# Work that only some workers have. The DFlash family does the rest in the method that verifies.
_OTHER_METHODS = (
    "_draft_extend_plan_for_decode",
    "_append_target_hidden_to_draft_kv_by_loc",
    "_append_target_hidden_decode",
    "_propose_t1",
)
_METHODS = sorted({name for names in _COMPLETE_SETS for name in names}.union(_OTHER_METHODS))
# As these verify, a batch's lengths are those before the drafts. Others may give an upper bound.
LENGTHS_WITHOUT_DRAFTS = ("eagle", "eagle3", "standalone", "ngram", "frozen_kv_mtp")


def speculative_method(scheduler: Any) -> str | None:
    name = scheduler.spec_algorithm.name.lower()
    return None if name == "none" else name


def draft_methods(worker: Any) -> tuple[list[tuple[type, str]], bool]:
    """The methods to observe, and whether they are known to hold all of the draft's launches."""
    # The overlapping workers keep the draft's half in a worker of its own.
    classes = {type(worker), type(getattr(worker, "draft_worker", None) or worker)}
    found = [(cls, name) for cls in classes for name in _METHODS if hasattr(cls, name)]
    names = {name for _, name in found}
    return found, any(names.issuperset(complete) for complete in _COMPLETE_SETS)
