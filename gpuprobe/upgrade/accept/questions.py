"""What a server is asked: the built-in prompts, or the user's from a JSON Lines file."""

import hashlib
import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from gpuprobe.upgrade.accept.client import CHAT, COMPLETIONS
from gpuprobe.upgrade.accept.workloads import token_prompts
from gpuprobe.util.errors import InputError
from gpuprobe.util.files import read_text

_Text = Annotated[str, msgspec.Meta(min_length=1)]
_NOT_EMPTY = msgspec.Meta(min_length=1)
_OURS_TO_SET = ("prompt", "messages", "max_tokens", "temperature", "stream", "stream_options", "n")
_REMEDY = (
    'write one object per line, such as {"prompt": "2 + 2 =", "contains": "4"}, with the fields '
    "name, prompt or messages, max_tokens, temperature, contains, matches, parses_as and body"
)


# A misspelt check must not be taken for a field of the request, and never be made.
class Question(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    name: str = ""
    prompt: _Text | Annotated[list[int], _NOT_EMPTY] | None = None
    messages: Annotated[list[dict[str, Any]], _NOT_EMPTY] | None = None
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] = 256
    temperature: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    body: dict[str, Any] = {}  # more fields of the request
    contains: _Text | list[_Text] = []
    matches: _Text | None = None
    parses_as: Literal["json", "number", "tool_call"] | None = None

    def __post_init__(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("it needs either `prompt` or `messages`")
        if taken := [name for name in _OURS_TO_SET if name in self.body]:
            raise ValueError(f"`{taken[0]}` cannot be set in `body`")
        try:
            re.compile(self.matches or "")
        except (re.error, OverflowError) as error:
            raise ValueError(f"`matches` is not a regular expression: {error}") from error

    @property
    def path(self) -> str:
        return CHAT if self.messages else COMPLETIONS

    @property
    def request(self) -> dict[str, Any]:
        asked = {"messages": self.messages} if self.messages else {"prompt": self.prompt}
        return asked | {"max_tokens": self.max_tokens, "temperature": self.temperature} | self.body

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.request, sort_keys=True).encode()).hexdigest()[:16]


def _continuation(name: str, prompt: str, expected: str) -> Question:
    return Question(name=name, prompt=prompt, contains=expected, max_tokens=24)


# Patterns that a base model of 135 million parameters can continue. Changing one changes its
# digest, and so ends its comparison with every baseline that users have kept.
BUILT_IN = (
    _continuation("counting", "1, 2, 3, 4, 5, 6, 7, 8,", "9, 10"),
    _continuation("months", "January, February, March, April, May,", "June"),
    _continuation(
        "capitals",
        "The capital of Italy is Rome. The capital of Spain is Madrid. The capital of France is",
        "Paris",
    ),
    _continuation(
        "recall",
        "The ship in the harbour is called Marigold. It carries timber, salt and wool, and it "
        "sails north when the ice has gone. The ship in the harbour is called",
        "Marigold",
    ),
    Question(
        name="chat",
        messages=[{"role": "user", "content": "What is the capital of France?"}],
        matches="Paris|France",  # A reasoning model may still be restating the question.
        max_tokens=48,
    ),
)


def in_token_ids(
    name: str, length: int, max_tokens: int, vocabulary: int | None, salted: bool = False
) -> Question:
    prompt = token_prompts(name, 1, length, salted, vocabulary)[0]
    return Question(name=name, prompt=prompt, max_tokens=max_tokens, body={"ignore_eos": True})


def read_questions(path: Path) -> tuple[Question, ...]:
    questions: dict[str, Question] = {}
    # As bytes, since a prompt may hold characters at which `str` would end a line.
    for number, line in enumerate(read_text(path, "strict").encode().splitlines(), 1):
        if not line.strip():
            continue
        try:
            question = msgspec.json.decode(line, type=Question)
            json.loads(line, object_pairs_hook=_refuse_repeats)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise InputError(path, f"line {number}: {error}", _REMEDY) from None
        question.name = question.name or f"line {number}"
        if questions.setdefault(question.name, question) is not question:
            raise InputError(path, f"line {number}: an earlier line has the same name", "rename it")
    if not questions:
        raise InputError(path, "it holds no request", _REMEDY)
    return tuple(questions.values())


def _refuse_repeats(fields: list[tuple[str, Any]]) -> None:
    seen = set()
    for name, _ in fields:
        if name in seen:
            raise ValueError(f"`{name}` is given twice")
        seen.add(name)
