"""A capture with no world size is not proven if it shows that the run had more ranks."""

import sqlite3
import struct
from contextlib import closing

import pytest

from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import Scenario, build_schedule
from tests.support.commands import invoke, json_of
from tests.support.common import unwrapped


def export(folder, *statements, graph_level=False):
    """Of two ranks. A statement comes with its rows."""
    path = folder / "trace.sqlite"
    write_nsys(build_schedule(Scenario(ranks=2, steps=4, layers=8, slow_rank=1)), path, graph_level)
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("CREATE TABLE META_DATA_CAPTURE (name TEXT, value TEXT)")
        db.execute("ALTER TABLE NVTX_EVENTS ADD COLUMN jsonText TEXT")
        db.execute("ALTER TABLE NVTX_EVENTS ADD COLUMN binaryData BLOB")
        for statement, rows in statements:
            db.executemany(statement, rows)
    return path


def started(program, *arguments):
    rows = [(f"PROCESS_0:ARGUMENT_{n}", word) for n, word in enumerate(arguments)]
    return "INSERT INTO META_DATA_CAPTURE VALUES (?, ?)", [("PROCESS_0:COMMAND", program), *rows]


def communicator(column, payload):
    columns = f"start, end, eventType, globalTid, text, {column}"
    values = f"1, 2, 59, {1 << 48 | 1000 << 24}, 'ncclCommInitRank', ?"
    return f"INSERT INTO NVTX_EVENTS ({columns}) VALUES ({values})", [(payload,)]


def blob(layout, *fields):
    payload = struct.pack(layout, *fields)
    return struct.pack("<8xQQQ", 0x1000000, len(payload), 32) + payload


def allreduce_named(name):
    return "UPDATE StringIds SET value = ? WHERE value LIKE 'nccl%AllReduce%'", [(name,)]


def assert_verdict(path, lack):
    result = invoke("verify", path)
    assert result.exit_code == (3 if lack else 0)
    assert not lack or lack in unwrapped(result.stdout)


@pytest.mark.parametrize(
    ("command", "ranks"),
    [
        ("/env/bin/vllm serve m -tp 8", 8),
        ("vllm serve m --tensor_parallel_size=2 -pp 2", 4),
        ("vllm serve m -tp 2 -dp 3", 6),
        ("env A=1 python -m sglang.launch_server --model m --tp 4", 4),
        ("vllm bench latency --tensor-parallel-size 4", 4),
        ("vllm serve m -tp 2", None),
        ("vllm serve m -tp 2 -dp 3 --data-parallel-rank 1", None),
        ("sglang serve --tp 2 --dp 2 --enable-dp-attention", None),
        ("python vllm/benchmarks/kernels/benchmark_moe.py --tp-size 8", None),
        ("vllm serve m -tp $N", None),
    ],
)
def test_by_the_command(tmp_path, command, ranks):
    path = export(tmp_path, started(*command.split()), graph_level=True)
    assert_verdict(path, ranks and f"the command that nsys started shows at least {ranks}.")


def test_by_a_shells_script_of_which_nothing_else_is_shown(tmp_path):
    path = export(tmp_path, started("bash", "-c", "vllm serve m --api-key zebra -tp 4 2>&1"))
    assert_verdict(path, "at least 4.")
    assert "zebra" not in str(json_of("report", path))


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize(
    "sign",
    [
        lambda n: communicator("jsonText", f'{{"No. of ranks":{n},"Rank":1}}'),
        lambda n: communicator("binaryData", blob("<Qiii4x", 99, n, 1, 7)),
        lambda n: communicator("binaryData", blob("<iii", 1, n, 7)),
        lambda n: allreduce_named(f"void vllm::cross_device_reduce_1stage<__half, (int){n}>(int)"),
        lambda n: allreduce_named(
            f"allreduce_fusion_kernel_oneshot_lamport<(a::Pattern)3, __nv_bfloat16, {n}, false>()"
        ),
    ],
    ids=["json", "blob", "blob before NCCL 2.25", "custom", "FlashInfer"],
)
def test_by_a_groups_size(tmp_path, sign, ranks):
    assert_verdict(export(tmp_path, sign(ranks)), ranks == 8 and "shows at least 8.")


def without_the_second_rank():
    tables = {"CUPTI_ACTIVITY_KIND_KERNEL": "globalPid", "NVTX_EVENTS": "globalTid"}
    tables["CUPTI_ACTIVITY_KIND_RUNTIME"] = "globalTid"
    return (
        (f"DELETE FROM {table} WHERE {owner} >> 24 & 4095 = ?", [(1001,)])
        for table, owner in tables.items()
    )


def test_one_rank_has_nobody_to_reduce_with(tmp_path):
    path = export(tmp_path, *without_the_second_rank())
    assert_verdict(path, "it has only one rank, and that runs collectives.")


@pytest.mark.parametrize("kernel", ["ncclDevKernel_SendRecv", "ncclDevKernel_Broadcast_RING_LL"])
def test_a_server_on_one_gpu_may_send_its_kv_cache_or_take_weights(tmp_path, kernel):
    renamed = "UPDATE StringIds SET value = ? WHERE value LIKE 'ncclDev%'", [(kernel,)]
    with_its_peer = communicator("jsonText", '{"No. of ranks":2,"Rank":0}')
    statements = *without_the_second_rank(), renamed, with_its_peer
    assert_verdict(path := export(tmp_path, *statements), None)
    assert "another pipeline stage, server or trainer" in str(json_of("report", path)["caveats"])
    path.unlink()
    assert_verdict(export(tmp_path, *statements, started("vllm", "-pp", "2")), "at least 2.")


def test_they_are_treated_as_missing_ranks_are(tmp_path):
    path = export(tmp_path, started("vllm", "serve", "-tp", "8"))
    assert invoke("verify", path, "--rank", "0", "--rank", "1").exit_code == 0
    assert invoke("verify", path, "--require", "decode=eager").exit_code == 1
    report = json_of("report", path)
    assert "missing-ranks" in [finding["id"] for finding in report["findings"]]
    # Both may be waiting for an absent rank, whose delay would pass for transfer.
    assert report["kinds"]["decode"]["allreduce"]["transfer_ns_each"] is None
