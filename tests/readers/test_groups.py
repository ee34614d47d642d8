"""Each collective's group, from the torch profiler's arguments and NCCL's NVTX payloads."""

import json
import sqlite3
import struct
from contextlib import closing

import pytest

from gpuprobe.model.trace import Group
from gpuprobe.readers import read_inputs
from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import ALLREDUCE, Scenario, build_schedule
from tests.support import timelines
from tests.support.common import analysed, real_trace
from tests.support.torch_traces import event, torch_trace

FIRST = ", ".join(map(str, range(0, 58, 2)))


def groups_of_kernels(path):
    (process,) = read_inputs([path]).processes
    return [process.groups[index] for index in process.operations.group if index >= 0]


@pytest.mark.parametrize(
    ("ranks", "size", "description", "expected"),
    [
        ("[0, 1]", 2, "tp", Group("tp", (0, 1))),
        ([0, 4], 2, "undefined", Group(None, (0, 4))),
        (f"[{FIRST}, ..., 126]", None, None, Group(None, tuple(range(0, 128, 2)))),
        (f"[{FIRST}, 58, ...]", 64, None, Group(None, tuple(range(0, 128, 2)))),
        (f"[{FIRST}, 58, ...]", None, None, None),
        (f"[{FIRST}, 58, ...]", 10**30, None, None),
        ("[0, 1, 5, ...]", 64, None, None),
        ("[]", 4, "tp", None),
        ({"a": 1}, [], [], None),
    ],
)
def test_torch_arguments(tmp_path, ranks, size, description, expected):
    names = "Process Group Ranks", "Group size", "Process Group Description"
    arguments = dict(zip(names, (ranks, size, description), strict=True))
    kernel = event("kernel", timelines.ALLREDUCE, 50, 4, **arguments)
    (tmp_path / "t").write_bytes(torch_trace(extra=[kernel]))
    assert groups_of_kernels(tmp_path / "t") == [expected] * bool(expected)


def test_a_real_torch_trace():
    found = groups_of_kernels(real_trace("kineto/vllm-eager-tp8-rank0-b200.json.gz"))
    assert found == [Group(None, tuple(range(8)))]


def as_json_text(communicator):
    return json.dumps({"NCCL communicator ID": communicator, "Message size [bytes]": 64})


def as_blob(communicator):
    return struct.pack("<7Q", 0, 0x1000005, 24, 32, communicator, 64, 0)


@pytest.mark.parametrize(("field", "write"), [("jsonText", as_json_text), ("binaryData", as_blob)])
@pytest.mark.parametrize(
    ("ids", "met"),
    [
        ([2**64 - 1, 7, 2**64 - 1, 7], [{0, 2}, {1, 3}] * 2),
        ([7, 7, 7, 0], [{0, 1, 2, 3}] * 4),
    ],
    ids=["pairs", "one does not say"],
)
def test_nccl_communicators_in_an_nsys_export(tmp_path, field, write, ids, met):
    schedule = build_schedule(Scenario("eager", ranks=4, steps=3, layers=1))
    write_nsys(schedule, tmp_path / "t")
    with closing(sqlite3.connect(tmp_path / "t")) as db, db:
        db.execute(f"ALTER TABLE NVTX_EVENTS ADD COLUMN {field}")
        threads = [row[0] for row in db.execute("SELECT DISTINCT globalTid FROM NVTX_EVENTS")]
        for rank, thread in enumerate(sorted(threads)):
            starts = schedule.call_start[:, rank, schedule.kernel == ALLREDUCE].ravel().tolist()
            db.executemany(
                f"INSERT INTO NVTX_EVENTS (start, end, eventType, globalTid, text, {field}) "
                "VALUES (?, ?, 59, ?, 'ncclAllReduce', ?)",
                [(start - 1, start + 1, thread, write(ids[rank])) for start in starts],
            )
    ranks = analysed(tmp_path / "t").ranks
    assert [rank.met for rank in ranks] == [{frozenset(own)} for own in met]
    assert ranks[0].steps["allreduce_bytes"].tolist() == [3 * 64] * 3
