"""What vLLM captures each graph for: which size, and whether for the draft model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from ..captures import CAPTURES, PROGRESS, Progress, capturing
from ..native import Recorder
from ..patching import Around, Call, Method, Patcher, positions_of, replaced
from .batch import ANY_WIDTH, Captured

_FACTORY = "create_forward_fn"


def _graphs_by_mode(runner: Any) -> Any:
    if hasattr(runner, "cudagraph_dispatcher"):
        return runner.cudagraph_dispatcher.cudagraph_keys
    return runner.cudagraph_manager._capture_descs


def captured_sizes(runner: Any) -> dict[str, list[int]]:
    by_mode = _graphs_by_mode(runner)
    sizes = {mode.name: {graph.num_tokens for graph in graphs} for mode, graphs in by_mode.items()}
    return {
        "captured_sizes": sorted(set().union(*sizes.values())),
        "full_graph_sizes": sorted(sizes.get("FULL", ())),
    }


def read_captured(runner: Any) -> Captured:
    by_mode = {mode.name: graphs for mode, graphs in _graphs_by_mode(runner).items()}
    full: dict[int, int] = {}
    for graph in by_mode.get("FULL", ()):
        width = _width_of(graph)
        full[width] = max(full.get(width, 0), graph.num_tokens)
    return Captured(
        full=full,
        piecewise=max((graph.num_tokens for graph in by_mode.get("PIECEWISE", ())), default=0),
        uneven_drafts=any(getattr(g, "max_query_len", None) for g in by_mode.get("FULL", ())),
    )


def _width_of(graph: Any) -> int:
    """The tokens that each request must have. V1 and V2 describe a graph differently."""
    if getattr(graph, "uniform", False):
        return graph.num_tokens // graph.num_reqs
    return getattr(graph, "uniform_token_count", None) or ANY_WIDTH


class CaptureHooks:
    """Idle steps run some of the same methods, so those are observed only during a capture."""

    def __init__(self, native: Recorder, patcher: Patcher) -> None:
        self.native, self.patcher = native, patcher
        self.progress = Progress(native)

    def observe(self, worker: type, runner: type) -> None:
        self.patcher.observe_around(worker, "determine_available_memory", CAPTURES, self.trial)
        self.patcher.observe_around(runner, "capture_model", CAPTURES, self.whole_capture)

    def trial(self, call: Call) -> AbstractContextManager[None]:
        return capturing(self.native, discarded=True)

    @contextmanager
    def whole_capture(self, call: Call) -> Iterator[None]:
        runner = call.owner
        if call.argument("profile_only"):
            yield
            return
        self.progress = Progress(self.native)
        with ExitStack() as stack:

            def observe(owner: Any, name: str, around: Around) -> None:
                observed = self.patcher.within(getattr(type(owner), name), CAPTURES, around)
                stack.enter_context(replaced(type(owner), name, observed))

            if hasattr(runner, "cudagraph_dispatcher"):
                self.patcher.attempt(PROGRESS, self.plan, runner)
                observe(runner, "_dummy_run", self.v1_run)
                if hasattr(getattr(runner, "drafter", None), "dummy_run"):
                    observe(runner.drafter, "dummy_run", self.draft)
            else:
                if (speculator := runner.speculator) is not None:
                    name = "capture" if hasattr(speculator, "capture") else "capture_model"
                    observe(speculator, name, self.draft)
                # The draft's managers share this base class. 0.16's has no such method.
                for cls in type(runner.cudagraph_manager).__mro__:
                    if "capture" in vars(cls) and _FACTORY in positions_of(vars(cls)["capture"]):
                        self.patcher.attempt(PROGRESS, self.plan, runner)
                        loop = self.v2_loop(cls, runner.cudagraph_manager)
                        stack.enter_context(replaced(cls, "capture", loop))
            with capturing(self.native, draft=False):
                yield

    def plan(self, runner: Any) -> None:
        self.progress.plan("target", sum(map(len, _graphs_by_mode(runner).values())))

    def draft(self, call: Call) -> AbstractContextManager[None]:
        return capturing(self.native, draft=True)

    def v1_run(self, call: Call) -> AbstractContextManager[None]:
        mode = call.argument("cudagraph_runtime_mode")
        if mode is None or mode.name == "NONE":
            return nullcontext()
        return self.size(call.argument("num_tokens"), mode)

    @contextmanager
    def size(self, tokens: int, mode: Any, of_target: bool = True) -> Iterator[None]:
        with (
            self.progress.turn(object()) if of_target else nullcontext(),
            capturing(self.native, tokens=int(tokens), piecewise=mode.name == "PIECEWISE"),
        ):
            yield

    def v2_loop(self, cls: type, targets_manager: Any) -> Method:
        """Its loop shows each size only to the factory that it is given, just before capturing."""
        original = vars(cls)["capture"]
        position = positions_of(original)[_FACTORY]

        def capture(*args: Any, **kwargs: Any) -> Any:
            create: Any = args[position] if position < len(args) else kwargs.get(_FACTORY)
            current = ExitStack()
            sizes: list[Any] = []

            def begin(graph: Any) -> None:
                if sizes[-1:] != [graph]:  # It is asked again after the warm-up.
                    sizes.append(graph)
                    current.close()
                    of_target = args[0] is targets_manager
                    current.enter_context(self.size(graph.num_tokens, graph.cg_mode, of_target))

            def observed_create(*given: Any, **named: Any) -> Any:
                self.patcher.attempt(CAPTURES, lambda: begin(given[0]))
                return create(*given, **named)

            if position < len(args):
                args = (*args[:position], observed_create, *args[position + 1 :])
            elif create is not None:
                kwargs[_FACTORY] = observed_create
            try:
                return original(*args, **kwargs)
            finally:
                self.patcher.attempt(CAPTURES, current.close)

        return capture
