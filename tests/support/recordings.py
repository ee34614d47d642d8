"""What the tests of the recorder share."""

import sys
import tarfile

import numpy as np

from gpuprobe.model.recording_format import HEADER, HEADER_COPY_BYTES
from gpuprobe.readers.recording.sealed.records import checksums
from gpuprobe.record.environment import LIBRARY
from tests.support.common import ROOT, as_json, steps_of
from tests.support.programs.play_rank import TIMED_STEPS, transfer_ns, wait_ns


def decode_loop(count):
    return f"""
        graph = gpu.graph_of(5)
        for _ in range({count}):
            with step("decode"):
                gpu.replay(graph)
                gpu.kernel()
        gpu.driver.standin_wait_for_gpu()
        """


def timed_indexes(folder):
    return [row["index"] for row in steps_of(folder) if row["wall_ns"] is not None]


def caveats(folder):
    return " ".join(as_json("report", folder)["caveats"])


def rewrite_header(file, **fields):
    for offset in 0, HEADER_COPY_BYTES:
        header = np.memmap(file, HEADER, "r+", offset, shape=1)
        for name, value in fields.items():
            header[name] = value
        header["checksum"] = checksums(header)
        header.flush()


def unpack_sample(version, folder):
    """Gives the run folder of a released format. Its steps.json lies beside it."""
    with tarfile.open(ROOT / f"tests/data/synthetic-format-{version}.tar.gz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder / "run"


AWKWARD = """a b'c"d\\n,e%h:é#;`f`$(g) $ """
BOOTSTRAP = str(LIBRARY.parent / "engines/bootstrap")


def assert_known_split(rows, ranks):
    timed = [row for row in rows if 0 < row["index"] < TIMED_STEPS]
    assert [(r["rank"], r["comm_transfer_ns"], r["comm_wait_ns"]) for r in timed] == [
        (rank, transfer_ns(step), wait_ns(rank, ranks))
        for rank in range(ranks)
        for step in range(1, TIMED_STEPS)
    ]


RANKS = [sys.executable, ROOT / "tests/support/programs/marked_ranks.py"]
