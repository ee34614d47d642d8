"""Where compute goes, in a few lines."""

from gpuprobe.analysis.summary.compute import Compute
from gpuprobe.render.text.terminal import milliseconds, table_with_names, wrap
from gpuprobe.util.words import number, percent

_TITLES = {"gemm": "GEMM", "moe": "MoE"}
TOP_KERNELS_SHOWN = 3


def category_title(category: str) -> str:
    return _TITLES.get(category, category)


def category_lines(compute: Compute, several_ranks: bool) -> list[str]:
    hidden = f"{milliseconds(compute.hidden_ns_per_step)} ms of hidden kernels"
    if compute.kernel_ns_per_step is None:
        return [f"Kernel time by category: not known, with {hidden} a step."]
    shares = ", ".join(
        f"{category_title(name)}~{percent(category.share)}"
        for name, category in compute.categories.items()
        if category.share
    )
    where = f" on rank {compute.rank}" if several_ranks else ""
    total = f"{milliseconds(compute.kernel_ns_per_step)} ms a step{where}"
    if compute.complete:
        text = f"Kernel time, {total} (mean, summed over streams): {shares or 'none'}."
    else:
        text = f"Kernel time: {hidden} cannot be broken down. Of the other {total}: {shares}."
    # A category stays on one line with its share.
    return [line.replace("~", " ") for line in wrap(text)]


def top_kernel_lines(compute: Compute) -> list[str]:
    rows = [
        [
            f"  {milliseconds(kernel.ns_per_step)} ms",
            f"{number(kernel.count_per_step)}x",
            category_title(kernel.category) + "+comm" * bool(kernel.fused_with),
            kernel.short_name,
        ]
        for kernel in compute.top_kernels[:TOP_KERNELS_SHOWN]
    ]
    return table_with_names(rows, left=(2,))
