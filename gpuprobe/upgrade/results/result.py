"""What `accept` leaves. The file stands alone, so a baseline can be kept without its recording."""

from typing import Literal

import msgspec

from gpuprobe._version import __version__
from gpuprobe.analysis.setup import Setup
from gpuprobe.analysis.verify import Verdict
from gpuprobe.upgrade.results.latency import Latency
from gpuprobe.upgrade.results.sample import StepSample

# The kind of step that each workload exists to produce.
KIND_OF_ROW = {"single": "decode", "batch": "decode", "mixed": "mixed"}

Outcome = Literal["passed", "failed", "unknown"]


class Load(msgspec.Struct, kw_only=True):
    """Two rows were given the same work if these are equal."""

    requests: int | None  # in one repeat
    concurrency: int | None  # null for no limit
    rate: float | None  # requests a second; null for all at once
    input_tokens: int | None  # of each request
    output_tokens: int | None
    seed: int | None
    # Each of the first requests waits until the one before it has streamed this many tokens.
    stagger_tokens: int | None = None


class Row(msgspec.Struct, kw_only=True):
    name: str
    status: Literal["exercised", "not-exercised", "failed", "unconfirmed"]
    reason: str | None = None  # why it is not `exercised`
    load: Load
    steps: StepSample | None = None  # those that had the workload's shape
    latency: Latency | None = None  # the measured repeats, pooled
    repeats: list[Latency] = []
    warm_up: Latency | None = None


class Answer(msgspec.Struct, kw_only=True):
    name: str
    request: str  # a digest of what was asked: only answers to one request are compared
    verdict: Outcome
    reason: str | None = None
    text: str | None = None
    tokens: list[str] | None = None
    # For each token, the likeliest ones at that place and their log-probabilities.
    alternatives: list[dict[str, float]] | None = None
    greedy: bool = True
    random_weights: bool = False  # so what it says means nothing


class Agreement(msgspec.Struct, kw_only=True):
    name: str
    # `noise` is a divergence that rounding explains, and passes.
    outcome: Literal["same", "noise", "differs", "not-compared"]
    first_difference: int | None = None  # the token's index, from 0; without tokens, the word's
    old_token: str | None = None  # null where that answer had ended
    new_token: str | None = None
    message: str


class Acceptance(msgspec.Struct, kw_only=True):
    schema: int = 1
    document: Literal["acceptance"] = "acceptance"  # readers tell the file by this
    gpuprobe: str = __version__
    synthetic: bool = False
    verdict: Outcome
    message: str
    warm: bool  # the server was already up
    cold_start_s: float | None = None
    interrupted: bool = False
    rows: list[Row]
    correctness: Outcome
    correctness_message: str | None = None
    answers: list[Answer]
    agreements: list[Agreement] | None = None  # with --baseline
    required: Verdict | None = None  # of --require, or decode=graph, over the workloads' steps
    lacks: str | None = None  # what of the server's ranks or steps the recording does not hold
    setup: Setup
    caveats: list[str] = []
