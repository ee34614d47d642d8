"""Where compute goes, in a few lines."""

from collections.abc import Iterable

from gpuprobe.analysis.roofline.result import OperatorKernel
from gpuprobe.analysis.summary.compute import Compute, TopKernel
from gpuprobe.analysis.summary.kinds import KindSummary
from gpuprobe.render.blocks import Block, Grid, Prose
from gpuprobe.render.text.terminal import milliseconds
from gpuprobe.util.words import number, percent

_TITLES = {"gemm": "GEMM", "moe": "MoE"}
TOP_KERNELS_SHOWN = 3
_NOTABLE_SKEW = 0.05


def category_title(category: str) -> str:
    return _TITLES.get(category, category)


def category_text(compute: Compute, several_ranks: bool) -> Prose:
    hidden = f"{milliseconds(compute.hidden_ns_per_step)} ms of hidden kernels"
    where = f" on rank {compute.rank}" if several_ranks else ""
    if compute.kernel_ns_per_step is None:
        return Prose(f"Kernel time by category: not known, with a mean of {hidden} a step{where}.")
    shares = [
        f"{category_title(name)} {percent(category.share)}"
        for name, category in compute.categories.items()
        if category.share
    ]
    listed = ", ".join(shares) or "none"
    total = f"{milliseconds(compute.kernel_ns_per_step)} ms a step{where}"
    if compute.complete:
        text = f"Kernel time, {total} (mean, summed over streams)"
    else:
        text = f"Kernel time (means): {hidden} cannot be broken down. Of the other {total}"
    return Prose(f"{text}: {listed}.", unbroken=shares)


def mean_step_text(kind: KindSummary) -> str:
    """Kernels' times are means, so they are to be held against the mean step and not the median."""
    if not (kind.compute and kind.wall_ns):
        return ""
    mean, median = kind.compute.wall_ns_per_step, kind.wall_ns.median
    kernels = (kind.compute.kernel_ns_per_step or 0) + kind.compute.hidden_ns_per_step
    is_notable = abs(mean - median) > _NOTABLE_SKEW * median or min(kernels, mean) > median
    if not is_notable or milliseconds(mean) == milliseconds(median):
        return ""
    pull = "Slower steps lift" if mean > median else "Faster steps lower"
    return (
        f"{pull} the mean step to {milliseconds(mean)} ms, from a median of "
        f"{milliseconds(median)} ms."
    )


def kernel_grid(kernels: Iterable[tuple[TopKernel | OperatorKernel, str]], group: str) -> Block:
    """Each kernel comes with the name of its `group`."""
    rows = [
        [
            f"  {milliseconds(one.ns_per_step)} ms",
            f"{number(one.count_per_step)}x",
            name,
            one.short_name,
        ]
        for one, name in kernels
    ]
    return Grid([["mean a step", "count", group, "kernel"], *rows], (2, 3), ends_in_names=True)


def top_kernel_blocks(compute: Compute, most: int) -> list[Block]:
    named = [
        (kernel, category_title(kernel.category) + "+comm" * bool(kernel.fused_with))
        for kernel in compute.top_kernels[:most]
    ]
    return [kernel_grid(named, "category")] if named else []
