"""The three loads, fitted to a server's limits, and their prompts."""

import itertools
import math
import random
from typing import NamedTuple

from msgspec.structs import replace

from gpuprobe.upgrade.accept.options import Options
from gpuprobe.upgrade.results.result import Load

# Ordinary text in any real vocabulary: some keep their first thousand ids for control tokens.
_TOKEN_IDS = range(1000, 10_000)
_SALT_TOKENS = 4
# SGLang keeps a few places of the context for itself, and more under speculation.
SPARE_TOKENS = 8
_SINGLE_REQUESTS = 2
_FEWEST_STAGGERS = 8  # in one answer, so that requests overlap even if a chunk has many tokens
_TIMED_STEPS = 100
_TIMED_STAGGER = 4


class Limits(NamedTuple):
    context: int | None
    requests: int | None  # in one step of one replica
    kv_tokens: int | None
    replicas: int = 1
    vocabulary: int | None = None

    @property
    def longest(self) -> int | None:
        """Of one request, with its answer."""
        return min(filter(None, (self.context, self.kv_tokens)), default=None)


def plan_loads(options: Options, limits: Limits) -> tuple[dict[str, Load], list[str]]:
    """Also what had to be made smaller."""
    prompt, answer, lanes = options.input_tokens, options.output_tokens, options.concurrency
    notes = []
    if limits.longest and prompt + answer > (room := max(limits.longest - SPARE_TOKENS, 3)):
        answer = min(answer, max(room * answer // (prompt + answer), room - prompt, 2))
        prompt = min(prompt, room - answer)
        notes.append(
            f"Requests were cut to {prompt:,} input and {answer:,} output tokens, to fit a limit "
            f"of {limits.longest:,}."
        )
    # Beyond the KV cache requests are preempted, and the load is no longer the one named.
    held = limits.kv_tokens and max(limits.kv_tokens // (prompt + answer + 2 * SPARE_TOKENS), 1)
    for most, what in ((limits.requests, "its scheduler admits"), (held, "its KV cache holds")):
        if most and lanes > max(most * limits.replicas, 2):
            lanes = max(most * limits.replicas, 2)
            notes.append(f"Concurrency was cut to {lanes:,}, since {what} {most:,}.")
    single = Load(
        requests=_SINGLE_REQUESTS,
        concurrency=1,
        rate=None,
        input_tokens=prompt,
        output_tokens=answer,
        seed=options.seed,
    )
    stagger = None if options.rate else _stagger(answer, lanes)
    loads = {
        "single": single,
        "batch": replace(single, requests=lanes, concurrency=lanes),
        "mixed": replace(
            single, requests=2 * lanes, concurrency=lanes, rate=options.rate, stagger_tokens=stagger
        ),
    }
    return {name: load for name, load in loads.items() if name in options.workloads}, notes


def _stagger(answer: int, lanes: int) -> int:
    return max(answer // max(lanes, _FEWEST_STAGGERS), 1)


def timing_load(name: str, load: Load) -> tuple[Load, int]:
    """A load with about 100 steps of the same shape, and the most steps to time in it."""
    assert load.concurrency and load.output_tokens
    lanes = load.concurrency
    if name == "mixed" and load.rate:
        return load, _TIMED_STEPS * (_TIMED_STAGGER + 1)
    if name == "mixed":
        # A prompt makes one mixed step, so the decode steps between two are kept few.
        answer = min(load.output_tokens, _TIMED_STAGGER * max(lanes, 4))
        requests, stagger = max(_TIMED_STEPS, 2 * lanes), _stagger(answer, lanes)
        short = replace(load, requests=requests, output_tokens=answer, stagger_tokens=stagger)
        return short, (requests // lanes + 2) * answer + requests
    answer = min(load.output_tokens, _TIMED_STEPS + 2)
    requests = lanes * math.ceil(_TIMED_STEPS / (answer - 1))
    return replace(load, requests=requests, output_tokens=answer), 2 * _TIMED_STEPS + requests


def token_prompts(
    seed: object, count: int, length: int, salted: bool, vocabulary: int | None = None
) -> list[list[int]]:
    """`salted` ones begin as no earlier run's did, which is all that a prefix cache looks at."""
    seeded, salt = random.Random(str(seed)), random.SystemRandom()
    ids = _TOKEN_IDS
    if vocabulary and vocabulary < ids.stop:
        ids = range(vocabulary // 10, vocabulary)
    prompts = [seeded.choices(ids, k=length) for _ in range(count)]
    if not salted:
        return prompts
    return [(salt.choices(ids, k=_SALT_TOKENS) + p[_SALT_TOKENS:])[:length] for p in prompts]


def arrival_times(load: Load) -> list[float]:
    """Poisson, scaled to the exact rate as `vllm bench serve` does. The same in each repeat."""
    count = load.requests or 0
    if not load.rate:
        return [0.0] * count
    seeded = random.Random(load.seed)
    times = list(itertools.accumulate(seeded.expovariate(1) for _ in range(count)))
    return [moment * count / load.rate / times[-1] for moment in times]
