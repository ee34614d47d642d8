"""What may be wrong with the text of an answer."""

import json
import re
from collections.abc import Sequence

from gpuprobe.upgrade.accept.questions import Question

_LONGEST_LOOP = 200  # characters
_FEWEST_LOOPS = 12
_FENCED = re.compile(r"```\w*\n(.*)```", re.DOTALL)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def why_degenerate(text: str, was_cut: bool) -> str | None:
    """`was_cut`: by max_tokens. An answer that ends by itself may repeat as much as it likes."""
    if not text.strip():
        return "the answer is empty"
    broken = sum(c == "\ufffd" or (c < " " and not c.isspace()) for c in text)
    if broken > 2 and 4 * broken > len(text):
        return "the answer is largely invalid characters"
    for period in range(1, _LONGEST_LOOP + 1) if was_cut else ():
        span = max(_FEWEST_LOOPS * period, len(text) // 2)
        tail = text[-span:]
        if len(tail) == span and tail[period:] == tail[:-period]:
            return f"the answer repeats {tail[:period][:40]!r} until it is cut off"
    return None


def why_unexpected(question: Question, text: str, call_arguments: Sequence[str]) -> str | None:
    wanted = [question.contains] if isinstance(question.contains, str) else question.contains
    if missing := [piece for piece in wanted if piece not in text]:
        return f"it lacks {missing[0][:60]!r}"
    if question.matches and not re.search(question.matches, text):
        return f"it does not match {question.matches[:60]!r}"
    if question.parses_as == "number" and not _NUMBER.fullmatch(text.strip()):
        return "it is not a number"
    if question.parses_as == "json" and not _is_json(text):
        fenced = _FENCED.search(text)
        return "its JSON is in a code fence" if fenced and _is_json(fenced[1]) else "it is not JSON"
    if question.parses_as == "tool_call":
        if not call_arguments:
            return "it calls no tool"
        if not all(map(_is_json, call_arguments)):
            return "its tool call's arguments are not JSON"
    return None


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return False
    return True
