"""Allreduce bytes from NCCL's NVTX payloads and the torch profiler's arguments."""

import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.support.common import column, real_trace, steps_of
from tests.support.timelines import ALLREDUCE, DECODE
from tests.support.torch_traces import event, torch_trace

THREAD = 1 << 48 | 40 << 24 | 41
NAMES = [ALLREDUCE, "cuLaunchKernelEx", "cudaGraphLaunch_v10000"]


def export(path, ranges, calls, kernels, nodes=()):
    """Ranges: (name, start, end, bytes). Calls: (time, is_graph). Kernels: (call, node)."""
    tables = {
        "StringIds (id, value)": enumerate(NAMES),
        "NVTX_EVENTS (text, start, end, jsonText, eventType, globalTid)": [
            (name, start, end, size and f'{{"Message size [bytes]":{size}}}', 59, THREAD)
            for name, start, end, size in [(DECODE, 100, 101, None), *ranges]
        ],
        "CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId)": [
            (time, time + 1, THREAD, number + 1, 1 + is_graph)
            for number, (time, is_graph) in enumerate(calls)
        ],
        "CUPTI_ACTIVITY_KIND_KERNEL (start, end, deviceId, streamId, correlationId, globalPid, "
        "demangledName, graphNodeId)": [
            (500 + n, 501 + n, 0, 7, call + 1, THREAD - 41, 0, node)
            for n, (call, node) in enumerate(kernels)
        ],
        "CUDA_GRAPH_NODE_EVENTS (start, graphNodeId, originalGraphNodeId, globalTid)": [
            (*node, THREAD) for node in nodes
        ],
    }
    with closing(sqlite3.connect(path)) as db, db:
        for table, rows in tables.items():
            db.execute(f"CREATE TABLE {table}")
            places = ", ".join("?" * (table.count(",") + 1))
            db.executemany(f"INSERT INTO {table} VALUES ({places})", rows)
    return steps_of(path)[0]["allreduce_bytes"]


def allreduce(start, size):
    return "ncclAllReduce", start, start + 5, size


def group(start, end):
    return [("ncclGroupStart", start, start + 1, None), ("ncclGroupEnd", end, end + 5, None)]


@pytest.mark.parametrize(
    ("ranges", "launches", "expected"),
    [
        ([allreduce(110, 64), allreduce(120, 512)], [111, 121], 576),
        ([allreduce(110, 64)], [111, 121], None),
        ([allreduce(110, 64)], [111, 113], None),
        ([("ncclAllGather", 110, 115, 64)], [111], None),
        ([*group(105, 130), allreduce(110, 64), allreduce(120, 512)], [131], 576),
        ([*group(103, 140), *group(105, 120), allreduce(110, 64), allreduce(130, 8)], [141], 72),
        ([*group(105, 130), allreduce(110, 64), ("ncclAllGather", 120, 125, 8)], [131], None),
        ([group(0, 130)[1], allreduce(110, 64)], [131], None),
    ],
    ids=["each", "one lacks", "two kernels", "other", "group", "nested", "mixed", "begun before"],
)
def test_nccl_ranges_around_launches(tmp_path, ranges, launches, expected):
    calls, kernels = [(time, 0) for time in launches], [(n, None) for n in range(len(launches))]
    assert export(tmp_path / "t", ranges, calls, kernels) == expected


@pytest.mark.parametrize(("captured", "expected"), [(2, 2 * 576), (1, None)])
def test_a_replay_has_the_sizes_of_its_capture(tmp_path, captured, expected):
    made = [(11, 1, None), (21, 2, None)][:captured]
    copied = [(30, 101, None), (30, 101, 1), (31, 102, None), (31, 102, 2)]
    kernels = [(call, node) for call in (0, 1) for node in (101, 102)]
    ranges, calls = [allreduce(10, 64), allreduce(20, 512)], [(110, 1), (120, 1)]
    assert export(tmp_path / "t", ranges, calls, kernels, made + copied) == expected


@pytest.mark.parametrize("flag", ["--include-json=true", "--include-blobs=true"])
def test_a_real_report_exported_with_its_payloads(nsys, tmp_path, flag):
    report = shutil.copy(real_trace("nsys/vllm-2gpu-nccl.nsys-rep"), tmp_path)
    command = [nsys["GPUPROBE_NSYS"], "export", "-t", "sqlite", flag, "-o", tmp_path / "t", report]
    subprocess.run(command, check=True, capture_output=True)
    rows = [row for row in steps_of(tmp_path / "t") if row["allreduces"]]
    assert column(rows, "allreduce_bytes") == [16_777_216] * 2


def test_real_torch_traces_made_with_record_shapes():
    (row,) = steps_of(real_trace("kineto/vllm-eager-tp8-rank0-b200.json.gz"))
    assert (row["allreduces"], row["allreduce_bytes"]) == (73, 888 * (37 * 2880 + 36 * 3072) * 2)


@pytest.mark.parametrize(
    ("name", "shapes", "types", "thread", "expected"),
    [
        ("_C_custom_ar::all_reduce", [[], [4, 8], [4, 8]], ["Scalar", *["c10::Half"] * 2], 40, 64),
        ("nccl:all_reduce", [[10]], ["long int"], 40, 80),
        ("nccl:all_reduce", [[10]], ["float"], 41, None),
        ("nccl:all_reduce", [[10]], ["a type to come"], 40, None),
        ("c10d::allreduce_", [[[10], [5]]], ["TensorList"], 40, None),
        ("triton_fused_all_reduce_0", [[10]], ["float"], 40, None),
    ],
)
def test_torch_operators(tmp_path, name, shapes, types, thread, expected):
    operator = event("cpu_op", name, 10.5, 4, **{"Input Dims": shapes, "Input type": types})
    data = torch_trace(extra=[operator | {"tid": thread}])
    (tmp_path / "t").write_bytes(data.replace(b"cudaGraphLaunch", b"cudaLaunchKernel"))
    assert column(steps_of(tmp_path / "t"), "allreduce_bytes") == [expected]
