"""Small pieces of English that messages share."""

import math
from collections.abc import Iterable, Mapping, Sequence


def counted(count: float, noun: str) -> str:
    plural = noun + ("es" if noun.endswith(("ch", "s")) else "s")
    return f"{number(count)} {noun if count == 1 else plural}"


def number(value: float) -> str:
    return f"{value:,.0f}" if value == int(value) else f"{value:,.1f}"


def rate_text(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.1f}"


def at_most(bound: float) -> str:
    """Rounded up, so that it is still a bound."""
    return f"{math.ceil(bound):,}" if bound >= 10 else f"{math.ceil(bound * 10) / 10:.1f}"


def percent(share: float) -> str:
    """Never rounds to all or to none."""
    if 0 < share < 0.005:
        return "<1%"
    return ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def duration(ns: float) -> str:
    """In the unit that suits it, as "9.3 ms"."""
    unit, size = ("s", 1e9) if ns >= 1e9 else ("ms", 1e6) if ns >= 1e5 else ("µs", 1e3)
    return f"{ns / size:,.{2 if ns < size and unit == 'ms' else 1}f} {unit}"


def byte_size(count: float) -> str:
    """In powers of ten, as bandwidths are: "184 KB" or "1.16 GB"."""
    units = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("KB", 1e3))
    unit, size = next((pair for pair in units if count >= 0.9995 * pair[1]), ("bytes", 1))
    return f"{float(f'{count / size:.3g}'):g} {unit}"


def some_of(items: Sequence[str], most: int = 4) -> str:
    rest = len(items) - most
    return ", ".join(items[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def ranks_text(ranks: Iterable[int]) -> str:
    """For example "ranks 0, 2-7"."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][1] + 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {some_of(parts, 8)}"


def step_noun(kind: str) -> str:
    return "step" if kind == "unknown" else f"{kind} step"


def shares_text(shares: Mapping[str, float]) -> str:
    """For example "full", or "full 90%, eager 10%"."""
    if list(shares.values()) == [1]:
        return next(iter(shares))
    return ", ".join(f"{name} {percent(share)}" for name, share in shares.items())
