"""Ranks a sweep's settings against the default, and names none that the noise could explain."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

import numpy as np

from gpuprobe.hardware.allreduce.plan import Plan
from gpuprobe.hardware.allreduce.result import (
    DEFAULT,
    FAULTS,
    Change,
    Finding,
    Setting,
    Sweep,
    Timing,
)
from gpuprobe.hardware.allreduce.settings import as_commands
from gpuprobe.hardware.allreduce.trials import as_served
from gpuprobe.util.student_t import student_t
from gpuprobe.util.words import percent

# The chance, at one size, that any setting of the whole list stands out by luck.
_FALSE_ALARMS = 0.05
# Rounds that agree this closely do not show that another day would.
_LEAST_NOISE = math.log(1.02)


class _Column:
    """Every setting at one size. A round, in fresh processes, is one observation."""

    def __init__(self, timings: dict[str, Timing]) -> None:
        self.timings = timings
        self._logs = {name: np.log(t.round_medians_ns).tolist() for name, t in timings.items()}
        self._freedom = sum(len(logs) - 1 for logs in self._logs.values())

    def gap(self, name: str, other: str) -> float:
        return math.log(self.timings[name].median_ns / self.timings[other].median_ns)

    def noise(self, name: str, other: str) -> float | None:
        if min(map(len, self._logs.values())) < 2:
            return None
        # A few rounds are too few to trust a setting's own calm, but its own unrest counts.
        pooled = fmean(map(variance, self._logs.values()))
        pair = (self._logs[name], self._logs[other])
        error = math.sqrt(sum(max(variance(logs), pooled) / len(logs) for logs in pair))
        t = student_t(1 - _FALSE_ALARMS / max(len(self._logs) - 1, 1), self._freedom)
        return max(t * error, _LEAST_NOISE)

    def differ(self, name: str, other: str) -> bool:
        """The median that is shown must say so, and so must the mean that the noise is of."""
        noise, gap = self.noise(name, other), self.gap(name, other)
        means = fmean(self._logs[name]) - fmean(self._logs[other])
        return noise is not None and min(abs(gap), means * math.copysign(1, gap)) > noise

    def change(self, name: str, can_matter: bool) -> Change:
        own = self.timings[name]
        change = Change(own.phase, own.bytes, own.mode, own.median_ns, None, None, None)
        if name != DEFAULT and DEFAULT in self.timings:
            gap, noise = self.gap(name, DEFAULT), self.noise(name, DEFAULT)
            change.change = math.expm1(gap)
            if noise is not None:
                change.noise = abs(math.expm1(math.copysign(noise, gap)))
                real = can_matter and self.differ(name, DEFAULT)
                change.effect = ("faster" if gap < 0 else "slower") if real else "within_noise"
        return change


def rank_settings(plan: Plan, settings: Sequence[Setting]) -> tuple[Sweep, list[Finding]]:
    measured = [setting for setting in settings if setting.timings]
    columns = [
        _Column({setting.name: timing for setting, timing in zip(measured, row, strict=True)})
        for row in zip(*(as_served(setting.timings) for setting in measured), strict=True)
    ]
    can_matter = plan.backend == "nccl"
    for setting in measured:
        setting.changes = [column.change(setting.name, can_matter) for column in columns]
    measured.sort(key=lambda setting: setting.changes[0].median_ns)
    helpful = [setting for setting in measured if setting.changes[0].effect == "faster"]
    findings = [_trade_off(setting) for setting in helpful if _harms(setting)]
    choices = [setting for setting in helpful if not _harms(setting)] or helpful
    # A default that only ran out of time or memory may still be the best.
    if can_matter and settings[0].status in FAULTS:
        choices = measured
    ordered = measured + [setting for setting in settings if not setting.timings]
    sweep = Sweep(plan.rounds or 0, ordered, None, [], [])
    if choices:
        level = [s for s in choices if not columns[0].differ(s.name, choices[0].name)]
        # Of those that the noise does not tell apart, the one that changes least.
        best = min(level, key=lambda setting: sum(map(bool, setting.variables.values())))
        sweep.best, sweep.commands = best.name, as_commands(best.variables)
        sweep.as_good = [setting.name for setting in level if setting is not best]
    return sweep, findings


def _harms(setting: Setting) -> list[Change]:
    return [change for change in setting.changes if change.effect == "slower"]


def _trade_off(setting: Setting) -> Finding:
    harms, gain = _harms(setting), setting.changes[0]
    hurt = "prefill" if any(harm.phase == "prefill" for harm in harms) else "larger batches"
    losses = " and ".join(f"{harm.change:.0%} more at {harm.bytes:,}" for harm in harms)
    return Finding(
        "trade-off",
        f"It helps decode and hurts {hurt}: {percent(-(gain.change or 0))} less time at "
        f"{gain.bytes:,} bytes, {losses}.",
        "Use it only where small decode steps take most of the time.",
        setting.name,
    )
