"""A GPU's peak memory bandwidth: as a user gives it, and by the GPU's name."""

import re

from gpuprobe.model.weights import Peak
from gpuprobe.util.errors import GpuprobeError

_LEAST, _MOST = 1e9, 1e15
_RATE = re.compile(
    r"(?P<number>\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*"
    r"(?:(?P<prefix>[kmgt]?)(?P<binary>i?)(?P<unit>b|bytes?|bits?)\s*(?P<per>/\s*s(?:ec)?|ps))?",
    re.IGNORECASE,
)
_EXAMPLE = "such as 1792GB/s or 3.35TB/s"

# The makers' figures in GB/s, by the name that the driver gives, without its brand. A name that
# products of different bandwidths share has no row: "H100" alone, "RTX 3060", most laptop GPUs.
_GB_PER_S = {
    r"V100 (SXM2|PCIE) (16|32)GB": 900,
    r"V100S PCIE 32GB": 1134,
    r"T4": 320,
    r"A100 (SXM4|PCIE) 40GB|A800 40GB ACTIVE": 1555,
    r"A[18]00 SXM4 80GB": 2039,
    r"A[18]00 80GB PCIE": 1935,
    r"A10G?": 600,
    r"A30": 933,
    r"A40": 696,
    r"L4": 300,
    r"L(20|40|40S)": 864,
    r"H100 80GB HBM3|H800": 3350,
    r"H20": 4000,
    r"H[18]00 PCIE": 2000,
    r"H100 NVL": 3900,
    r"H200( NVL)?|H20 3E": 4800,
    r"GH200 (120|480)GB|GH200 96GB HBM3": 4000,
    r"GH200 144GB? HBM3E": 4900,
    r"B200|B300 SXM6( AC)?|GB[23]00": 8000,
    r"RTX A4000": 448,
    r"RTX A(5000|6000)": 768,
    r"RTX 4000 ADA GENERATION": 360,
    r"RTX 5000 ADA GENERATION": 576,
    r"RTX (5880|6000) ADA GENERATION": 960,
    r"RTX PRO 4000 BLACKWELL": 672,
    r"RTX PRO 4500 BLACKWELL": 896,
    r"RTX PRO 5000 (72GB )?BLACKWELL": 1344,
    r"RTX PRO 6000 BLACKWELL (MAX Q )?WORKSTATION EDITION": 1792,
    r"RTX PRO 6000 BLACKWELL SERVER EDITION": 1597,
    r"RTX 2080 TI": 616,
    r"RTX 3070": 448,
    r"RTX 3080 TI": 912,
    r"RTX 3090": 936,
    r"RTX 3090 TI|RTX 4090( D)?": 1008,
    r"RTX 4060 TI": 288,
    r"RTX 4070 (SUPER|TI)": 504,
    r"RTX 4070 TI SUPER|RTX 5070": 672,
    r"RTX 4080": 716.8,
    r"RTX 4080 SUPER": 736,
    r"RTX 5060( TI)?": 448,
    r"RTX 5070 TI": 896,
    r"RTX 5080": 960,
    r"RTX 5090( D)?": 1792,
    r"MI100": 1228.8,
    r"MI210": 1638.4,
    r"MI300[AX]( VF| OAM)?": 5300,
    r"MI325X( VF)?": 6000,
    r"MI35[05]X( VF)?": 8000,
    r"RX 7900 XTX": 960,
    r"PRO W7900": 864,
    r"AI PRO R9700": 640,
}
# LPDDR's data rate is reported as its clock, so the figure worked out from that is doubled.
_MISREPORTED_GB_PER_S = {"GB10": 273}
_BRANDS = {"NVIDIA", "GEFORCE", "TESLA", "AMD", "INSTINCT", "RADEON"}


def is_plausible(bytes_per_s: float) -> bool:
    return _LEAST <= bytes_per_s <= _MOST


def given_peak(given: str | float | None) -> Peak | None:
    """A number, which only Python can give, is in bytes a second."""
    if given is None:
        return None
    rate = _bytes_per_s(given) if isinstance(given, str) else given
    if not (isinstance(rate, int | float) and is_plausible(rate)):
        raise GpuprobeError(
            f"--bandwidth {given!r}: give one GPU's memory bandwidth, from 1 GB/s to 1,000 TB/s, "
            + _EXAMPLE
        )
    return Peak(float(rate), "given")


def _bytes_per_s(text: str) -> float:
    found = _RATE.fullmatch(text.strip())
    if not (found and found["unit"]):
        raise GpuprobeError(f"--bandwidth {text!r}: give a number and its unit, {_EXAMPLE}")
    unit, prefix = found["unit"], found["prefix"]
    # "gb/s" is only bytes typed in a hurry.
    is_small_b = unit == "b" and (prefix.isupper() or found["per"].lower() == "ps")
    if is_small_b or unit.lower().startswith("bit"):
        raise GpuprobeError(
            f"--bandwidth {text!r}: that is in bits; give bytes, with a capital B, {_EXAMPLE}"
        )
    power = " kmgt".index(prefix.lower() or " ")
    return float(found["number"].replace(",", "")) * (1024 if found["binary"] else 1000) ** power


def peak_of(gpu_name: str | None, measured: Peak | None) -> Peak | None:
    """`measured` is what NVML or nsys gave."""
    words = re.findall(r"[A-Z0-9.]+", (gpu_name or "").upper())
    name = " ".join(word for word in words if word not in _BRANDS)
    if name in _MISREPORTED_GB_PER_S:
        return Peak(_MISREPORTED_GB_PER_S[name] * 1e9, "table")
    rates = (rate for pattern, rate in _GB_PER_S.items() if re.fullmatch(pattern, name))
    return measured or next((Peak(rate * 1e9, "table") for rate in rates), None)
