"""Whether two servers gave the same answers, allowing for floating-point noise."""

import re
from collections.abc import Sequence
from itertools import zip_longest

from gpuprobe.upgrade.results.result import Agreement, Answer

__all__ = ["Agreement", "compare_answers"]

LATE = 16  # tokens that agree before the first that does not
# In log-probability. A bfloat16 logit between 16 and 32 moves in steps of 0.125, and late in an
# answer the rounding of all earlier tokens has added to that.
_NEAR_TIE, _LATE_NEAR_TIE = 0.5, 2.0
_WORD = re.compile(r"\s*\S+|\s+")


def compare_answers(old: Sequence[Answer], new: Sequence[Answer]) -> list[Agreement]:
    """One for each of `new`."""
    by_request = {answer.request: answer for answer in old}
    return [_compare(by_request.get(answer.request), answer) for answer in new]


def _compare(old: Answer | None, new: Answer) -> Agreement:
    if old is None:
        return _not_compared(new, "the baseline was not asked this")
    if not (old.greedy and new.greedy):
        return _not_compared(new, "it uses sampling, not greedy decoding")
    for answer, who in ((new, "the new server"), (old, "the baseline")):
        if answer.text is None and answer.tokens is None:
            return _not_compared(new, f"{who} gave no answer")
    unit, olds, news = _pieces(old, new)
    # Releases spell a token that is part of a character in different ways.
    if olds == news or (old.text and old.text == new.text):
        if not (any(olds) or old.text):
            return _not_compared(new, "both answers are empty")
        return Agreement(name=new.name, outcome="same", message="the same as the baseline")
    index, (was, now) = next(
        (index, pair) for index, pair in enumerate(zip_longest(olds, news)) if pair[0] != pair[1]
    )
    result = Agreement(
        name=new.name,
        outcome="differs",
        first_difference=index,
        old_token=was,
        new_token=now,
        message=f"first differs at {unit} {index}, {_shown(was)} before and {_shown(now)} now",
    )
    gaps = [_gap(old, index, now), _gap(new, index, was)] if unit == "token" else []
    known = [gap for gap in gaps if gap is not None]
    if old.random_weights or new.random_weights:
        result.outcome, why = "not-compared", "the weights are random"
    elif new.verdict == "failed" and old.verdict != "failed":
        why = "the new answer fails its check"
    elif known:
        gap = max(gap for gap, _ in known)
        is_tie = gap <= (_LATE_NEAR_TIE if index >= LATE else _NEAR_TIE)
        if is_tie and any(is_listed for _, is_listed in known):
            result.outcome, why = "noise", f"a near tie, {gap:.2f} apart in log-probability"
        elif is_tie:
            why = "neither token is among the other run's top candidates"
        else:
            why = f"not a near tie, at least {gap:.2f} apart in log-probability"
    elif index >= LATE:
        result.outcome, why = "noise", "late enough for rounding to explain it"
    else:
        why = "early in the answer, with no log-probabilities that show a near tie"
    result.message += f": {why}"
    return result


def _not_compared(answer: Answer, why: str) -> Agreement:
    return Agreement(name=answer.name, outcome="not-compared", message=why)


def _pieces(old: Answer, new: Answer) -> tuple[str, list[str], list[str]]:
    if old.tokens and new.tokens and (old.tokens != new.tokens or old.text == new.text):
        return "token", old.tokens, new.tokens
    olds, news = (_WORD.findall(a.text or "".join(a.tokens or ())) for a in (old, new))
    return "word", olds, news


def _gap(answer: Answer, index: int, rival: str | None) -> tuple[float, bool] | None:
    """How far `rival` was behind this answer's token, and whether that is more than a bound."""
    listed = (answer.alternatives or [])[index : index + 1]
    if not listed or len(listed[0]) < 2:
        return None
    best, second, *_ = ranked = sorted(listed[0].values(), reverse=True)
    if rival is None:  # The other ended there, and the token that ends an answer has many names.
        return best - second, True
    return best - listed[0].get(rival, ranked[-1]), rival in listed[0]


def _shown(token: str | None) -> str:
    return "the end" if token is None else repr(token[:40])
