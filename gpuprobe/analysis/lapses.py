"""Stretches of steps that miss a requirement. A share of the whole run would hide them."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from gpuprobe.analysis.requirement import Requirement
from gpuprobe.analysis.steps import Rank
from gpuprobe.util.columns import UNKNOWN, Bools, Ints
from gpuprobe.util.time_of_day import iso_time, period_text
from gpuprobe.util.words import counted, ranks_text

LATEST_STEPS = 100
# So many steps in a row are a state, and fewer are an accident. Steps that may be prefills need
# more, as a long prefill runs eager for several.
IN_A_ROW, IN_A_ROW_OF_ANY_KIND = 5, 50
# A batch that hovers about the largest graph misses so many of the latest, and one of the last few.
_FLAPPING, _JUST_NOW = 20, 10
_MOST_LISTED, _MOST_TOLD = 20, 3


class Lapse(msgspec.Struct):
    ranks: list[int]
    first_index: int
    last_index: int
    steps: int
    unbroken: bool  # known to be in a row; of a long run, only their number may be left
    ongoing: bool  # no later step meets the requirement
    # They began within these times.
    since: str | None
    until: str | None


def _in_a_row(wanted: Requirement) -> int:
    return IN_A_ROW if wanted.kind in ("decode", "draft") else IN_A_ROW_OF_ANY_KIND


def missed_at_the_end(rank: Rank, wanted: Requirement, missed: Bools) -> int:
    """How many of its latest matching steps are `missed` ones, if that is a state, or else 0."""
    steps, matching = rank.steps, wanted.matching(rank)
    if not missed.any():
        return 0
    last_other = steps["last_index"][matching & ~missed].max(initial=UNKNOWN)
    in_a_row = min(rank.count(missed & (steps["index"] > last_other)), LATEST_STEPS)
    rows = np.flatnonzero(matching & rank.is_single)[-LATEST_STEPS:]
    stretch = rank.stretch[rows]
    among_latest = int(missed[rows[stretch == stretch.max(initial=0)]].sum())
    is_a_state = in_a_row >= _in_a_row(wanted) or 2 * among_latest > LATEST_STEPS
    if _in_a_row(wanted) == IN_A_ROW and among_latest >= _FLAPPING:
        is_a_state |= bool(missed[rows[-_JUST_NOW:]].any())
    return max(in_a_row, among_latest) * is_a_state


def find_lapses(ranks: Sequence[Rank], wanted: Requirement) -> tuple[list[Lapse], int]:
    """The longest, in order of time, and how many there are."""
    found: dict[tuple[int, int], Lapse] = {}
    most = 0
    for rank in ranks:
        own, count = _lapses_of(rank.counted, wanted)
        most = max(most, count)
        for lapse in own:
            found.setdefault((lapse.first_index, lapse.last_index), lapse).ranks.append(rank.number)
    return _longest(list(found.values()), _MOST_LISTED), max(most, len(found))


def _longest(lapses: Sequence[Lapse], most: int) -> list[Lapse]:
    kept = sorted(lapses, key=lambda lapse: (lapse.ongoing, lapse.steps))[-most:]
    return sorted(kept, key=lambda lapse: (lapse.since or "", lapse.first_index))


def _lapses_of(rank: Rank, wanted: Requirement) -> tuple[list[Lapse], int]:
    steps, failed, met = rank.steps, wanted.failed(rank), wanted.met(rank)
    if not (failed.any() and met.any()):
        return [], 0
    rows, good = np.flatnonzero(failed), steps["index"][met]
    first, last = steps["index"][rows], np.maximum.accumulate(steps["last_index"][rows])
    good_before = np.searchsorted(good, first)
    begins = np.append(True, good_before[1:] > np.searchsorted(good, last[:-1], "right"))
    heads = np.flatnonzero(begins)
    first, last = first[heads], last[np.append(heads[1:], len(rows)) - 1]
    counts = np.add.reduceat(steps["count"][rows].astype(np.int64), heads)
    # Steps that are only counted may be scattered, unless they are dense or some were kept.
    shows_a_run = np.logical_or.reduceat(_ends_a_run(rank, rows, good_before, wanted), heads)
    is_dense = (counts >= _in_a_row(wanted)) & (2 * counts > last - first)
    places = np.flatnonzero(shows_a_run | is_dense)
    good_until = np.maximum.accumulate(np.append(UNKNOWN, steps["last_index"][met]))
    unbroken, ongoing = good_until[np.searchsorted(good, last)] < first, good_until[-1] < last
    lapses = [
        Lapse(
            [],
            int(first[place]),
            int(last[place]),
            int(counts[place]),
            bool(unbroken[place] or counts[place] > last[place] - first[place]),
            bool(ongoing[place]),
            *_times(rank, int(first[place]), int(last[place])),
        )
        for place in places[np.lexsort((counts[places], ongoing[places]))][-_MOST_LISTED:]
    ]
    return lapses, len(places)


def _ends_a_run(rank: Rank, rows: Ints, good_before: Ints, wanted: Requirement) -> Bools:
    """For each of these failed rows, whether it is the last of enough single steps in a row."""
    back, singles = _in_a_row(wanted) - 1, np.flatnonzero(rank.is_single[rows])
    ends, begins = singles[back:], singles[: max(len(singles) - back, 0)]
    stretch, found = rank.stretch[rows], np.zeros(len(rows), bool)
    found[ends] = (good_before[ends] == good_before[begins]) & (stretch[ends] == stretch[begins])
    return found


def _times(rank: Rank, first: int, last: int) -> Iterator[str | None]:
    """A folded row has its slice's time, which may stand for a beginning and not for an end."""
    index, time = rank.steps["index"], rank.steps["time"]
    own = time[rank.is_single & (index == first)]
    later = time[rank.is_single & (index >= last)]
    since = own[0] if len(own) else time[np.searchsorted(index, first)]
    for moment in since, later[0] if len(later) else UNKNOWN:
        yield None if moment == UNKNOWN else iso_time(int(moment))


def lapses_text(lapses: Sequence[Lapse], total: int, wanted: Requirement, ranks: int) -> str:
    told = _longest(lapses, _MOST_TOLD)
    text = "".join(f" {_sentence(lapse, wanted, ranks)}" for lapse in told)
    if (rest := total - len(told)) > 0:
        text += f" There {'is' if rest == 1 else 'are'} {counted(rest, 'more such stretch')}."
    return text


def _sentence(lapse: Lapse, wanted: Requirement, ranks: int) -> str:
    steps = f"{lapse.first_index:,} to {lapse.last_index:,}"
    when = f"From step {steps}"
    if lapse.since and lapse.until:
        when = f"From {period_text(lapse.since, lapse.until)} (steps {steps})"
    where = "" if len(lapse.ranks) == ranks else f" on {ranks_text(lapse.ranks)}"
    how = " in a row" * lapse.unbroken
    deed = "ran eager" if wanted.path == "graph" else f"did not {wanted.deed}"
    sequel = ", up to the end of the input" * lapse.ongoing
    return f"{when}, {counted(lapse.steps, wanted.noun)}{how} {deed}{where}{sequel}."
