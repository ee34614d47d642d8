"""What `doctor` finds. The fields are the JSON names, and what is not known is null."""

from collections.abc import Iterable
from typing import Literal

import msgspec

from gpuprobe.hardware.doctor.nccl_log import NcclLog
from gpuprobe.hardware.topology.visible import Visible
from gpuprobe.model.topology import Topology
from gpuprobe.util.words import ranks_text

Verdict = Literal["fine", "fault", "unknown"]
EXIT_CODES: dict[Verdict, int] = {"fine": 0, "fault": 1, "unknown": 3}
SWEEP = "`gpuprobe allreduce --sweep`"


class Finding(msgspec.Struct):
    id: str
    severity: Literal["warning", "info"]  # A warning is a fault.
    message: str
    advice: str | None = None
    gpus: list[int] = []
    weakens_isolation: bool = False  # The advice then says so too.


class Recorder(msgspec.Struct):
    python: str
    works: bool | None = None
    framework: str | None = None
    framework_version: str | None = None
    framework_cuda_version: str | None = None
    driver_cuda_version: str | None = None
    cupti: str | None = None
    cupti_version: int | None = None
    nsys: str | None = None
    other_profilers: list[str] = []


class Variable(msgspec.Struct):
    name: str
    value: str
    source: str


class Use(msgspec.Struct):
    on: bool | None
    reason: str


class CustomAllreduce(msgspec.Struct):
    gpus: list[int]  # the tensor-parallel group
    vllm: Use
    sglang: Use


class Benchmark(msgspec.Struct):
    """A run of nccl-tests."""

    program: str | None
    ranks: int | None
    checked_rows: int
    last_bytes: int | None
    wrong_sums: bool | None  # null if it checked none
    failures: list[str]
    has_ended: bool


class Diagnosis(msgspec.Struct, kw_only=True):
    schema: int = 1
    verdict: Verdict = "unknown"
    message: str = ""
    inputs: list[str] = []  # empty for this host
    checked: list[str] = []  # all that the verdict covers
    unchecked: list[str] = []
    findings: list[Finding] = []
    recorder: Recorder | None = None
    topology: Topology | None = None  # of the visible GPUs
    acs: str | None = None
    visible: Visible | None = None
    custom_allreduce: list[CustomAllreduce] = []
    variables: list[Variable] | None = None
    nccl_log: NcclLog | None = None
    nccl_tests: list[Benchmark] = []
    caveats: list[str] = []


def gpus_text(indexes: Iterable[int]) -> str:
    """For example "GPUs 0, 2-7"."""
    return ranks_text(indexes).replace("rank", "GPU")
