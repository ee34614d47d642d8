"""SGLang's schedulers, one to a GPU: identity, start-up phases and what was captured."""

from __future__ import annotations

import time
from functools import cache
from types import ModuleType
from typing import Any

from ..captures import CAPTURES, Progress
from ..collective_marks import COLLECTIVE_MARKS, CollectiveMarks
from ..downgrades import downgrades_in_log
from ..marks import MARKS
from ..native import Recorder, recorder
from ..own_allreduce import OWN_ALLREDUCE, OwnAllreduce
from ..patching import DRAFT, Call, Patcher, name_and_version
from ..pauses import watch_pauses
from ..setup_facts import SETUP
from ..weights import WEIGHTS
from .captures import observe_captures
from .collectives import mark_collectives, pipeline_sites, record_own_allreduce
from .config import (
    CAUSES,
    DISABLED,
    Backends,
    read_place,
    requested_backends,
    resolved_graphs,
    scheduling_facts,
)
from .draft import LENGTHS_WITHOUT_DRAFTS, speculative_method
from .graphs import decode_graphs, name_in, prefill_graphs, tokens_per_request
from .marks import sites_for_windows
from .setup import record_scheduler_setup
from .steps import DECISION, StepHooks
from .weights import record_runner_weights


@cache
def _hooks() -> SchedulerHooks | None:
    native = recorder()
    return None if native is None else SchedulerHooks(native)


def hook_scheduler(module: ModuleType) -> None:
    if hooks := _hooks():
        hooks.patcher.attempt("steps", hooks.observe_scheduler, module)


def hook_runner(module: ModuleType) -> None:
    if hooks := _hooks():
        hooks.patcher.attempt("start-up phases", hooks.observe_runner, module)


class SchedulerHooks:
    """A process has one scheduler. No reference to it is kept."""

    def __init__(self, native: Recorder) -> None:
        self.native = native
        self.patcher = Patcher(native, "SGLang")
        self.steps = StepHooks(native, self.patcher)
        self.progress = Progress(native)
        self.collectives = CollectiveMarks(native)
        self.own_allreduce = OwnAllreduce(native)
        self.runner_observed = False
        self.ready = False
        self.device_phase: tuple[int, int] | None = None  # its start, on both clocks

    def observe_scheduler(self, module: ModuleType) -> None:
        self.patcher.observe(module.Scheduler, "__init__", "steps", self.starts, self.started)
        self.patcher.observe_around(
            module.Scheduler, "__init__", CAUSES, lambda call: downgrades_in_log(self.native)
        )
        self.patcher.observe_around(
            module.Scheduler, "__init__", OWN_ALLREDUCE, self.own_allreduce.being_made
        )

    def observe_runner(self, module: ModuleType) -> None:
        cls, phase = module.ModelRunner, self.patcher.observe_phase
        self.runner_observed = phase(cls, "load_model", "load_model", first=self.loading)
        phase(cls, name_in(cls, "alloc_memory_pool", "init_memory_pool"), "kv_cache")
        if hasattr(cls, "init_device_graphs"):
            phase(cls, "init_device_graphs", "capture")
            phase(cls, "init_piecewise_cuda_graphs", "capture")
        else:
            self.patcher.observe(
                cls, "init_decode_cuda_graph", "later captures", after=self.captured_again
            )

    def starts(self, call: Call) -> None:
        cls, attempt = type(call.owner), self.patcher.attempt
        self.native.expect_steps()
        self.native.facts(engine=name_and_version("sglang"))
        attempt("the scheduler's rank", self.record_place, call)
        attempt("the requested graph mode", self.record_request, call.argument("server_args"))
        attempt(
            SETUP, record_scheduler_setup, self.native, call.owner, call.argument("server_args")
        )
        # Setting up the device is no one method, so the phase lasts until the weights load.
        steady_start = time.monotonic_ns()
        self.device_phase = steady_start + self.native.clock_lead, steady_start
        self.native.facts(phase={"name": "init_device", "start_ns": self.device_phase[0]})
        if call.argument("tp_rank") is None:
            # Unlike the runner's own method, this one holds the draft's captures too.
            self.patcher.observe_phase(cls, "init_all_cuda_graphs", "capture", self.find_runners)
        if self.patcher.observe(cls, "init_model_worker", "the capture", after=self.captured):
            self.native.facts(engine={"capture_finished": False, "captured_sizes": []})

    def record_place(self, call: Call) -> None:
        facts = read_place(call).facts()
        self.native.facts(**facts)
        self.collectives.rank = facts["rank"]

    def doubt_unmarked_groups(self, call: Call) -> None:
        place = read_place(call)
        if 1 < place.attention_groups < place.tp_size and not self.collectives.has("attention_tp"):
            self.native.problem(
                "SGLang's data-parallel attention may run some allreduces within an attention "
                "group. Their groups are not recorded, so they are not split into transfer and "
                "waiting."
            )

    def record_request(self, server_args: Any) -> None:
        self.steps.requested = requested = requested_backends(server_args)
        self.native.facts(
            engine={"requested_mode": str(requested), "enforce_eager": requested.decode == DISABLED}
        )

    def loading(self, call: Call) -> None:
        self.device_ready(call)
        self.find_runners(call)

    def mark_collectives(self, call: Call) -> None:
        """Before each capture and before serving, since SGLang imports some libraries late."""
        if self.steps.marks.sees_launches:
            mark_collectives(self.collectives, self.steps.marks)

    def find_runners(self, call: Call) -> None:
        hooks = self.native, self.patcher, self.progress, self.steps.marks, self.mark_collectives
        self.patcher.attempt(CAPTURES, observe_captures, *hooks)

    def device_ready(self, call: Call) -> None:
        if self.device_phase:
            (start, steady_start), self.device_phase = self.device_phase, None
            duration = time.monotonic_ns() - steady_start
            phase = {"name": "init_device", "start_ns": start, "duration_ns": duration}
            self.native.facts(phase=phase)

    def captured(self, call: Call) -> None:
        # Whatever fails below, start-up is past the capture.
        self.native.facts(engine={"capture_finished": None, "captured_sizes": None})
        self.record_graphs(call.owner.tp_worker.model_runner)

    def captured_again(self, call: Call) -> None:
        # A prefill server that becomes a decode server captures only then.
        if self.ready and not call.owner.is_draft_worker:
            self.record_graphs(call.owner)
            self.steps.observe_runner(call.owner)

    def record_graphs(self, runner: Any) -> None:
        for_decode, for_prefill = decode_graphs(runner), prefill_graphs(runner)
        finished = for_decode is not None or for_prefill is not None
        self.native.facts(engine={"capture_finished": finished})
        self.patcher.attempt("the effective graph mode", self.record_mode, runner)
        self.patcher.attempt("the captured sizes", self.record_sizes, runner)

    def record_mode(self, runner: Any) -> None:
        resolved, _ = resolved_graphs(runner.server_args)
        self.steps.effective = effective = Backends(
            DISABLED if decode_graphs(runner) is None else resolved.decode,
            DISABLED if prefill_graphs(runner) is None else resolved.prefill,
        )
        self.native.facts(engine={"effective_mode": str(effective)})

    def record_sizes(self, runner: Any) -> None:
        graphs = decode_graphs(runner)
        if graphs is None:
            self.native.facts(engine={"capture_sizes": [], "captured_sizes": []})
            return
        width = tokens_per_request(graphs)
        sizes = sorted(n * width for n in graphs.capture_bs)
        # With graphs, their width is the surest count: a diffusion model's is its block.
        self.native.facts(engine={"captured_sizes": sizes, "tokens_per_request": width})
        if self.steps.effective:
            whole = self.steps.effective.decode == "full"
            self.native.facts(engine={"full_graph_sizes": sizes if whole else []})
        _, planned = resolved_graphs(runner.server_args)
        self.native.facts(engine={"capture_sizes": sorted(n * width for n in planned)})

    def started(self, call: Call) -> None:
        scheduler, attempt = call.owner, self.patcher.attempt
        self.ready = True
        self.steps.observe_scheduler(type(scheduler))
        attempt(DECISION, lambda: self.steps.observe_runner(scheduler.tp_worker.model_runner))
        attempt(DRAFT, self.record_speculation, scheduler)
        attempt("the attention backend", self.record_backend, scheduler)
        attempt("the scheduler's limits", self.record_limits, scheduler)
        attempt(CAUSES, self.record_silent_downgrades, scheduler)
        attempt(SETUP, record_scheduler_setup, self.native, scheduler, call.argument("server_args"))
        attempt(WEIGHTS, self.record_weights, call)
        attempt(MARKS, self.prepare_marks, scheduler)
        attempt(COLLECTIVE_MARKS, self.mark_collectives, call)
        attempt(COLLECTIVE_MARKS, self.prepare_pipeline_marks)
        attempt("the scheduler's rank", self.doubt_unmarked_groups, call)
        attempt(OWN_ALLREDUCE, record_own_allreduce, self.own_allreduce, scheduler)
        attempt("pauses", watch_pauses, self.native, self.patcher)
        if not self.runner_observed:
            self.patcher.missing("start-up phases", "ModelRunner.load_model was not found")
            self.device_ready(call)

    def prepare_marks(self, scheduler: Any) -> None:
        marks, effective = self.steps.marks, self.steps.effective
        if marks.are_wanted and effective:
            runner = scheduler.tp_worker.model_runner
            marks.in_windows = sites_for_windows(runner, effective.prefill)

    def prepare_pipeline_marks(self) -> None:
        if (marks := self.steps.marks).are_wanted:
            marks.in_windows = [*marks.in_windows, *pipeline_sites(self.collectives)]

    def record_weights(self, call: Call) -> None:
        place = read_place(call)
        runner = call.owner.tp_worker.model_runner
        record_runner_weights(self.native, runner, place.pp_rank == place.pp_size - 1)

    def record_limits(self, scheduler: Any) -> None:
        facts = scheduling_facts(scheduler)
        if decode_graphs(scheduler.tp_worker.model_runner) is not None:
            del facts["tokens_per_request"]
        self.native.facts(engine=facts)

    def record_silent_downgrades(self, scheduler: Any) -> None:
        """Those that SGLang does not log."""
        requested, effective = self.steps.requested, self.steps.effective
        if requested is None or effective is None:
            return
        role, device = scheduler.disaggregation_mode.value, scheduler.tp_worker.model_runner.device
        for phase, other in ("decode", "prefill"), ("prefill", "decode"):
            if getattr(requested, phase) != DISABLED == getattr(effective, phase):
                off = {"mode": f"{phase}={DISABLED}"}
                if role == other:
                    self.native.facts(downgrade=off | {"cause": f"{role}-server"})
                elif device == "cpu":
                    self.native.facts(downgrade=off | {"cause": "platform", "subject": device})

    def record_speculation(self, scheduler: Any) -> None:
        method = speculative_method(scheduler)
        self.native.facts(engine={"speculative_method": method})
        self.steps.speculative = method is not None
        self.steps.lengths_leave_drafts_out = method in LENGTHS_WITHOUT_DRAFTS
        # N-grams need no model, and only a pipeline's last stage drafts.
        if method not in (None, "ngram") and scheduler.draft_worker is not None:
            self.steps.observe_draft(scheduler.draft_worker)

    def record_backend(self, scheduler: Any) -> None:
        runner = scheduler.tp_worker.model_runner
        names = {runner.prefill_attention_backend_str, runner.decode_attention_backend_str}
        self.native.facts(engine={"attention_backend": ", ".join(sorted(names))})
