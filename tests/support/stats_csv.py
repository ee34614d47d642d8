"""Small CSVs in the layout of `nsys stats`, and what tests ask of any input."""

import msgspec
import pytest

from gpuprobe.analysis.report import build_report
from gpuprobe.readers import read_inputs
from gpuprobe.util.errors import InputError
from tests.support.common import analysed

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
