"""A comparison as titled tables and lists of plain text, for each output to lay out."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuprobe.analysis.setup_differences import Difference
from gpuprobe.model.engine import Engine, has_no_graphs
from gpuprobe.render import comparison_compute
from gpuprobe.render.text.breakdown import part_names
from gpuprobe.render.text.terminal import NOT_KNOWN, milliseconds
from gpuprobe.upgrade.diff.document import Comparison, Run
from gpuprobe.upgrade.diff.noise import Change
from gpuprobe.upgrade.diff.rows import Cell, Row
from gpuprobe.upgrade.diff.wording import relative_change
from gpuprobe.upgrade.results.latency import Distribution
from gpuprobe.util.words import counted, number, percent, some_of

TITLES = {"passed": "PASSED", "failed": "FAILED", "unknown": "CANNOT TELL"}
_LONGEST_VALUE = 80
_ROW_NAMES = {"unknown": "steps"}


class Table(NamedTuple):
    title: str
    head: list[str]
    rows: list[list[str]]
    left: tuple[int, ...]  # the columns that hold words
    notes: list[str]
    changes: list[Change | None] | None = None  # one for each row, for a chart


class Line(NamedTuple):
    subject: str
    verdict: str
    text: str
    is_row: bool = False


def row_name(row: Row) -> str:
    return _ROW_NAMES.get(row.name, row.name)


def run_text(run: Run) -> str:
    engine = run.setup.engine
    facts = [" ".join(filter(None, (engine.name, engine.version)))]
    facts += ["warm"] * bool(run.warm) + ["synthetic"] * run.synthetic
    return run.name + (f" ({', '.join(filter(None, facts))})" if any(facts) else "")


def judgement_lines(comparison: Comparison) -> list[Line]:
    """Answers come before speed."""
    lines = [Line(j.subject, j.verdict, j.message) for j in comparison.judgements]
    lines += [
        Line(row_name(r), j.verdict, j.message, True) for r in comparison.rows for j in r.judgements
    ]
    return [line for line in lines if not comparison.same_run or line.verdict == "failed"]


def caveats(comparison: Comparison) -> list[str]:
    old, new = comparison.old.caveats, comparison.new.caveats
    return [
        *(f"Both: {caveat}" for caveat in old if caveat in new),
        *(f"Old: {caveat}" for caveat in old if caveat not in new),
        *(f"New: {caveat}" for caveat in new if caveat not in old),
    ]


def path_table(comparison: Comparison) -> Table:
    has_latency = any(c and c.latency for row in comparison.rows for c in (row.old, row.new))
    head = ["Row", "run", "requested", "observed", "captures", "answers", "step ms"]
    head += ["TPOT ms"] * has_latency
    rows = []
    for row in comparison.rows:
        whole = row.step_time.whole if row.step_time else None
        for side, run, cell in (("old", comparison.old, row.old), ("new", comparison.new, row.new)):
            cells = [
                row_name(row) if side == "old" else "",
                side,
                run.setup.engine.request or NOT_KNOWN,
                _observed(cell, has_peer=bool(row.old or row.new)),
                _captures(run.setup.engine),
                _answers(comparison, side, run),
                milliseconds(getattr(whole.ns, side) if whole else None),
                _mean(cell.latency.tpot_ms if cell and cell.latency else None),
            ]
            rows.append(cells[: len(head)])
    notes = ["Times are means."] * any(c != NOT_KNOWN for cells in rows for c in cells[6:])
    if any("(declared)" in cells[3] for cells in rows):
        notes.append("(declared): claimed by the engine, not proven.")
    if any(NOT_KNOWN in cells for cells in rows):
        notes.append(f"{NOT_KNOWN}: not known.")
    return Table("Paths", head, rows, tuple(range(6)), [" ".join(notes)] if notes else [])


def _observed(cell: Cell | None, has_peer: bool) -> str:
    if cell is None:
        return "no such row" if has_peer else NOT_KNOWN
    if cell.status in ("failed", "not-exercised"):
        return cell.status.replace("-", " ")
    if not cell.steps:
        return NOT_KNOWN
    draft = next(iter(cell.steps.draft_paths), "unknown")
    text = cell.steps.path_text.replace("declared, not proven", "declared")
    return text + (f" + draft {draft}" if draft != "unknown" else "")


def _captures(engine: Engine) -> str:
    if sizes := engine.captured_sizes:
        return f"{len(sizes)} up to {max(sizes)}"
    if engine.capture_finished:
        return "none" if sizes == [] else "finished"
    if has_no_graphs(engine.effective_mode) or engine.enforce_eager:
        return "none"
    return "unfinished" if engine.capture_finished is False else NOT_KNOWN


def _answers(comparison: Comparison, side: str, run: Run) -> str:
    outcomes = {agreement.outcome for agreement in comparison.agreement if side == "new"}
    if run.correctness != "failed" and "differs" in outcomes:
        return "differ"
    if run.correctness == "unknown":
        return "agree" if outcomes and "not-compared" not in outcomes else NOT_KNOWN
    return run.correctness or "not asked"


def _mean(distribution: Distribution | None) -> str:
    return NOT_KNOWN if distribution is None else _figure(distribution.mean)


def _figure(value: float) -> str:
    return f"{value:,.{2 if abs(value) < 100 else 0}f}"


def latency_table(comparison: Comparison) -> Table | None:
    names = {"ttft_ms": "TTFT ms", "tpot_ms": "TPOT ms", "itl_ms": "ITL ms"}
    names["output_throughput"] = "output tok/s"
    rows = []
    for row in comparison.rows:
        changes = [(t, c) for name, t in names.items() if (c := getattr(row.latency, name, None))]
        for place, (title, change) in enumerate(changes):
            figures = [_figure(change.old), _figure(change.new), relative_change(change)]
            remark = _remark(change, beside=[other for _, other in changes])
            rows.append(["" if place else row_name(row), title, *figures, remark])
    head = ["Row", "mean", "old", "new", f"change ({percent(comparison.confidence)} interval)", ""]
    return Table("Latency across the repeats", head, rows, (0, 1, 5), []) if rows else None


def _remark(change: Change, whole: float | None = None, beside: Sequence[Change] = ()) -> str:
    """A part's change is held against the `whole` step, and a metric's against those beside it."""
    if change.is_measurable:
        return ""
    is_level = change.is_level(whole) and not any(map(change.could_hide, beside))
    return "no measurable change" if is_level else "too little data"


def _title(text: str, comparison: Comparison, row: Row) -> str:
    return text if len(comparison.rows) == 1 else f"{text}: {row_name(row)}"


def attribution_table(comparison: Comparison, row: Row) -> Table | None:
    title = _title("Where the time moved", comparison, row)
    if not (row.step_time and (found := row.step_time.attribution)):
        why = row.step_time and row.step_time.why_no_attribution
        return Table(title, [], [], (), [f"Not known: {why}."]) if why else None
    waits = comparison.old.dispatch_includes_waits or comparison.new.dispatch_includes_waits
    names, parts = part_names(waits), []
    for name, change in found.parts.items():
        if name != "not_visible" or (change and (change.old or change.new)):
            parts.append((names[name], change))
        if name == "communication" and found.transfer:
            parts += [("  transfer", found.transfer), ("  waiting", found.waiting)]
    parts.append(("Whole step", found.whole.ns))
    whole = found.whole
    like = f" at matching batch sizes, by {whole.unit}" if whole.unit else ""
    if (context := whole.old_context_tokens) is not None:
        like += f"{', and' * bool(like)} at like contexts, of {context:,.0f} tokens on average"
    steps = f"{number(whole.old_steps)} old and {counted(whole.new_steps, 'new timed step')}"
    notes = [f"Means of {steps}{like}."]
    if row.step_time.basis == "untraced":
        notes.append("The verdict uses the untraced steps in the path table, not these.")
    head = ["ms", "old", "new", "change", f"{percent(comparison.confidence)} interval", ""]
    return Table(
        title,
        head,
        [[name, *_part(change, whole.ns.old)] for name, change in parts],
        (0, 5),
        [" ".join(notes)],
        [change for _, change in parts],
    )


def _part(change: Change | None, whole: float) -> list[str]:
    if change is None:
        return [*[NOT_KNOWN] * 4, "not visible in one input"]
    ends = (change.low, change.high)
    interval = (
        " to ".join(f"{end / 1e6:+,.3f}" for end in ends if end is not None) or "too few steps"
    )
    times = [f"{change.old / 1e6:,.3f}", f"{change.new / 1e6:,.3f}", f"{change.change / 1e6:+,.3f}"]
    return [*times, interval, _remark(change, whole)]


def compute_table(comparison: Comparison, row: Row, whole: bool) -> Table | None:
    if comparison.same_run or not (row.step_time and (parts := row.step_time.attribution)):
        return None
    title = _title("What changed in compute", comparison, row)
    found, compute = parts.compute, parts.parts["compute"]
    if not (found and compute):
        matters = compute is None or compute.is_measurable
        return (
            Table(title, [], [], (), [f"Not known: {parts.why_no_compute}."]) if matters else None
        )
    if not (found.groups or compute.is_measurable):
        return Table(title, [], [], (), [" ".join(["No kernel changed measurably.", *found.notes])])
    rows = list(comparison_compute.compute_rows(found, compute, whole))
    old, new = found.ranks
    ranks = f"rank {old}" if old == new else f"old rank {old} and new rank {new}"
    notes = [f"By {found.by}, over the same steps, on {ranks}.", *found.notes]
    if any(group.inferred for group in found.groups):
        notes.append("(inferred): named from the order of the kernels, not recorded.")
    cells, changes = [one.cells for one in rows], [one.change for one in rows]
    return Table(title, comparison_compute.HEAD, cells, (0, 5), [" ".join(notes)], changes)


def time_tables(comparison: Comparison, whole: bool = False) -> list[Table]:
    tables = [latency_table(comparison)]
    for row in comparison.rows:
        tables += [attribution_table(comparison, row), compute_table(comparison, row, whole)]
    return [table for table in tables if table]


def settings_table(differences: list[Difference], most: int | None = None) -> Table:
    """`most` limits those that follow from what was chosen."""
    chosen = [difference for difference in differences if difference.chosen]
    shown = chosen + differences[len(chosen) :][:most]
    rows = [
        [d.section if d.chosen else "resolved", d.name, *_values(d.old, d.new, most is None)]
        for d in shown
    ]
    notes = [] if differences else ["None, among the settings that both inputs show."]
    if rest := len(differences) - len(shown):
        notes.append(f"And {rest:,} more, listed by --all.")
    return Table("Settings that differ", ["", "name", "old", "new"], rows, (0, 1, 2, 3), notes)


def _values(old: Any, new: Any, whole: bool) -> list[str]:
    """Of two lists, only the items that the other lacks are spelled out."""
    texts = [_value(old), _value(new)]
    if whole or max(map(len, texts)) <= _LONGEST_VALUE:
        return texts
    if isinstance(old, list) and isinstance(new, list):
        texts = [_items(old, new), _items(new, old)]
    return [t if len(t) <= _LONGEST_VALUE else t[: _LONGEST_VALUE - 3] + "..." for t in texts]


def _items(own: list[Any], other: list[Any]) -> str:
    only = [_value(item) for item in own if item not in other]
    return counted(len(own), "item") + (f", with {some_of(only)}" if only else "")


def _value(value: Any) -> str:
    if value is None:
        return "unset"
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
