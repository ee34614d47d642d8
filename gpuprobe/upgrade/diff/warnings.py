"""What makes a comparison unfair, or easy to misread."""

from collections.abc import Iterator, Sequence

from gpuprobe.analysis.setup_differences import Difference, list_masked
from gpuprobe.upgrade.diff.rows import Row
from gpuprobe.upgrade.diff.sides import Pair, Side
from gpuprobe.util.words import counted, number, percent, some_of

_LIKE_BATCH = 1.25
# An engine's release brings these with it, so they cannot be changed one at a time.
_DEPENDENCIES = {"torch", "triton", "transformers", "flashinfer", "nccl", "cuda", "hip"}


def list_warnings(
    old: Side, new: Side, pairs: Sequence[Pair], rows: Sequence[Row], found: Sequence[Difference]
) -> list[str]:
    warnings = [*_of_checks(old, new), *_of_settings(old, new, found), *_of_eager(old, new, rows)]
    for pair, row in zip(pairs, rows, strict=True):
        warnings += _of_load(pair, row)
    return list(dict.fromkeys(warnings))


def _of_checks(old: Side, new: Side) -> Iterator[str]:
    asked = {answer.name for answer in new.answers}
    if dropped := [answer.name for answer in old.answers if answer.name not in asked]:
        yield f"The new input has no answers to these prompts of the old run: {some_of(dropped)}."


def _of_settings(old: Side, new: Side, found: Sequence[Difference]) -> Iterator[str]:
    chosen = [difference.name for difference in found if difference.chosen]
    engine = new.setup.engine.name
    brought = [name for name in chosen if name != engine]
    if engine in chosen and brought and set(brought) <= _DEPENDENCIES:
        yield (
            f"Other versions changed along with {engine}'s ({some_of(brought, 6)}), so a "
            "difference here may come from any of them."
        )
    elif len(chosen) > 1:
        yield (
            f"Several settings changed together ({some_of(chosen, 6)}), so a difference here "
            "cannot be attributed to one of them. Change one at a time."
        )
    if masked := list_masked(old.setup, new.setup):
        yield f"These settings are masked, so they may differ too: {some_of(masked, 6)}."
    if bool(old.warm) != bool(new.warm):
        yield (
            f"Only the {'old' if old.warm else 'new'} server is known to have been warm. Its "
            "caches, clocks and memory may differ from a fresh start's."
        )
    if old.synthetic != new.synthetic:
        yield f"Only the {'old' if old.synthetic else 'new'} run is synthetic."


def _of_eager(old: Side, new: Side, rows: Sequence[Row]) -> Iterator[str]:
    engines = old.setup.engine, new.setup.engine
    flags = [engine.enforce_eager for engine in engines]
    warnings = {engine.traits.eager_flag_warning for engine in engines if engine.name}
    if len(warnings) != 1 or flags[0] is flags[1] is not None:
        return
    all_eager = [
        [list(cell.steps.paths) == ["eager"] for cell in (row.old, row.new) if cell and cell.steps]
        for row in rows
        if row.kind in ("decode", "unknown")
    ]
    if set(flags) == {True, False} or any(set(sides) == {True, False} for sides in all_eager):
        yield from filter(None, warnings)


def _of_load(pair: Pair, row: Row) -> Iterator[str]:
    if not (pair.old and pair.new):
        return
    whole = row.step_time.whole if row.step_time else None
    if changes := pair.load_changes.items():
        listed = ", ".join(f"{name} {old} to {new}" for name, (old, new) in changes)
        listed = listed.replace("_", " ").replace("None", "none")
        what = "time" if pair.had_other_lengths else "latency"
        yield f"The loads differ in {pair.name} ({listed}), so its {what} is not judged."
    elif not pair.had_one_load:
        batches = [side.steps.requests for side in pair.rows if side.steps]
        medians = [batch.median for batch in batches if batch]
        if len(medians) == 2 and max(medians) > _LIKE_BATCH * min(medians):
            like = (
                f" Times are compared on the {percent(whole.coverage)} of steps with "
                f"{whole.matched_by}."
                if whole
                else ""
            )
            yield (
                f"The loads differ: the median {pair.name} step had "
                f"{counted(medians[0], 'request')} before, and has {number(medians[1])} now.{like}"
            )
    if whole and whole.unit is None:
        yield "An input does not show batch sizes, so the loads were taken to be equal."
    if {side.kind for side in pair.rows} == {"decode", "unknown"}:
        yield "One input's steps have no known kind, and were assumed to be decode steps."
    if row.latency and min(len(side.repeats) for side in pair.rows) < 2:
        yield (
            "One run has a single pass of its workload, so its noise is estimated from the spread "
            "between requests, not between passes."
        )
