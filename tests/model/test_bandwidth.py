import pytest

from gpuprobe.model.bandwidth import given_peak, peak_of
from gpuprobe.model.weights import Peak
from gpuprobe.util.errors import GpuprobeError


@pytest.mark.parametrize(
    ("given", "rate"),
    [
        *((text, 1792e9) for text in ("1792GB/s", " 1,792 GB/s", "1792gb/s", "1792 GBps", 1792e9)),
        ("1.79 TB/s", 1.79e12),
        ("900GiB/s", 900 * 2**30),
        ("9.36e11 B/s", 936e9),
    ],
)
def test_rates_as_people_type_them(given, rate):
    assert given_peak(given).bytes_per_s == pytest.approx(rate)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        *((text, "its unit") for text in ("1792", "", "fast", "1792GB", "1,79 TB/s", "-5GB/s")),
        *((text, "in bits") for text in ("1792Gb/s", "1792 Gbps", "1792gbps", "14 Tbit/s")),
        *((rate, "from 1 GB/s") for rate in ("0GB/s", "9MB/s", 1792, float("nan"))),
        ("1,792 TB/s", "to 1,000 TB/s"),
    ],
)
def test_rates_that_are_refused(given, message):
    with pytest.raises(GpuprobeError, match=message):
        given_peak(given)


@pytest.mark.parametrize(
    ("name", "gb_per_s"),
    [
        ("NVIDIA GeForce RTX 3090", 936),
        ("NVIDIA GeForce RTX 3090 Ti", 1008),
        ("NVIDIA A100-SXM4-40GB", 1555),
        ("NVIDIA A100-SXM4-80GB", 2039),
        ("NVIDIA A100 80GB PCIe", 1935),
        ("NVIDIA H100 80GB HBM3", 3350),
        ("NVIDIA H100 PCIe", 2000),
        ("NVIDIA H100 NVL", 3900),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 1792),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 1597),
        ("AMD Instinct MI300X", 5300),
    ],
)
def test_variants_are_told_apart(name, gb_per_s):
    assert peak_of(name, None) == Peak(gb_per_s * 1e9, "table")


@pytest.mark.parametrize(
    "name",
    [
        *(None, "NVIDIA H100", "NVIDIA GeForce RTX 3080", "NVIDIA GeForce RTX 4090 Laptop GPU"),
        *("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "NVIDIA GeForce RTX 5090 D v2", "NVIDIA L40S-12Q"),
    ],
)
def test_a_name_that_does_not_settle_it_gives_no_peak(name):
    assert peak_of(name, None) is None


def test_the_drivers_figure_comes_first_unless_it_is_known_to_be_wrong():
    measured = Peak(546.112e9, "nsys")
    assert peak_of("NVIDIA B200", measured) == measured
    assert peak_of("NVIDIA GB10", measured) == Peak(273e9, "table")
