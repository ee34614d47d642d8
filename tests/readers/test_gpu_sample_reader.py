"""Reading gpu-samples.jsonl, whatever has become of it."""

import json
import os
import random

import pytest

from gpuprobe.analysis.findings.hardware.load import sample_caveats
from gpuprobe.analysis.report import build_report, build_verification
from gpuprobe.readers.recording import gpu_samples
from gpuprobe.record.gpu_samples import gap_record
from gpuprobe.record.side_file import SideFile
from tests.support.common import analysed
from tests.support.gpu_samples import SECOND, gpu, lines_of

HEAD, *BODY = lines_of(gpu(), gpu(pcie_width=8, temperature_c=None), seconds=range(4))
DAMAGED = ["The checks skip 1 damaged line of samples."]


@pytest.fixture
def read(tmp_path):
    def read(*lines):
        (path := tmp_path / "samples").write_bytes(b"".join(lines))
        (readings,) = gpu_samples.read(path, {})
        return readings.sampled

    return read


def changed(line, **fields):
    return json.dumps(json.loads(line) | fields).encode() + b"\n"


@pytest.mark.parametrize("block_bytes", [700, 1 << 20])
@pytest.mark.parametrize(
    ("lines", "caveats"),
    [
        ([HEAD, *BODY], []),
        ([line[:-1] + b"\r\n\r\n" for line in (HEAD, *BODY)], []),
        ([HEAD, *BODY[::-1], *BODY], []),
        ([HEAD, *BODY, BODY[0][:50]], []),
        *(
            ([HEAD, *BODY[:3], bad, *BODY[3:]], DAMAGED)
            for bad in (
                b"\0" * 99 + b"\n",
                b'{"record":"sample","time_ns":9,"gpu":0}\n',
                BODY[0][:50] + b"\n",
                BODY[0].replace(b"[]", b'["\xff"]'),
                changed(BODY[0], time_ns=10**30),
                changed(BODY[0], time_ns=9, pcie_width="8"),
                changed(BODY[0], time_ns=9, gpu=7),
            )
        ),
    ],
)
def test_the_whole_lines_are_read(read, monkeypatch, block_bytes, lines, caveats):
    monkeypatch.setattr(gpu_samples, "_BLOCK_BYTES", block_bytes)
    sampled = read(*lines)
    first, second = sampled.by_gpu.values()
    assert first.time_ns.tolist() == [time * SECOND + 5 for time in range(4)]
    assert (second.pcie_width.tolist(), second.temperature_c.tolist()) == ([8] * 4, [-1] * 4)
    assert sampled.pid_lists[second.pids[0]] == (2,)
    assert sampled.caveats == caveats


def test_a_drivers_placeholder_is_not_known(read):
    line = changed(BODY[0], sm_clock_mhz=2**32 - 1, pcie_width=0, throttle_reasons=["bit_40"])
    samples = read(HEAD, line).by_gpu[0]
    assert (samples.sm_clock_mhz[0], samples.pcie_width[0], samples.throttle_reasons[0]) == (
        -1,
        -1,
        0,
    )


@pytest.mark.parametrize(("last", "cause"), [(b'{"record":"end"}\n', "no room"), (HEAD, "another")])
def test_samples_that_end_early_say_why(read, last, cause):
    sampled = read(HEAD, *BODY[:2], last, *BODY[2:])
    assert len(sampled.by_gpu[0]) == 1
    assert cause in sampled.caveats[0]


@pytest.mark.parametrize("head", [BODY[0], b"[" * 10**5, HEAD[:30], changed(HEAD, schema=2)])
def test_without_its_first_line_the_file_is_not_used(read, head):
    sampled = read(head, *BODY)
    assert not sampled.by_gpu and "links and clocks are not checked" in sampled.caveats[0]


def test_a_long_file_is_read_in_stretches_and_its_newest_part_whole(read, monkeypatch):
    monkeypatch.setattr(gpu_samples, "_NEWEST_BYTES", 30_000)
    monkeypatch.setattr(gpu_samples, "_STRETCH_BYTES", 500)
    sampled = read(*lines_of(gpu(), seconds=range(10_000)))
    seconds = (sampled.by_gpu[0].time_ns // SECOND).tolist()
    assert len(seconds) < 500 and seconds[-100:] == list(range(9900, 10_000))
    assert {second // 100 for second in seconds} == set(range(100))
    (caveat,) = sampled.caveats
    assert "128 even stretches" in caveat


def test_the_latest_starts_samples_are_read_across_cuts_and_a_deletion(tmp_path):
    path = tmp_path / "samples"

    def sample(file, lines):
        for line in lines:
            file.append(line)
            if file.needs_bookmark:
                file.save_bookmark()

    def seconds(start):
        (readings,) = gpu_samples.read(path, {}, start)
        (caveat,) = readings.sampled.caveats
        assert readings.host == f"host{start}" and "were not kept" in caveat
        return (readings.sampled.by_gpu[0].time_ns // SECOND).tolist()

    for start in (1, 2, 3):
        file = SideFile(path, 80_000, start, gap_record)
        times = range(1000 * start, 1000 * start + 1000)
        file.opening, *lines = lines_of(gpu(), seconds=times, host=f"host{start}")
        sample(file, lines)
        assert (seconds(start)[0], seconds(start)[-1]) == (times[0], times[-1])
        if start == 3:
            path.unlink()
            sample(file, lines[-2:])
        os.close(file.descriptor)
    assert seconds(3) == [3998, 3999]
    assert gpu_samples.read(path, {}, start=4) == []


def test_no_samples_are_no_fault(tmp_path):
    path = tmp_path / "samples"
    assert gpu_samples.read(path, {}) == []
    for content in (b"", changed(HEAD, gpus=None, unavailable="Driver Not Loaded")):
        path.write_bytes(content)
        assert gpu_samples.read(path, {}) == []


@pytest.mark.slow
def test_damage_never_fails_a_report_and_verify_reads_no_sample(record):
    program = """
        for _ in range(50):
            with step("decode"):
                gpu.allreduce(64)
                gpu.advance(10**8)
        """
    folder = record(program, "--nvml-interval", "0")
    host = json.loads((folder / "manifest.json").read_text())["host"]
    slow = gpu(pcie_width=8, throttle_reasons=["power_cap"], sm_clock_mhz=900)
    content = b"".join(lines_of(slow, seconds=range(6), host=host))
    (path := folder / "gpu-samples.jsonl").write_bytes(content)
    assert {"slow-link", "throttled"} <= {f.id for f in build_report(analysed(folder)).findings}

    build_verification(analysis := analysed(folder))
    path.unlink()
    assert "cannot be read" in next(sample_caveats(analysis))

    chance, caveats = random.Random(0), set()
    for _ in range(60):
        damaged = bytearray(content)
        damaged[chance.randrange(len(content))] = chance.choice(b'09-"\n\xff')
        path.write_bytes(damaged)
        analysis = analysed(folder)
        assert build_report(analysis).kinds["decode"].steps == 50
        caveats.update(sample_caveats(analysis))
    assert "The checks skip 1 damaged line of gpu-samples.jsonl." in caveats
