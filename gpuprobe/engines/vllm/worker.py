"""vLLM's workers: steps, graph decisions, identity and start-up phases, for both model runners."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import partial
from types import ModuleType
from typing import Any

from ..collective_marks import COLLECTIVE_MARKS, CollectiveMarks
from ..downgrades import downgrades_in_log
from ..marks import MARKS, Marks
from ..native import Recorder, recorder
from ..own_allreduce import OWN_ALLREDUCE, OwnAllreduce
from ..patching import CONTEXT, DRAFT, Call, Patcher, name_and_version, positions_of
from ..pauses import watch_pauses
from ..setup_facts import SETUP
from ..weights import WEIGHTS
from .batch import (
    PATH_OF_MODE,
    Batch,
    Captured,
    GraphLimits,
    context_tokens,
    is_warm_up,
    read_batch,
    read_limits,
    reason_for,
)
from .captures import CaptureHooks, captured_sizes, read_captured
from .collectives import mark_collectives, pipeline_sites, record_own_allreduce
from .config import observe_resolution, ranks_in_all, scheduling_facts
from .direct_steps import DirectSteps, can_be_called_directly
from .marks import find_sites
from .setup import record_worker_setup
from .weights import record_worker_weights

_DECISION = "the dispatcher's choice"
_CAUSES = "why the graph mode changed"
_V1_DECISION_METHOD = "_determine_batch_execution_and_padding"
_V2_INPUTS = "prepare_inputs"


def hook_worker(module: ModuleType) -> None:
    native = recorder()
    if native is not None:
        hooks = WorkerHooks(native)
        hooks.patcher.observe(module.Worker, "__init__", "steps", after=hooks.worker_created)


class WorkerHooks:
    """A process has one worker at a time. No reference to it is kept."""

    def __init__(self, native: Recorder) -> None:
        self.native = native
        self.patcher = Patcher(native, "vLLM")
        self.warming_up = True
        self.warm_up_is_marked = False
        self.undecided: Batch | None = None
        self.limits: GraphLimits | None = None
        self.captured: Captured | None = None
        self.direct_steps: DirectSteps | None = None
        self.marks = Marks(native, self.patcher)
        self.collectives = CollectiveMarks(native)
        self.own_allreduce = OwnAllreduce(native)
        self.captures = CaptureHooks(native, self.patcher)

    def worker_created(self, call: Call) -> None:
        # The concrete class: a subclass may override a method without calling up.
        cls = type(call.owner)
        self.native.expect_steps()
        observe, phase = self.patcher.observe_in_step, self.patcher.observe_phase
        phase(cls, "init_device", "init_device", then=self.device_ready)
        self.patcher.observe_around(
            cls, "init_device", OWN_ALLREDUCE, self.own_allreduce.being_made
        )
        phase(cls, "load_model", "load_model")
        phase(cls, "determine_available_memory", "profile_and_compile")
        phase(cls, "initialize_from_config", "kv_cache", then=self.mode_resolved)
        self.warm_up_is_marked = phase(
            cls, "compile_or_warm_up_model", "warm_up", self.warm_up_begins, self.warm_up_ends
        )
        self.warming_up = self.warm_up_is_marked
        # The mode is resolved in the second, and already in the first if that captures on trial.
        for method in "determine_available_memory", "initialize_from_config":
            self.patcher.observe_around(cls, method, _CAUSES, self.resolving)
        observe(
            cls, "execute_model", "steps", self.step_begins, self.forward_ends, "scheduler_output"
        )
        observe(cls, "sample_tokens", "the end of steps", after=self.step_ends)
        observe(cls, "execute_dummy_batch", "idle steps", self.idle_step_begins, self.step_ends)
        self.native.facts(engine=name_and_version("vllm"))
        self.patcher.attempt("the worker's rank", self.record_identity, call.owner)
        self.record_setup(call)
        if hasattr(cls, "extend_kv_cache"):
            self.patcher.observe(cls, "extend_kv_cache", SETUP, after=self.cache_extended)

    def record_setup(self, call: Call) -> None:
        self.patcher.attempt(SETUP, record_worker_setup, self.native, call.owner)

    def cache_extended(self, call: Call) -> None:
        record_worker_setup(self.native, call.owner, call.first_argument())

    def record_identity(self, worker: Any) -> None:
        parallel = worker.vllm_config.parallel_config
        replica = 0
        if parallel.distributed_executor_backend != "external_launcher":
            replica = getattr(parallel, "data_parallel_index", 0)
        self.collectives.rank = rank = worker.rank + replica * parallel.world_size
        # A replica of a dense model keeps its number, and is told that it is the only one.
        replicas = parallel.data_parallel_size if replica < parallel.data_parallel_size else None
        self.native.facts(
            rank=rank,
            world_size=max(ranks_in_all(parallel), (replica + 1) * parallel.world_size),
            group=rank // parallel.tensor_parallel_size,
            engine={
                "tensor_parallel": parallel.tensor_parallel_size,
                "pipeline_parallel": parallel.pipeline_parallel_size,
                "data_parallel": replicas,
                "enforce_eager": bool(worker.vllm_config.model_config.enforce_eager),
            },
        )

    def device_ready(self, call: Call) -> None:
        cls = type(call.owner.model_runner)
        is_v1 = hasattr(cls, _V1_DECISION_METHOD)
        observe = partial(self.patcher.observe_in_step, cls, what=_DECISION)
        if is_v1:
            observe(_V1_DECISION_METHOD, after=self.v1_decided, argument="use_cascade_attn")
        elif hasattr(cls, _V2_INPUTS) and "batch_desc" not in positions_of(cls.prepare_inputs):
            observe(_V2_INPUTS, after=self.v2_padded, argument="num_tokens_after_padding")
        else:
            observe(_V2_INPUTS, after=self.v2_decided, argument="batch_desc")
        self.native.facts(engine={"model_runner": "V1" if is_v1 else "V2"})
        if self.patcher.observe_phase(cls, "capture_model", "capture", then=self.capture_ends):
            self.native.facts(engine={"capture_finished": False, "captured_sizes": []})
        self.patcher.attempt(DRAFT, self.observe_drafter, call.owner)
        self.captures.observe(type(call.owner), cls)
        if self.marks.are_wanted:
            self.patcher.observe_around(cls, "capture_model", MARKS, self.marking)
        self.patcher.observe(cls, "capture_model", COLLECTIVE_MARKS, self.capture_begins)
        self.patcher.attempt(OWN_ALLREDUCE, record_own_allreduce, self.own_allreduce, call.owner)
        self.stop_direct_steps()
        if can_be_called_directly(cls):
            self.direct_steps = DirectSteps(
                self.patcher,
                cls,
                partial(self.step_begins, None),
                partial(self.step_ends, None, None, None),
            )

    def capture_begins(self, call: Call) -> None:
        if not call.argument("profile_only"):
            self.mark_collectives(call.owner)

    def mark_collectives(self, runner: Any) -> None:
        if self.marks.sees_launches:
            mark_collectives(self.collectives, self.marks, runner)

    def marking(self, call: Call) -> AbstractContextManager[None]:
        return self.marks.at(() if call.argument("profile_only") else find_sites(call.owner))

    def stop_direct_steps(self) -> None:
        direct, self.direct_steps = self.direct_steps, None
        if direct:
            direct.stop()

    def observe_drafter(self, worker: Any) -> None:
        config, runner = worker.vllm_config.speculative_config, worker.model_runner
        if config is None:
            return
        self.native.facts(engine={"speculative_method": str(config.method)})
        if hasattr(runner, "propose_draft_token_ids"):
            self.patcher.observe_draft(type(runner), "propose_draft_token_ids")
            # It runs alone where the draft has nothing to do, to keep pace with other replicas.
            if hasattr(getattr(runner, "drafter", None), "dummy_run"):
                self.patcher.observe_draft(type(runner.drafter), "dummy_run")
        elif runner.speculator is not None:  # Only the last pipeline stage has one.
            self.patcher.observe_draft(type(runner.speculator), "propose")

    def resolving(self, call: Call) -> AbstractContextManager[None]:
        observe_resolution(self.native, self.patcher, call.owner.vllm_config.compilation_config)
        return downgrades_in_log(self.native)

    def mode_resolved(self, call: Call) -> None:
        self.patcher.attempt("the scheduler's limits", self.record_limits, call.owner)
        self.patcher.attempt("the effective graph mode", self.record_mode, call.owner)
        self.patcher.attempt("the attention backend", self.record_backend, call.owner)

    def record_limits(self, worker: Any) -> None:
        self.native.facts(engine=scheduling_facts(worker.vllm_config))

    def record_mode(self, worker: Any) -> None:
        compilation = worker.vllm_config.compilation_config
        sizes = sorted(compilation.cudagraph_capture_sizes or [])
        self.native.facts(
            engine={"effective_mode": compilation.cudagraph_mode.name, "capture_sizes": sizes}
        )
        self.limits = read_limits(worker.vllm_config)
        # --enforce-eager turns compilation off too, and hides what would be possible without it.
        if not self.limits.enforce_eager:
            possible = "PIECEWISE" in self.limits.mode or compilation.mode.name == "VLLM_COMPILE"
            self.native.facts(engine={"piecewise_possible": possible})

    def record_backend(self, worker: Any) -> None:
        layers = worker.model_runner.attn_groups
        names = sorted({group.backend.get_name() for groups in layers for group in groups})
        self.native.facts(engine={"attention_backend": ", ".join(names) or None})

    def capture_ends(self, call: Call) -> None:
        runner = call.owner
        # A trial capture, to measure memory, is thrown away. With graphs off there is none.
        if call.argument("profile_only") or runner.compilation_config.cudagraph_mode.name == "NONE":
            return
        self.native.facts(engine={"capture_finished": True, "captured_sizes": None})
        if sizes := self.patcher.attempt("the captured sizes", captured_sizes, runner):
            self.native.facts(engine=sizes)
            self.captured = self.patcher.attempt("the captured sizes", read_captured, runner)

    def warm_up_begins(self, call: Call) -> None:
        # V2 sends made-up requests through execute_model.
        self.warming_up = True

    def warm_up_ends(self, call: Call) -> None:
        self.warming_up = False
        self.mode_resolved(call)
        self.record_setup(call)
        self.patcher.attempt(WEIGHTS, record_worker_weights, self.native, call.owner)
        attempt, runner = self.patcher.attempt, call.owner.model_runner
        attempt(COLLECTIVE_MARKS, self.mark_collectives, runner)
        if self.marks.are_wanted:
            self.marks.in_windows = [
                *(attempt(MARKS, find_sites, runner) or ()),
                *(attempt(COLLECTIVE_MARKS, pipeline_sites, self.collectives, call.owner) or ()),
            ]
        self.patcher.attempt("pauses", watch_pauses, self.native, self.patcher)

    def step_begins(self, worker: Any, output: Any) -> None:
        """`worker` is None for a step that went straight to the runner."""
        self.undecided = None
        if self.warming_up or (not self.warm_up_is_marked and is_warm_up(output)):
            return
        if self.direct_steps and worker is not None:
            self.stop_direct_steps()  # This executor's steps come through the worker.
        try:
            batch = read_batch(output)
        except Exception as error:
            self.patcher.failed("the kind of steps", error)
            batch = Batch()
        timed = self.native.begin_step(
            batch.kind, batch.requests, batch.tokens, batch.request_waiting
        )
        if timed is not self.marks.window_is_open:
            self.marks.switch_window()
        self.undecided = batch
        try:
            self.native.set_context(context_tokens(output))
        except Exception as error:
            self.patcher.failed(CONTEXT, error)

    def idle_step_begins(self, worker: Any, _: None) -> None:
        self.undecided = None
        if self.warming_up:
            return
        if self.native.begin_step("dummy", 0, 0) is not self.marks.window_is_open:
            self.marks.switch_window()

    def forward_ends(self, worker: Any, output: Any, result: Any) -> None:
        # None means that sample_tokens follows, and its launches belong to this step.
        if result is not None:
            self.step_ends(worker, None, result)

    def step_ends(self, worker: Any, _: None, result: Any) -> None:
        self.undecided = None
        self.native.end_step()

    def v1_decided(self, runner: Any, cascade: Any, result: Any) -> None:
        if self.undecided is None:
            return
        mode, descriptor = result[:2]
        if getattr(runner, "calculate_kv_scales", False):
            # 0.16 overrules its dispatcher for this one step.
            self.undecided = None
            self.native.decide_step("eager", descriptor.num_tokens, "kv-scales")
            return
        self.decide(mode._name_, descriptor.num_tokens, bool(cascade))

    def v2_decided(self, runner: Any, descriptor: Any, inputs: Any) -> None:
        if self.undecided is not None:
            # Adaptive verification runs fewer drafts than were scheduled.
            tokens = getattr(inputs, "num_tokens", None)
            # An enum's `name` is a slow property.
            self.decide(descriptor.cg_mode._name_, inputs.num_tokens_after_padding, False, tokens)

    def v2_padded(self, runner: Any, padded_tokens: Any, inputs: Any) -> None:
        if self.undecided is not None:
            self.patcher.missing(_DECISION, "this version's V2 runner does not pass it on")
            self.native.decide_step(None, padded_tokens, None)

    def decide(
        self, choice: str, padded_tokens: int, cascade: bool, tokens: int | None = None
    ) -> None:
        # Only the first decision is the model's own; a drafter may ask again.
        batch, self.undecided = self.undecided or Batch(), None
        if tokens == batch.tokens or batch.tokens is None:
            tokens = None
        elif tokens is not None and choice != "FULL":
            batch = batch._replace(tokens=tokens)
        reason = self.limits and reason_for(choice, batch, self.limits, cascade, self.captured)
        self.native.decide_step(PATH_OF_MODE[choice], padded_tokens, reason, tokens)
