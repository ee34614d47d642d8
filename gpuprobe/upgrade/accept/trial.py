"""Sends a server the questions and the workloads, and keeps what comes of them as it comes."""

import asyncio
import re
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from gpuprobe.analysis.setup import Setup
from gpuprobe.live.phase.stalls import Patience
from gpuprobe.live.recording.timing_now import listeners_of, living_workers
from gpuprobe.live.recording.timing_request import timing_requested
from gpuprobe.upgrade.accept.answers import Asker, unanswered
from gpuprobe.upgrade.accept.client import Client, Endpoint, Model, RequestError
from gpuprobe.upgrade.accept.interruption import Interruption
from gpuprobe.upgrade.accept.options import Options
from gpuprobe.upgrade.accept.passes import Pass, send_pass
from gpuprobe.upgrade.accept.questions import BUILT_IN, Question, in_token_ids
from gpuprobe.upgrade.accept.server import trouble_in
from gpuprobe.upgrade.accept.shapes import Ledger, Span
from gpuprobe.upgrade.accept.workloads import (
    SPARE_TOKENS,
    Limits,
    plan_loads,
    timing_load,
    token_prompts,
)
from gpuprobe.upgrade.results.result import Answer, Load
from gpuprobe.util.words import some_of

LONG_CONTEXT = "long-context"
_NO_TOKENIZER = re.compile("skip[-_]tokenizer[-_]init")
_NO_TEMPLATE = re.compile("chat[ _]template", re.IGNORECASE)
_RANDOM_WEIGHTS = re.compile(r"--load[-_]format[ =]dummy\b")

T = TypeVar("T")


class ServerLostError(Exception):
    """It has died, hangs or refuses us, so nothing more is sent."""


@dataclass
class Workload:
    load: Load
    warm_up: Pass | None = None
    repeats: list[Pass] = field(default_factory=list)
    measured: list[Span] = field(default_factory=list)
    timed: list[Span] = field(default_factory=list)
    failure: str | None = None


class Trial:
    _endpoint: Endpoint
    _model: str

    def __init__(
        self,
        options: Options,
        recording: Path | None,
        warm: bool,
        interruption: Interruption,
        tell: Callable[[str], None],
    ) -> None:
        self._options, self._recording, self._warm = options, recording, warm
        self._interruption, self._tell = interruption, tell
        self._ledger = Ledger(recording)
        self._plan(Limits(None, None, None))
        self.answers = {
            question.name: unanswered(question, "unknown", "it was not asked")
            for question in options.questions or BUILT_IN
        }
        if options.long_context:
            self.answers[LONG_CONTEXT] = Answer(
                name=LONG_CONTEXT, request="", verdict="unknown", reason="it was not asked"
            )

    def run(self, endpoint: Endpoint, setup: Setup) -> None:
        """Raises ServerLostError."""
        self._endpoint = endpoint
        model = self._choose_model()
        engine, self._model = setup.engine, model.id
        replicas = engine.data_parallel or 1
        vocabulary = (setup.settings or {}).get("vocab_size")
        limits = Limits(
            model.max_model_len, engine.max_requests, setup.kv_capacity_tokens, replicas, vocabulary
        )
        self._plan(limits)
        asker = Asker(endpoint, model.id, _has_random_weights(setup))
        self._tell("checking answers")
        if self._options.questions:
            for question in self._options.questions:
                self._ask(asker, question)
        else:
            self._ask_built_in(asker)
        if not asker.has_logprobs:
            self.caveats.append(
                "The server does not return log-probabilities, so a near tie between tokens "
                "cannot be told from a real difference."
            )
        for name, workload in self.workloads.items():
            self._run_workload(name, workload)
        if self._options.long_context:  # Last, since it is the likeliest to end the server.
            self._try_long_context(asker, limits)

    def _plan(self, limits: Limits) -> None:
        self._vocabulary = limits.vocabulary
        loads, self.caveats = plan_loads(self._options, limits)
        self.workloads = {name: Workload(load) for name, load in loads.items()}

    def _await(self, work: Coroutine[Any, Any, T]) -> T:
        result = asyncio.run(work)
        self._interruption.check()
        return result

    def _choose_model(self) -> Model:
        async def listed() -> list[Model]:
            async with Client(self._endpoint) as client:
                return await client.models()

        try:
            models = self._await(listed())
        except RequestError as error:
            raise ServerLostError(self._explained(error)[0]) from error
        wanted, by_id = self._options.model, {model.id: model for model in models}
        if not models or (wanted and wanted not in by_id):
            names = self._endpoint.quote(some_of(list(by_id))) or "none"
            raise ServerLostError(f"it does not serve {wanted or 'any model'}; it lists {names}")
        model = by_id[wanted] if wanted else models[0]
        base = by_id.get(model.parent or "", model)
        return Model(model.id, model.max_model_len or base.max_model_len)

    def _explained(self, error: RequestError) -> tuple[str, bool]:
        """With what has become of the server, and whether that is the end of it."""
        is_refusal = error.status is not None and error.status < 500
        if self._recording and not is_refusal:
            patience = Patience(self._options.request_timeout / 2)
            if status := trouble_in(self._recording, patience):
                summary = status.summary.rstrip(".")
                return f"{error}. The server has {status.phase}: {summary}", True
        return str(error), error.is_final

    def _ask(self, asker: Asker, question: Question, is_built_in: bool = False) -> Answer:
        is_lost = False
        try:
            answer = self._await(asker.ask(question, reasoning_counts=is_built_in))
        except RequestError as error:
            reason, is_lost = self._explained(error)
            answer = unanswered(question, "failed", reason)
        self.answers[question.name] = answer
        if is_lost:
            raise ServerLostError(answer.reason)
        return answer

    def _ask_built_in(self, asker: Asker) -> None:
        for question in BUILT_IN:
            answer = self._ask(asker, question, is_built_in=True)
            refusal = (answer.reason or "") if answer.text is None else ""
            if _NO_TOKENIZER.search(refusal):
                self.answers, asker.has_tokenizer = _without(self.answers, BUILT_IN), False
                self._ask(asker, in_token_ids("token-ids", 16, 8, self._vocabulary))
                return
            if question.messages and _NO_TEMPLATE.search(refusal):
                del self.answers[question.name]
                self.caveats.append("The server has no chat template, so chat was not checked.")
        # A broken model misses most of them. One miss may be a sound model's own way.
        if 2 * len(asker.missed) < len(BUILT_IN) - 1:
            for answer in map(self.answers.__getitem__, asker.missed):
                answer.verdict = "unknown"
                answer.reason = (
                    f"{answer.reason}, which may be normal for this model; give your own prompts "
                    "with --requests"
                )

    def _try_long_context(self, asker: Asker, limits: Limits) -> None:
        if not limits.context or not limits.longest or limits.longest <= 2 * SPARE_TOKENS:
            self.answers[LONG_CONTEXT].reason = "the server does not say how long its context is"
            return
        # The answer takes the places that SGLang allows to no prompt.
        length = limits.longest - 2 * SPARE_TOKENS
        self._tell(f"{LONG_CONTEXT}: {length:,} tokens")
        question = in_token_ids(LONG_CONTEXT, length, SPARE_TOKENS, self._vocabulary, self._warm)
        answer = self._ask(asker, question)
        if answer.text is not None and answer.verdict != "failed":
            answer.verdict = "passed"
            answer.reason = (
                f"a prompt of {length:,} tokens was served; the answer's content is not checked"
            )

    def _run_workload(self, name: str, workload: Workload) -> None:
        load, count = workload.load, self._options.repeats
        workload.warm_up = self._send(name, "warm-up", load, [])
        self._note_failure(workload, workload.warm_up, "the warm-up")
        for number in range(1, count + 1):
            if workload.failure:
                return
            workload.repeats.append(self._send(name, f"repeat {number}", load, workload.measured))
            self._note_failure(workload, workload.repeats[-1], f"repeat {number}")
        if self._recording and self._ledger.sees_launches and not workload.failure:
            short, most_steps = timing_load(name, load)
            listeners = listeners_of(living_workers(self._recording) or [])
            with timing_requested(self._recording, listeners, most_steps):
                timed = self._send(name, "timing kernels", short, workload.timed)
            self._note_failure(workload, timed, "the pass that times kernels")

    def _send(self, name: str, purpose: str, load: Load, spans: list[Span]) -> Pass:
        assert load.requests and load.input_tokens
        self._tell(f"{name}: {purpose}")
        seed = load.seed, name, purpose
        prompts = token_prompts(
            seed, load.requests, load.input_tokens, self._warm, self._vocabulary
        )
        with self._ledger.noting(spans):
            return self._await(send_pass(self._endpoint, self._model, load, prompts))

    def _note_failure(self, workload: Workload, sent: Pass, when: str) -> None:
        if sent.errors:
            reason, is_lost = self._explained(sent.errors[0])
            workload.failure = f"in {when}, {reason}"
            if is_lost or any(error.is_final for error in sent.errors):
                raise ServerLostError(reason)


def _without(answers: dict[str, Answer], questions: tuple[Question, ...]) -> dict[str, Answer]:
    names = {question.name for question in questions}
    return {name: answer for name, answer in answers.items() if name not in names}


def _has_random_weights(setup: Setup) -> bool:
    formats = [v for k, v in (setup.arguments or {}).items() if k.split(".")[-1] == "load_format"]
    return "dummy" in formats or bool(_RANDOM_WEIGHTS.search(" ".join(setup.command or ())))
