"""What `gpuprobe allreduce` prints. The fields are the JSON names."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from gpuprobe.hardware.doctor.nccl_log import Choice
from gpuprobe.model.floor import Mode
from gpuprobe.model.nccl_settings import Source, Unusable
from gpuprobe.util.words import some_of

Phase = Literal["decode", "prefill"]
Variables = dict[str, str | None]  # null to unset one

DEFAULT = "default"
# The findings that show something to be broken. Others only say that nothing was measured.
FAULTS = ("deadlock", "wrong-sums", "crash", "stuck-process")
EXIT_CODES = {"measured": 0, "failed": 1, "unknown": 3}
_TOLERABLE_NOISE = 0.15  # More could hide a gain that is worth having.
_IDLE_BYTES = 2 << 30  # The driver and our own context take less.


class BenchmarkGpu(msgspec.Struct):
    index: int  # within CUDA_VISIBLE_DEVICES
    name: str
    total_bytes: int
    free_bytes: int | None = None
    uuid: str | None = None
    unusable: str | None = None
    host: str | None = None

    @property
    def used_bytes(self) -> int:
        return 0 if self.free_bytes is None else self.total_bytes - self.free_bytes

    @property
    def label(self) -> str:
        return f"GPU {self.index} of {self.host}"


def shared_gpu_caveats(gpus: Sequence[BenchmarkGpu]) -> list[str]:
    if shared := [gpu.label for gpu in gpus if gpu.used_bytes > _IDLE_BYTES]:
        return [
            f"Other processes held memory on {some_of(shared)}, and may have slowed the benchmark."
        ]
    return []


class Timing(msgspec.Struct):
    """Of the slowest rank. Over several rounds, each figure is the median of theirs."""

    phase: Phase
    tokens: int | None
    bytes: int
    mode: Mode
    median_ns: float
    p99_ns: float | None  # of the samples; null under 100
    samples: int
    calls_per_sample: int  # a sample is their mean
    bus_gb_per_s: float
    ns_per_step: float | None  # of decode sizes
    host_bound: bool | None  # the host set the pace; null but for eager calls on GPUs
    round_medians_ns: list[float]
    calls_per_step: float | None = None  # that `ns_per_step` is for


class Finding(msgspec.Struct):
    id: str
    message: str
    advice: str
    setting: str | None = None


class Change(msgspec.Struct):
    """A setting's time against the default's, at one size."""

    phase: Phase
    bytes: int
    mode: Mode
    median_ns: float
    change: float | None  # -0.4 is 40% less time; null if the default gave none
    noise: float | None  # the largest `change` that fresh processes could give by chance
    effect: Literal["faster", "slower", "within_noise"] | None


class Setting(msgspec.Struct):
    name: str
    variables: Variables  # on top of the result's `environment`
    status: str = "measured"  # or `skipped`, or the id of the finding that ended it
    note: str | None = None
    timings: list[Timing] = []
    changes: list[Change] = []  # the size that ranks the settings comes first


class Sweep(msgspec.Struct):
    rounds: int
    settings: list[Setting]  # fastest first
    best: str | None  # null unless one beats the default beyond the noise, or the default fails
    as_good: list[str]  # those that the noise does not tell from `best`
    commands: list[str]  # for a shell, to get `best`

    @property
    def noise(self) -> float | None:
        """The largest, at the size that ranks the settings."""
        firsts = (setting.changes[0] for setting in self.settings if setting.changes)
        return max((change.noise for change in firsts if change.noise is not None), default=None)

    @property
    def is_conclusive(self) -> bool:
        return bool(self.best) or (self.noise is not None and self.noise <= _TOLERABLE_NOISE)


class Unused(msgspec.Struct):
    name: str
    value: str
    why: Unusable


class FromRun(msgspec.Struct):
    """What `--from` did to NCCL's variables."""

    source: Source
    taken: dict[str, str] = {}
    set_by_engine: list[str] = []  # those of `taken` that it is only assumed to have set
    differ_by_rank: list[str] = []
    unused: list[Unused] = []
    # These three have this shell's values.
    overridden: dict[str, str] = {}
    dropped: dict[str, str] = {}
    kept: dict[str, str] = {}


class Result(msgspec.Struct, kw_only=True):
    schema: int = 1
    kind: Literal["allreduce"]
    synthetic: bool = False
    verdict: Literal["measured", "failed", "unknown"] = "unknown"
    message: str = ""
    backend: Literal["nccl", "gloo"]
    device: Literal["gpu", "cpu"]
    ranks: int | None = None
    dtype: str
    allreduces_per_step: float
    timings: list[Timing] = []  # with the variables of `environment`
    sweep: Sweep | None = None
    findings: list[Finding] = []
    caveats: list[str] = []
    hosts: list[str] = []
    gpus: list[BenchmarkGpu] = []
    torch: str | None = None
    nccl: str | None = None
    environment: dict[str, str] = {}
    run_settings: FromRun | None = None
    choices: list[Choice] | None = None  # with `environment`; null unless NCCL logged them
    python: str
    gpuprobe: str
    started: str
    logs: str | None = None  # a folder, kept after a failure or with NCCL_DEBUG set
