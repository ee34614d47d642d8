"""The changes that lead to `--target`."""

from gpuprobe.analysis.plan.result import Plan
from gpuprobe.render.blocks import Block, Fitted, Grid, Item, Prose
from gpuprobe.render.text.terminal import WIDTH, lines_of, milliseconds, plain, shorten, table, wrap
from gpuprobe.util.words import rate_text

_CHANGE_WIDTH = WIDTH - 32
_UNDER_A_NUMBER = " " * 5


def has_work(plan: Plan) -> bool:
    """If not, the target's own message says it all."""
    return plan.step_ns is not None and (plan.tokens_per_second or 0) < plan.target


def plan_blocks(plan: Plan) -> list[Block]:
    if not has_work(plan):
        return []
    blocks: list[Block] = [Prose(plan.beyond_floor or "", "  "), Fitted([""], [])]
    blocks += [Prose(plan.message, lead="Plan:"), *_table(plan), *_details(plan)]
    blocks += (Prose(note, "  ") for note in plan.notes)
    if plan.left_out:
        left_out = [Item(one.why) for one in plan.left_out]
        indented = lines_of(item._replace(depth=1) for item in left_out)
        blocks += [Prose("Not in the plan:", "  "), Fitted(indented, left_out)]
    return blocks


def _table(plan: Plan) -> list[Block]:
    if not plan.changes:
        return []
    rows = [
        ("", "Each on top of those above it", "saves ms", "step ms", "tok/s"),
        ("", "Now", "", milliseconds(plan.step_ns), rate_text(plan.tokens_per_second or 0)),
    ]
    rows += (
        (
            f"{place:>3}",
            plain(change.change).removesuffix("."),
            milliseconds(change.saves_ns),
            milliseconds(change.step_ns),
            rate_text(change.tokens_per_second),
        )
        for place, change in enumerate(plan.changes, 1)
    )
    cut = [(place, shorten(change, _CHANGE_WIDTH), *rest) for place, change, *rest in rows]
    whole = [(place.strip(), *rest) for place, *rest in rows]
    return [Fitted(table(cut, left=(1,)), [Grid(whole, left=(1,))])]


def _details(plan: Plan) -> list[Block]:
    """Changes with the same advice and assumptions share them."""
    places: dict[tuple[str | None, str], list[str]] = {}
    for place, change in enumerate(plan.changes, 1):
        places.setdefault((change.advice, change.assumes), []).append(str(place))
    blocks: list[Block] = []
    for (advice, assumes), numbers in places.items():
        what, why = Item(advice or "", lead=f"{', '.join(numbers)}:"), f"Assumes: {assumes}"
        lines = wrap(f"{what.lead} {what.text}", "  ", _UNDER_A_NUMBER)
        lines += wrap(why, _UNDER_A_NUMBER, _UNDER_A_NUMBER)
        blocks.append(Fitted(lines, [what, Item(why, depth=1)]))
    return blocks
