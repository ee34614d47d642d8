"""The hooks that run in each of SGLang's steps."""

from __future__ import annotations

from typing import Any

from ..marks import Marks
from ..native import Recorder
from ..patching import CONTEXT, DRAFT, Patcher
from .batch import UNKNOWN_BATCH, Waiting, read_batch
from .config import DISABLED, Backends
from .draft import draft_methods
from .graphs import (
    DECODE_MODES,
    PATH_OF_BACKEND,
    Shape,
    decode_graphs,
    name_in,
    padded_decode_tokens,
    padded_prefill_tokens,
    prefill_graphs,
    tokens_in,
    why_no_decode_graph,
    why_no_prefill_graph,
)

DECISION = "the graph decision"
_PADDING = "padded tokens"
_REASON = "the reason for the graph decision"
_LATE_SAMPLER = "launch_batch_sample_if_needed"


class StepHooks:
    """Holds numbers and names, and never an object of the engine's."""

    def __init__(self, native: Recorder, patcher: Patcher) -> None:
        self.native, self.patcher = native, patcher
        self.speculative = True  # Until known, a decode step's tokens are not assumed.
        self.lengths_leave_drafts_out = False
        self.requested: Backends | None = None
        self.effective: Backends | None = None
        self.marks = Marks(native, patcher)
        self.waiting = Waiting()
        self.sampler_pending = False
        self.kind: str | None = None  # of the open step
        self.shape: Shape | None = None  # of the target's forward, while it runs
        self.replayed: tuple[str, int | None] | None = None  # its phase and padded tokens

    def observe_scheduler(self, cls: type) -> None:
        self.patcher.observe_in_step(
            cls, "run_batch", "steps", self.step_begins, self.batch_launched, "batch"
        )

    def observe_runner(self, runner: Any) -> None:
        observe = self.patcher.observe_in_step
        observe(
            type(runner),
            "forward",
            DECISION,
            self.forward_begins,
            self.forward_ends,
            "forward_batch",
        )
        for graphs, replayed in (
            (decode_graphs(runner), self.decode_replayed),
            (prefill_graphs(runner), self.prefill_replayed),
        ):
            if graphs is not None:
                method = name_in(graphs, "execute", "replay")
                observe(type(graphs), method, DECISION, after=replayed)

    def observe_draft(self, worker: Any) -> None:
        methods, complete = draft_methods(worker)
        for cls, name in methods:
            self.patcher.observe_draft(cls, name)
        if not complete:
            self.patcher.missing(
                f"all of {DRAFT}",
                f"{type(worker).__name__} may launch some outside the draft's forward passes, "
                "and those count as the target's",
            )

    def step_begins(self, scheduler: Any, batch: Any) -> None:
        self.shape, self.sampler_pending = None, False
        # Not through `attempt`, which costs as much as the reading does.
        try:
            kind, requests, tokens = read_batch(batch, self.speculative)
        except Exception as error:
            self.patcher.failed("the kind of steps", error)
            kind, requests, tokens = UNKNOWN_BATCH
        if kind is None:
            return
        try:
            waiting = self.waiting.before(kind, scheduler)
        except Exception as error:
            self.patcher.failed("whether a request was waiting", error)
            waiting = None
        if self.native.begin_step(kind, requests, tokens, waiting) is not self.marks.window_is_open:
            self.marks.switch_window()
        self.kind = kind

    def batch_launched(self, scheduler: Any, batch: Any, result: Any) -> None:
        # With a grammar the sampler runs later, and its launches belong to this step.
        # It is observed only once that happens, because every turn of the event loop calls it.
        if getattr(result, "delay_sample_func", None) is not None and self.patcher.observe_in_step(
            type(scheduler), _LATE_SAMPLER, "the end of steps", after=self.sampled
        ):
            self.sampler_pending = True
        else:
            self.kind = None
            self.native.end_step()

    def sampled(self, *_: Any) -> None:
        if self.sampler_pending:
            self.kind, self.sampler_pending = None, False
            self.native.end_step()

    def forward_begins(self, runner: Any, batch: Any) -> None:
        self.shape = self.replayed = None
        if self.patcher.open_drafts:
            return
        if runner.is_draft_worker:
            self.native.begin_draft()
        elif self.kind:
            self.shape = batch.forward_mode._name_, batch.batch_size, tokens_in(batch)
            try:
                self.record_context(batch.seq_lens_sum, self.shape)
            except Exception as error:
                self.patcher.failed(CONTEXT, error)

    def record_context(self, lengths: int | None, shape: Shape) -> None:
        """`lengths` is None where only the GPU knows how many drafts were accepted."""
        if type(lengths) is not int or self.kind == "dummy":
            return
        if shape[0] != "TARGET_VERIFY":
            self.native.set_context(lengths)
        elif self.lengths_leave_drafts_out:
            self.native.set_context(lengths + shape[2])

    def decode_replayed(self, graphs: Any, _: None, result: Any) -> None:
        if self.shape:
            try:
                self.replayed = "decode", padded_decode_tokens(graphs)
            except Exception as error:
                self.patcher.failed(_PADDING, error)
                self.replayed = "decode", None

    def prefill_replayed(self, graphs: Any, _: None, result: Any) -> None:
        if self.shape:
            self.replayed = "prefill", self.patcher.attempt(_PADDING, padded_prefill_tokens, graphs)

    def forward_ends(self, runner: Any, batch: Any, result: Any) -> None:
        shape, self.shape = self.shape, None
        if not shape:
            if not self.patcher.open_drafts and runner.is_draft_worker:
                self.native.end_draft()
            return
        path = padded = reason = None
        if self.replayed:
            phase, padded = self.replayed
            path = PATH_OF_BACKEND[getattr(self.effective, phase)] if self.effective else None
            if phase == "prefill" and (shape[0] in DECODE_MODES or self.kind == "decode"):
                reason = self.patcher.attempt(_REASON, self.why_no_graph, runner, batch, shape)
            elif path:
                reason = "graph-matches" if path == "full" else "piecewise-mode"
        elif result.can_run_graph:
            self.patcher.missing(DECISION, "a graph was replayed by an unknown runner")
        else:
            path, padded = "eager", tokens_in(batch)
            reason = self.patcher.attempt(_REASON, self.why_no_graph, runner, batch, shape)
        tokens = 0 if self.kind == "dummy" else shape[2]
        if tokens and (ragged := getattr(batch.spec_info, "ragged_verify_layout", None)):
            # Its inputs come padded, and the true count may be known only on the GPU.
            tokens = ragged.total_verify_tokens
        self.native.decide_step(path, padded, reason, tokens)

    def why_no_graph(self, runner: Any, batch: Any, shape: Shape) -> str | None:
        for_decode = decode_graphs(runner)
        if shape[0] in DECODE_MODES or self.kind == "decode":
            if for_decode is not None:
                # Only a peer's prefill gives a decode step another mode.
                recast = None if shape[0] in DECODE_MODES else "data-parallel"
                return why_no_decode_graph(for_decode, batch, shape) or recast
        elif (for_prefill := prefill_graphs(runner)) is not None:
            return why_no_prefill_graph(for_prefill, batch, shape)
        elif for_decode is not None:
            return "not-uniform-decode"
        elif self.requested and self.requested.prefill != DISABLED:
            return "graphs-off"
        by_flag = self.requested is not None and self.requested.decode == DISABLED
        return "enforce-eager" if by_flag else "graphs-off"
