"""The columns and boxes of `nsys stats` give what its CSVs give."""

import csv
import re
import shutil
import subprocess

import pytest

from gpuprobe.readers.nsys_csv.columns import CUT
from tests.support.common import real_trace
from tests.support.stats_csv import (
    BANNER,
    api_csv,
    caveats_of,
    contents_of,
    gpu_csv,
    refusal,
    totals_of,
    write,
)

LONG_ALLREDUCE = "void vllm::cross_device_reduce_1stage<" + "const float *, " * 9 + "int>"
CALLS = (
    "Time (%),Total Time (ns),Num Calls,Avg (ns),Name\n"
    "60.0,62000000,1200,51666.7,cudaGraphLaunch_v10000\n"
    "39.0,19220000,3000,6406.7,cudaLaunchKernel\n"
    "1.0,1000,1,1000.0,cudaEventSynchronize\n"
)
KERNELS = (
    "Time (%),Total Time (ns),Instances,Avg (ns),Name\n"
    f'90.0,1449600000,9600,151000.0,"{LONG_ALLREDUCE}"\n'
    '10.0,9120000,4800,1900.0,"void apply<operator|, (int)4>()"\n'
)
COPIES = "Time (%),Total Time (ns),Count,Avg (ns),Operation\n100.0,500,5,100.0,[CUDA memset]\n"


def laid_out(table, boxes=False, widest=100, mark=","):
    titles, *rows = csv.reader(table.splitlines())
    rows = [[f"{int(c):,}".replace(",", mark) if c.isdigit() else c for c in row] for row in rows]
    widths = [
        max(len(title), min(max(map(len, cells)), widest))
        for title, *cells in zip(titles, *rows, strict=True)
    ]

    def line(cells, align=None):
        fitted = [
            (align or (str.rjust if cell[:1].isdigit() else str.ljust))(
                cell if len(cell) <= width else cell[: width - 1] + CUT, width
            )
            for cell, width in zip(cells, widths, strict=True)
        ]
        return f"| {' | '.join(fitted)} |" if boxes else " " + "  ".join(fitted)

    head, body = line(titles, str.center), list(map(line, rows))
    if not boxes:
        return "\n".join([head, line(["-" * width for width in widths]), *body, "", ""])
    rule = "+" + "".join("-" * (width + 2) + "+" for width in widths)
    return "\n".join([rule, head, rule, *body, rule, "", ""])


def printed(**how):
    return (
        "Generating SQLite file r.sqlite from r.nsys-rep\nExporting 9 events: [====100%]\n"
        f"{BANNER.format('osrt_sum')}SKIPPED: r.sqlite does not contain OS Runtime trace data.\n\n"
        + "".join(
            f"{BANNER.format(name)}\n ** A Summary ({name}):\n\n{laid_out(table, **how)}"
            for name, table in (("calls", CALLS), ("copies", COPIES), ("kernels", KERNELS))
        )
    )


FORMS = {
    "columns": printed(),
    "boxes": printed(boxes=True),
    "no-separators": printed(mark=""),
    "points": printed(mark="."),
    "crlf": printed().replace("\n", "\r\n"),
    "utf-16": printed().encode("utf-16"),
    "trimmed": re.sub(r"(?m)^ +| +$", "", printed()).strip(),
    "three-dots": printed().replace(CUT, "..."),
    "quiet": laid_out(CALLS) + laid_out(COPIES) + laid_out(KERNELS),
    "of-profile": re.sub(r"Processing.*", "[4/8] Executing 'a' stats report", printed())
    + "Generated:\n    /r.nsys-rep\n2025-01-01 00:00:00 done\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_summaries(tmp_path, form):
    path = write(tmp_path / "stats.txt", FORMS[form])
    totals = totals_of(path)
    assert totals == totals_of(write(tmp_path / "stats.csv", CALLS + COPIES + KERNELS))
    counts = [totals[n] for n in ("graph_launches", "kernel_launches", "kernels", "collectives")]
    assert counts == [1200, 3000, 14400, 9600]
    assert "nsys cut 1 kernel name" in caveats_of(path)


@pytest.mark.parametrize("boxes", [False, True])
def test_traces_with_empty_cells(tmp_path, boxes):
    gpu = gpu_csv((5000, 1500, 7, 0, "gemm"), (9000, 1500, 8, 0, "[CUDA memcpy Device-to-Host]"))
    api = api_csv((1000, "cudaLaunchKernel", 7, 4100), (4000, "cudaMemcpyAsync", 8, 4100))
    columns = write(tmp_path / "a.txt", laid_out(gpu, boxes) + laid_out(api, boxes))
    assert contents_of(columns) == contents_of(write(tmp_path / "b.csv", gpu + api))


@pytest.mark.parametrize("widest", [12, 16, 19])
def test_a_cut_call_counts_if_it_can_be_no_other(tmp_path, widest):
    totals = totals_of(write(tmp_path / "a", laid_out(CALLS, widest=widest)))
    assert (totals["graph_launches"], totals["kernel_launches"]) == (1200, 3000)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (laid_out(CALLS, widest=10), f'"cudaGraph{CUT}" too short'),
        (laid_out(KERNELS, widest=30), "too short"),
        (laid_out(CALLS).replace("1,200", f"1,20{CUT}"), "line 3: .* was cut to fit"),
        (laid_out(CALLS).replace("1,200", "     "), "line 3"),
    ],
)
def test_what_was_lost_is_not_guessed(tmp_path, text, words):
    assert re.search(words, refusal(write(tmp_path / "a", text)))


def test_an_output_that_ends_inside_a_row(tmp_path):
    path = write(tmp_path / "a", laid_out(CALLS).partition("Synchronize")[0])
    assert totals_of(path)["graph_launches"] == 1200 and "cut off" in caveats_of(path)


def test_what_the_real_nsys_prints(tmp_path, nsys):
    export = shutil.copyfile(real_trace("nsys/vllm-2gpu-nccl.sqlite"), tmp_path / "r.sqlite")

    def totals(*options):
        command = [
            nsys["GPUPROBE_NSYS"],
            "stats",
            "-r",
            "cuda_api_sum,cuda_gpu_kern_sum",
            *options,
            export,
        ]
        return totals_of(write(tmp_path / "printed", subprocess.check_output(command)))

    assert totals() == totals("--format", "table") == totals("--format", "csv")
    assert totals()["collectives"] == 14
