"""Small CSVs in the layout of `nsys stats`, and what tests ask of any input."""

import msgspec
import pytest
import zstandard

from gpuprobe.analysis.report import build_report
from gpuprobe.readers import read_inputs
from gpuprobe.util.errors import InputError
from tests.support.common import analysed
from tests.support.timelines import ALLREDUCE

GPU_HEADER = "Start (ns),Duration (ns),CorrId,GrdX,Bytes (MB),Device,Ctx,Strm,Name"
API_HEADER = "Start (ns),Duration (ns),Name,Result,CorrID,Pid,Tid,T-Pri,Thread Name"
BANNER = "Processing [r.sqlite] with [/opt/nsys/reports/{}.py]... \n"


def gpu_csv(*rows):
    """Each row is (start, duration, correlation id, device, name)."""
    lines = (f'{a},{b},{c},1,,NVIDIA H100 ({gpu}),1,7,"{name}"' for a, b, c, gpu, name in rows)
    return "\n".join([GPU_HEADER, *lines, ""])


def api_csv(*rows):
    """Each row is (start, name, correlation id, pid), and may have a result after that."""
    lines = (
        f"{start},2001,{name},{result[0] if result else 0},{correlation},{pid},{pid},20,python"
        for start, name, correlation, pid, *result in rows
    )
    return "\n".join([API_HEADER, *lines, ""])


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def report_of(*paths):
    return build_report(analysed(*paths))


def totals_of(*paths):
    return msgspec.to_builtins(report_of(*paths).totals)


def caveats_of(*paths):
    return " ".join(report_of(*paths).caveats)


def refusal(*paths):
    with pytest.raises(InputError) as caught:
        read_inputs(paths)
    return str(caught.value)


def operations_of(process):
    ran = process.operations
    columns = (ran.start, ran.end, ran.kind, ran.stream, ran.correlation)
    names = [process.names[name] for name in ran.name.tolist()]
    return sorted(zip(*(column.tolist() for column in columns), names, strict=True))


def calls_of(process):
    calls = process.calls
    columns = (calls.start, calls.end, calls.kind, calls.correlation)
    return sorted(zip(*(column.tolist() for column in columns), strict=True))


def contents_of(*paths):
    processes = read_inputs(paths).processes
    return [(p.pid, p.device, calls_of(p), operations_of(p)) for p in processes if p.used_gpu]


LAUNCH, REPLAY = "cudaLaunchKernel", "cudaGraphLaunch_v10000"
GPU = gpu_csv(
    (10_003, 1001, 1, 0, "[CUDA memcpy Host-to-Device]"),
    (20_003, 1001, 2, 0, "gemm(float, int)"),
    (70_003, 1001, 7, 0, "gemm(float, int)"),
    (72_003, 1001, 7, 0, ALLREDUCE),
)
API = api_csv(
    (9001, "cudaMemcpyAsync", 1, 40),
    (19_001, LAUNCH, 2, 40),
    (30_001, LAUNCH, 3, 40, 700),
    (40_001, "cudaStreamBeginCapture_v10000", 4, 40),
    (50_001, LAUNCH, 5, 40),
    (60_001, "cudaStreamEndCapture_v10000", 6, 40),
    (69_001, REPLAY, 7, 40),
)
TOTALS = {
    **{"graph_launches": 1, "kernel_launches": 1, "captured_launches": 1},
    **{"kernels": 3, "collectives": 1, "gpu_busy_ns": 4004, "complete": True},
}
API_SUM = "Time (%),Total Time (ns),Num Calls,Avg (ns),Name\n"
KERNEL_SUM = (
    "Time (%),Total Time (ns),Instances,Avg (ns),Name\n"
    f'60.0,3000000,30,100.0,"gemm(float, int)"\n40.0,2000000,4,500.0,{ALLREDUCE}\n'
)


def pair(folder, gpu=GPU, api=API):
    return (
        write(folder / "r_cuda_gpu_trace.csv", gpu),
        write(folder / "r_cuda_api_trace.csv", api),
    )


ROWS = [(123_456_789_012 + 50_003 * n, 864 + 288 * n, 4303 + n, 0, "f<a, b>;") for n in range(60)]
PLAIN = gpu_csv(*ROWS)


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def zstd(data):
    return zstandard.ZstdCompressor(write_checksum=True).compress(data)
