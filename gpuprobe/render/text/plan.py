"""The changes that lead to `--target`."""

from gpuprobe.analysis.plan.result import Plan
from gpuprobe.render.text.terminal import WIDTH, milliseconds, plain, shorten, table, wrap
from gpuprobe.util.words import rate_text

_CHANGE_WIDTH = WIDTH - 32
_UNDER_A_NUMBER = " " * 5


def has_work(plan: Plan) -> bool:
    """If not, the target's own message says it all."""
    return plan.step_ns is not None and (plan.tokens_per_second or 0) < plan.target


def plan_lines(plan: Plan) -> list[str]:
    if not has_work(plan):
        return []
    lines = [*wrap(plan.beyond_floor or "", "  "), "", *wrap(f"Plan: {plan.message}")]
    lines += [*_table(plan), *_details(plan)]
    lines += (line for note in plan.notes for line in wrap(note, "  ", "  "))
    if plan.left_out:
        lines.append("  Not in the plan:")
        lines += (line for one in plan.left_out for line in wrap(one.why, "  - ", "    "))
    return lines


def _table(plan: Plan) -> list[str]:
    if not plan.changes:
        return []
    rows = [
        ("", "Each on top of those above it", "saves ms", "step ms", "tok/s"),
        ("", "Now", "", milliseconds(plan.step_ns), rate_text(plan.tokens_per_second or 0)),
    ]
    rows += (
        (
            f"{place:>3}",
            shorten(plain(change.change).removesuffix("."), _CHANGE_WIDTH),
            milliseconds(change.saves_ns),
            milliseconds(change.step_ns),
            rate_text(change.tokens_per_second),
        )
        for place, change in enumerate(plan.changes, 1)
    )
    return table(rows, left=(1,))


def _details(plan: Plan) -> list[str]:
    """Changes with the same advice and assumptions share them."""
    places: dict[tuple[str | None, str], list[str]] = {}
    for place, change in enumerate(plan.changes, 1):
        places.setdefault((change.advice, change.assumes), []).append(str(place))
    lines = []
    for (advice, assumes), numbers in places.items():
        lines += wrap(f"{', '.join(numbers)}: {advice or ''}", "  ", _UNDER_A_NUMBER)
        lines += wrap(f"Assumes: {assumes}", _UNDER_A_NUMBER, _UNDER_A_NUMBER)
    return lines
