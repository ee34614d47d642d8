"""The runs of nccl-tests that can serve as a floor."""

from pathlib import Path

from gpuprobe.hardware.allreduce.nccl_tests import Run, list_runs
from gpuprobe.hardware.doctor.nccl_log import SYMMETRIC, read_choices
from gpuprobe.model.floor import Floor, Point
from gpuprobe.util.errors import InputError
from gpuprobe.util.words import counted

ACCEPTED = "give the JSON of `gpuprobe allreduce -o FILE`, or the output of `all_reduce_perf`"


def read_nccl_tests(path: Path, text: str) -> Floor:
    runs = list_runs(text)
    if not runs:
        raise InputError(path, "it holds no table of timings", ACCEPTED)
    judged = [(run, _objection(run)) for run in runs]
    objections = [objection for _, objection in judged if objection]
    if not (good := [run for run, objection in judged if not objection]):
        raise InputError(path, *objections[0])
    notes = [
        f"The floor skips {counted(objections.count(objection), 'run')} of {len(runs)}: "
        f"{objection[0]}."
        for objection in dict.fromkeys(objections)
    ]
    if damaged := sum(run.damaged_rows for run in good):
        notes.append(f"The floor skips {counted(damaged, 'damaged row')}.")
    if not all(run.has_ended for run in good):
        notes.append("The benchmark's output has no end, so it may have hung at a larger size.")
    if not all(run.checked_rows for run in good):
        notes.append("The benchmark did not check its sums.")
    if any(run.ranks() == 2 and not run.program for run in good):
        notes.append("The output names no program, so with two ranks it may be `sendrecv_perf`'s.")
    if any(choice.algorithm == SYMMETRIC for choice in read_choices(text)):
        notes.append(
            "The benchmark ran NCCL's symmetric kernels, which a server gets only if it registers "
            "its buffers as symmetric memory."
        )
    points = [
        Point(ranks, row.bytes, "graph" if run.option("graph") else "eager", row.ns)
        for run in good
        if (ranks := run.ranks())
        for row in run.rows
    ]
    return Floor("nccl-tests", points, sorted({h for run in good for h in run.hosts}), notes)


def _objection(run: Run) -> tuple[str, str] | None:
    """Why it cannot serve as a floor, and the remedy."""
    allreduce = "run `all_reduce_perf`"
    if run.program and "all_reduce" not in run.program:
        return f"it is the output of {run.program}, another collective", allreduce
    if run.wrong_sums:
        return (
            "its sums were wrong, so its times mean nothing",
            "give the file to `gpuprobe doctor`",
        )
    if run.failures:
        return "the benchmark failed", "give the file to `gpuprobe doctor`"
    if not run.has_rows:
        return (
            "the benchmark hung or was cut off before its first row",
            "give the file to `gpuprobe doctor`",
        )
    if run.other_collective and not run.rows:
        return "its rows are not those of an allreduce that sums", allreduce
    if "cputime" in run.columns or (run.option("agg iters") or 0) > 1:
        return "it times the host or groups of calls", "run it without -C and -m"
    if not run.rows:
        return "its rows are cut short or do not add up", "save the output again, unchanged"
    if (ranks := run.ranks()) is None:
        return "it does not say how many ranks ran", "give the whole output, with its # lines"
    if ranks == 1:
        return "it lists one rank, and an allreduce needs two", "run it with -g and the GPU count"
    if not all(row.fits(ranks) for row in run.rows):
        return f"its bus bandwidth is not that of an allreduce of {ranks} ranks", allreduce
    return None
