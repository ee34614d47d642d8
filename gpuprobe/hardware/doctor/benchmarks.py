"""What saved runs of nccl-tests show: wrong sums, failures and hangs."""

from collections.abc import Iterator, Sequence

from gpuprobe.hardware.allreduce.nccl_tests import Run
from gpuprobe.hardware.doctor.nccl_log import NcclLog
from gpuprobe.hardware.doctor.result import Benchmark, Finding
from gpuprobe.hardware.doctor.transports import if_it_hung, nccl_advice, suspect_p2p
from gpuprobe.util.words import counted, some_of


def describe(run: Run) -> Benchmark:
    wrong = run.wrong_sums if run.wrong_sums or run.checked_rows else None
    failures = list(dict.fromkeys(run.failures))
    return Benchmark(
        run.program, run.ranks(), run.checked_rows, run.last_bytes, wrong, failures, run.has_ended
    )


def _among(some: Sequence[Run], runs: Sequence[Run]) -> str:
    return f" in {len(some)} of {len(runs)} runs" * (len(runs) > 1)


def benchmark_findings(runs: Sequence[Run], log: NcclLog | None) -> Iterator[Finding]:
    if wrong := [run for run in runs if run.wrong_sums]:
        sizes = sorted({size for run in wrong for size in run.wrong_bytes})
        where = f", at {counted(len(sizes), 'size')} from {sizes[0]:,} bytes" if sizes else ""
        advice = suspect_p2p(log) or (
            "Unset NCCL_PROTO and NCCL_ALGO, look for Xid and PCIe errors in `dmesg`, and run it "
            "on each pair of GPUs to find the one at fault."
        )
        message = f"nccl-tests got wrong sums{_among(wrong, runs)}{where}."
        yield Finding("wrong-sums", "warning", message, f"Do not serve with this set-up. {advice}")
    if failed := [run for run in runs if run.failures]:
        said = list(dict.fromkeys(text for run in failed for text in run.failures))
        # The rest only trace the first one's way up the stack.
        causes = [text for text in said if not text.startswith("Test failure")] or said
        message = f"nccl-tests failed{_among(failed, runs)}: {some_of(causes, 2)}."
        timed_out = any(text.startswith("Test timeout") for text in causes)
        remedy = if_it_hung(log) if timed_out else nccl_advice(causes, log)
        yield Finding("benchmark-failed", "warning", message, remedy)
    if stopped := [run for run in runs if not run.has_ended and not run.failures]:
        last = stopped[0].last_bytes
        where = "before its first result" if last is None else f"after {last:,} bytes"
        message = (
            f"nccl-tests stops {where}{_among(stopped, runs)}. It hung or was killed, or its "
            "output is cut off."
        )
        yield Finding("benchmark-unfinished", "info", message, if_it_hung(log))


def benchmark_doubts(runs: Sequence[Run]) -> Iterator[str]:
    if stopped := [run for run in runs if not run.has_ended]:
        yield f"nccl-tests did not reach its end{_among(stopped, runs)}, so it may have hung."
    if alone := [run for run in runs if run.ranks() == 1]:
        yield (
            f"nccl-tests ran with one rank{_among(alone, runs)}, which transfers nothing. Run it "
            "with -g for each GPU, or build it with MPI=1 for mpirun."
        )
    if unchecked := [run for run in runs if not run.checked_rows]:
        yield f"nccl-tests shows no check of its sums{_among(unchecked, runs)}. Run it with `-c 1`."
