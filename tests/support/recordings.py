"""What the tests of the recorder share."""

import tarfile

import numpy as np

from gpuprobe.model.recording_format import HEADER, HEADER_COPY_BYTES
from gpuprobe.readers.recording.sealed.records import checksums
from tests.support.common import ROOT, as_json, steps_of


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
