"""Asks one question, and judges the answer by itself."""

import math
import re
from typing import Annotated, Any

import msgspec

from gpuprobe.upgrade.accept.checks import why_degenerate, why_unexpected
from gpuprobe.upgrade.accept.client import UNFINISHED, Client, Endpoint, RequestError, Usage
from gpuprobe.upgrade.accept.questions import Question
from gpuprobe.upgrade.results.result import Answer, Outcome

_ALTERNATIVES = 5
_LEAST_LOGPROB = -9999.0  # as vLLM writes minus infinity


class _Token(msgspec.Struct):
    token: str | None = None
    logprob: float | None = None
    top_logprobs: "list[_Token] | None" = None


class _Logprobs(msgspec.Struct):
    tokens: list[str | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None
    content: list[_Token] | None = None  # a chat's, in place of those


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _Call(msgspec.Struct):
    function: _Function


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    message: _Message = msgspec.field(default_factory=_Message)
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Reply(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]
    usage: Usage | None = None


def unanswered(question: Question, verdict: Outcome, reason: str | None) -> Answer:
    greedy = question.temperature == 0
    return Answer(
        name=question.name, request=question.digest, verdict=verdict, reason=reason, greedy=greedy
    )


class Asker:
    def __init__(self, endpoint: Endpoint, model: str, random_weights: bool) -> None:
        self._endpoint, self._model, self._random_weights = endpoint, model, random_weights
        self.has_logprobs = True
        self.has_tokenizer = True
        self.missed: set[str] = set()  # the names of sound answers that lack what was expected

    async def ask(self, question: Question, reasoning_counts: bool = False) -> Answer:
        """Raises RequestError. `reasoning_counts`: as part of the answer's text."""
        reply = await self._reply(question)
        choice, answer = reply.choices[0], unanswered(question, "passed", None)
        calls = [call.function for call in choice.message.tool_calls or ()]
        reasoning = choice.message.reasoning or choice.message.reasoning_content or ""
        parts = [reasoning if reasoning_counts else "", choice.text, choice.message.content]
        parts += [f"{call.name}({call.arguments})" for call in calls]
        text = "\n".join(filter(None, parts))
        answer.text, answer.random_weights = self._kept(text), self._random_weights
        has_nan = self._keep_tokens(choice.logprobs or _Logprobs(), answer)
        was_cut = choice.finish_reason == "length"
        made = reply.usage.completion_tokens if reply.usage else None
        # An arbitrary run of token ids has no right continuation, and may well loop.
        is_arbitrary = isinstance(question.prompt, list) and question.body.get("ignore_eos")

        if choice.finish_reason in UNFINISHED:
            fault: str | None = (
                f"the server cut it short, with finish_reason {choice.finish_reason}"
            )
        elif has_nan:
            fault = "its log-probabilities are NaN"
        elif is_arbitrary and made is not None and made < question.max_tokens:
            fault = f"it has {made} of the {question.max_tokens} tokens that were asked for"
        elif self._random_weights or not self.has_tokenizer:
            cause = "the weights are random" if self._random_weights else "there is no tokenizer"
            answer.verdict, answer.reason = "unknown", f"it was answered, but {cause}"
            return answer
        elif reasoning and was_cut and not text.strip():
            fault = "it was still reasoning when it reached max_tokens; raise max_tokens"
        elif is_arbitrary or not (fault := why_degenerate(text, was_cut)):
            fault = why_unexpected(question, text, [call.arguments or "" for call in calls])
            self.missed |= {question.name} if fault else set()
        if fault:
            answer.verdict, answer.reason = "failed", self._kept(fault)
        return answer

    async def _reply(self, question: Question) -> _Reply:
        body = {"model": self._model} | question.request
        async with Client(self._endpoint) as client:
            if self.has_logprobs and question.temperature == 0:
                try:
                    return await client.ask(question.path, self._logprobs(question) | body, _Reply)
                except RequestError as error:
                    if not (error.status and re.search("log_?prob", str(error), re.IGNORECASE)):
                        raise
                    self.has_logprobs = False
            return await client.ask(question.path, body, _Reply)

    def _logprobs(self, question: Question) -> dict[str, Any]:
        if question.messages:
            return {"logprobs": True, "top_logprobs": _ALTERNATIVES}
        as_ids = {} if self.has_tokenizer else {"return_tokens_as_token_ids": True}
        return {"logprobs": _ALTERNATIVES} | as_ids

    def _kept(self, text: str) -> str:
        """JSON can hold half of a surrogate pair, which cannot be written out again."""
        return self._endpoint.without_key(text).encode(errors="replace").decode()

    def _keep_tokens(self, logprobs: _Logprobs, answer: Answer) -> bool:
        """Whether any has a NaN."""
        tokens, tops = logprobs.tokens or [], logprobs.top_logprobs or []
        if chat := logprobs.content:
            tokens = [entry.token for entry in chat]
            tops = [{t.token or "": t.logprob for t in entry.top_logprobs or ()} for entry in chat]
        whole = "".join(token or "" for token in tokens)
        if not whole or self._endpoint.without_key(whole) != whole:
            return False
        listed = [
            {self._kept(t): p for t, p in (top or {}).items() if p is not None} for top in tops
        ]
        has_nan = any(math.isnan(p) for top in listed for p in top.values())
        answer.tokens = [self._kept(token or "") for token in tokens]
        if len(listed) == len(tokens) and any(listed) and not has_nan:
            answer.alternatives = [
                {token: min(max(p, _LEAST_LOGPROB), -_LEAST_LOGPROB) for token, p in top.items()}
                for top in listed
            ]
        return has_nan
