"""The collectives of the main kind of step, by kind, backend and message size."""

from collections.abc import Sequence
from itertools import compress

from gpuprobe.analysis.report import Report
from gpuprobe.analysis.summary.communication import Communication, collective_noun, totals_by_kind
from gpuprobe.analysis.summary.kinds import KindSummary
from gpuprobe.render.blocks import Block, Fitted, Grid, Item, Prose
from gpuprobe.render.text.breakdown import median_text
from gpuprobe.render.text.terminal import (
    NOT_KNOWN,
    WIDTH,
    microseconds,
    milliseconds,
    plain,
    shorten,
    table,
    wrap,
)
from gpuprobe.util.words import counted, number, percent, some_of, step_noun

FEWEST_ROWS_SHOWN, MOST_ROWS_SHOWN = 2, 5
_PARTS = {"mlp": "the MLP", "embedding": "the embedding", "lm_head": "the LM head"}
_BRIEF_PARTS = {"attention": "attn", "mlp": "MLP", "lm_head": "LM head"}
_MINOR_PART = 0.1  # of a row's calls
_LONGEST_NAME = 60


def count_text(count: float) -> str:
    return "<0.1" if 0 < count < 0.05 else number(round(count, 1))


def size_text(row: Communication) -> str | None:
    if row.least_bytes is None:
        return None
    return f"{row.least_bytes:,}" + f"-{row.most_bytes:,}" * (row.bytes is None)


def places_in_model(row: Communication) -> list[str]:
    parts = (row.follows or {}).items()
    return [f"{count_text(count)} after {_PARTS.get(part, part)}" for part, count in parts]


def shares_of_kinds(rows: Sequence[Communication]) -> str:
    return ", ".join(f"{percent(t.share)} in {t.counted}" for t in totals_by_kind(rows))


def communication_blocks(kind: KindSummary, most: int, with_notes: bool) -> list[Block]:
    if not (rows := kind.communication):
        return []
    # A line about one more row would take the room of that row.
    shown = rows if len(rows) == most + 1 and not with_notes else rows[:most]
    ranks = len(kind.communication_ranks or ())
    header, *body = _table(shown, ranks, not with_notes)
    blocks: list[Block] = []
    if len({row.kind for row in rows}) > 1:
        total = milliseconds(sum(row.ns_per_step for row in rows))
        blocks.append(Prose(f"Collective time, {total} ms a step (mean): {shares_of_kinds(rows)}."))
    lines = [header]
    for row, line in zip(shown, body, strict=True):
        lines += [line, *(wrap(_note(row), "    ", "      ") if with_notes else [])]
    notes = [
        Item(note, lead=_name(row) + (f", {size} bytes:" if (size := size_text(row)) else ":"))
        for row in shown
        if (note := _note(row))
    ]
    blocks.append(Fitted(lines, [_grid(shown, ranks, False), *notes]))
    if rest := rows[len(shown) :]:
        time = milliseconds(sum(row.ns_per_step for row in rest))
        more = f"And {counted(len(rest), 'smaller row')} of {time} ms, listed by --all."
        blocks.append(Prose(more, "  "))
    return blocks


def _grid(rows: Sequence[Communication], ranks: int, with_places: bool) -> Grid:
    basis = f"Collectives, mean of {ranks} ranks" if ranks > 1 else "Collectives, mean"
    cells = [[basis, "bytes", "count", "ms", "", "µs each", "transfer", "waiting", "after"]]
    cells += map(_cells, rows)
    is_split = any(row.transfer_ns_each is not None for row in rows)
    cells = [list(compress(row, (*[True] * 6, is_split, is_split, with_places))) for row in cells]
    return Grid(cells, left=(0, len(cells[0]) - 1) if with_places else (0,))


def _table(rows: Sequence[Communication], ranks: int, with_places: bool) -> list[str]:
    with_places &= any(row.follows for row in rows)
    cells, left, _ = _grid(rows, ranks, with_places)
    lines = table(cells, left)
    if (excess := max(map(len, lines)) - WIDTH) <= 0:
        return lines
    if with_places:
        return _table(rows, ranks, False)
    room = max(len(row[0]) for row in cells) - excess
    return table([[shorten(row[0], room), *row[1:]] for row in cells])


def _name(row: Communication) -> str:
    name = collective_noun(row.kind) + f" by {row.backend}" * bool(row.backend)
    traits = ", ".join(filter(None, (row.group, "fused" * row.fused)))
    return plain(name + f" ({traits})" * bool(traits))


def _cells(row: Communication) -> list[str]:
    parts = [
        part for part, n in (row.follows or {}).items() if n > _MINOR_PART * row.count_per_step
    ]
    return [
        f"  {_name(row)}",
        size_text(row) or NOT_KNOWN,
        count_text(row.count_per_step),
        milliseconds(row.ns_per_step),
        "" if row.share is None else percent(row.share),
        *map(microseconds, (row.ns_each, row.transfer_ns_each, row.wait_ns_each)),
        ", ".join(_BRIEF_PARTS.get(part, part) for part in parts),
    ]


def _note(row: Communication) -> str:
    names = dict.fromkeys(shorten(kernel.short_name, _LONGEST_NAME) for kernel in row.kernels)
    unsplit = row.unsplit_ns_per_step if row.transfer_ns_each is not None else 0
    facts = (
        some_of(list(names), 2),
        ", ".join(places_in_model(row)),
        "its time may include a norm" * row.fused,
        f"{milliseconds(unsplit)} ms is not split" * bool(unsplit),
    )
    return "; ".join(filter(None, facts))


def allreduce_text(report: Report, label: str, with_last_rank: bool) -> str:
    kind, step = report.kinds[label], step_noun(label)
    allreduce = kind.allreduce
    if allreduce is None:
        return "Allreduce: not known."
    if not allreduce.per_step.highest_rank:
        in_doubt = kind.headlines and kind.headlines["communication"].lower_bound
        return f"Allreduce: none {'recognised ' if in_doubt else ''}in a typical {step}."
    facts = [f"{number(allreduce.per_step.median)} per {step}"]
    rows = kind.communication or ()
    if allreduce.bytes_each and not any(r.least_bytes for r in rows if r.kind == "allreduce"):
        facts.append(f"{allreduce.bytes_each.median:,.0f} bytes on average")
    every, inside = kind.collectives, kind.collectives_in_graph
    if every and inside and inside.median:
        some = f"with {median_text(inside)} of {median_text(every)} collectives"
        facts.append(f"{'all' if inside.median == every.median else some} inside graphs")
    text = f"Allreduce: {', '.join(facts)}."
    if with_last_rank and allreduce.last_rank_share is not None:
        rank = "Of the chosen ranks, rank" if report.chosen and report.chosen.ranks else "Rank"
        share = percent(allreduce.last_rank_share)
        text += f" {rank} {allreduce.last_rank} is most often the last to arrive ({share})."
    return text
