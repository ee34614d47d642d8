"""A GPU's memory bandwidth, from NVML through the manifest to each process."""

import pytest

from gpuprobe.hardware.topology.survey import survey
from gpuprobe.model.topology import InstalledGpu, Pair, Topology
from gpuprobe.model.trace import Process
from gpuprobe.model.weights import Peak
from gpuprobe.readers.recording.peaks import add_peaks
from tests.support.common import analysed
from tests.support.hosts import Card, Host, uuid

# The clock in MHz and the width in bits as NVML gives them, and the data sheet's GB/s.
CARDS = {
    "RTX 3090, GDDR6X": (9751, 384, 936),
    "L40S, GDDR6": (9001, 384, 864),
    "RTX 5090, GDDR7": (14001, 512, 1792),
    "A100 80GB, HBM2e": (1593, 5120, 2039),
    "H100 SXM, HBM3": (2619, 5120, 3350),
    "H200, HBM3e": (3201, 6016, 4800),
}


def host_with(memories, **card):
    answers = {}
    for gpu, (clock, width, *_) in enumerate(memories, 1):
        answers |= {f"MaxMemoryClock {gpu}": clock, f"MemoryBusWidth {gpu}": width}
    return Host([Card(**card) for _ in memories], answers=answers)


def test_the_formula_gives_the_data_sheets_and_nonsense_gives_nothing(enter):
    enter(host_with([*CARDS.values(), (9751, 0), (2**32 - 1, 384)]))
    found = [gpu.memory_bytes_per_s for gpu in survey(30).gpus]
    assert found == [
        *(pytest.approx(sheet * 1e9, 0.005) for *_, sheet in CARDS.values()),
        None,
        None,
    ]


def test_a_partitioned_gpu_has_no_peak(enter):
    enter(host_with([(1593, 5120)], mig=True))
    assert survey(30).gpus[0].memory_bytes_per_s is None


def test_a_recorded_process_gets_its_own_gpus(enter, record):
    enter(host_with([(9751, 384), (14001, 512)]))
    folder = record(f"""
        import os, time
        recorder().facts(gpu_uuid="{uuid(1)}")
        with step("decode"):
            gpu.kernel()
        while "synthetic" not in open(os.environ["GPUPROBE_RUN"] + "/manifest.json").read():
            time.sleep(0.02)
        """)
    assert analysed(folder).ranks[0].process.peak == Peak(1_792_128_000_000, "nvml")


@pytest.mark.parametrize(
    ("peaks", "known", "expected"),
    [
        ((5, 5), {}, 5),
        ((5, 7), {}, None),
        ((5, None), {}, None),
        ((5, 7), {"gpu_name": "kind 1"}, 7),
        ((5, 5), {"gpu_name": "kind 1 MIG 1g.10gb"}, None),
        ((5, 5), {"host": "another"}, None),
    ],
)
def test_without_a_uuid_all_the_gpus_that_it_may_be_must_agree(peaks, known, expected):
    gpus = [InstalledGpu(i, f"kind {i}", memory_bytes_per_s=peak) for i, peak in enumerate(peaks)]
    process = Process(1, **{"host": "here"} | known)
    add_peaks([process], Topology("here", gpus=gpus, pairs=[Pair((0, 1))]))
    assert process.peak == (expected and Peak(expected, "nvml"))
