"""What `gpuprobe record` costs a real vLLM server, and whether `verify` judges that server right.

Run from a checkout that is installed:

    python scripts/bench/server_overhead.py --python VLLM_ENV/bin/python -o overhead

It needs vLLM and an idle GPU, and downloads nothing: the servers run a Llama with random weights.
Five of them share the GPU, so at TP=1 it wants 90 GiB free for 8b, 45 for 3b and 27 for 1b. A
smaller model has shorter steps, which makes the goal harder to meet.

Verdicts. Three recorded servers run with full graphs, with piecewise graphs and eager. Each must
pass `verify` for its own path and fail it for the others. On the CPU all must be inconclusive.

Overhead. Two bare servers, and one in each --timing mode, take turns in a new order each round,
so that a drift in the host's speed reaches them all. A turn is 8 prompts, sent one at a time.

  slowdown     A server's total time over the first bare server's, with a 95% interval. A median
               would hide the rare steps of a timing window.
  noise floor  How far the second bare server, bare-again, is from the first. More rounds do not
               shrink it, but running the script again draws it anew.
  goal         Under 0.5% for `sampled` and `off`. It is met if the interval's top plus the noise
               floor is below that, and missed if its bottom less the noise floor is not.

A recorder that stopped working would look cheap, so a mode whose recording is incomplete gets no
figures. `sampled` needs at least 8 rounds to reach a later timing window, and too many rounds
spend the budget of `full`. The figures leave out start-up, larger batches and idle time.

With --cpu only the hooks are measured, and the goal is not judged. vLLM 0.33 with
VLLM_USE_V2_MODEL_RUNNER=0 suits that best, since it has no Triton kernels to interpret.

Exits 0 passed, 1 failed, 2 could not run, 3 inconclusive.
"""

import argparse
import asyncio
import contextlib
import json
import math
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import vllm_servers
from msgspec.structs import replace
from vllm_servers import GPUPROBE, MODEL_NAME, Host

from gpuprobe.render.text.terminal import paragraphs, table, wrap
from gpuprobe.upgrade.accept.client import Endpoint
from gpuprobe.upgrade.accept.interruption import Interruption
from gpuprobe.upgrade.accept.passes import pooled, send_pass
from gpuprobe.upgrade.accept.workloads import token_prompts
from gpuprobe.upgrade.results.result import Load
from gpuprobe.util.errors import GpuprobeError
from gpuprobe.util.student_t import student_t

GOAL, CONFIDENCE = 0.005, 0.95
MET, MISSED, CANNOT_TELL = "met", "missed", "cannot tell"
EXIT_CODES = {MET: 0, MISSED: 1, CANNOT_TELL: 3}
GOAL_SENTENCES = {
    MET: "is met.",
    MISSED: "is missed.",
    CANNOT_TELL: "is neither met nor missed: these rounds cannot tell.",
}
VERIFY_EXIT_CODES = {"proven": 0, "failed": 1, "unknown": 3}

BARE, BARE_AGAIN = "bare", "bare-again"
TIMINGS = ("off", "sampled", "full")
TIMINGS_WITH_A_GOAL = ("off", "sampled")
SERVERS = (BARE, BARE_AGAIN, *TIMINGS)
PATHS = ("full", "piecewise", "eager")
METRICS = {"tpot_ms": "Time per token", "ttft_ms": "Time to first token"}

# One request at a time makes the shortest steps, on which a cost for each step weighs most.
GPU_TURN = Load(requests=8, concurrency=1, rate=None, input_tokens=512, output_tokens=64, seed=0)
CPU_TURN = replace(GPU_TURN, requests=2, input_tokens=32, output_tokens=12)
# Enough to leave the timing windows of a server's first steps behind.
WARM_UP_TURNS = 2

Rounds = dict[str, dict[str, list[float]]]  # by metric and server, each round's mean in ms
Document = dict[str, Any]


class Slowdown(NamedTuple):
    """As shares of the bare server's time."""

    estimate: float
    low: float
    high: float


class Finding(NamedTuple):
    outcome: str
    text: str


def slowdown(times: Sequence[float], bare_times: Sequence[float]) -> Slowdown:
    """The ratio of the sums, so that a rare, slow timing window counts in full.

    The error comes from how each round departs from that ratio, so drift that both share cancels.
    """
    ratio, rounds = sum(times) / sum(bare_times), len(times)
    departures = [own - ratio * bare for own, bare in zip(times, bare_times, strict=True)]
    error = statistics.stdev(departures) / math.sqrt(rounds) / statistics.fmean(bare_times)
    margin = student_t(CONFIDENCE, rounds - 1) * error
    return Slowdown(ratio - 1, ratio - 1 - margin, ratio - 1 + margin)


def judge_goal(found: Slowdown, noise_floor: float) -> str:
    """Two equal servers can differ for life, which no number of rounds averages out."""
    if found.high + noise_floor < GOAL:
        return MET
    return MISSED if found.low - noise_floor >= GOAL else CANNOT_TELL


def worst(outcomes: Sequence[str]) -> str:
    return next(outcome for outcome in (MISSED, CANNOT_TELL, MET) if outcome in outcomes)


def why_flattered(timing: str, listing: Document, tokens: int, tp: int, gpu: bool) -> str | None:
    """Why the recorder did less in the rounds' steps than its mode costs, or None if it did all."""
    ranks: dict[int, list[Document]] = {}
    for step in listing["steps"]:
        if step["kind"] != "empty":
            ranks.setdefault(step["rank"], []).append(step)
    if len(ranks) < tp:
        return f"its recording has steps of {len(ranks)} of the {tp} ranks"
    for steps in ranks.values():
        # The last step may still have been open when the server was stopped.
        if len(steps) < tokens - 1:
            return f"its recording has {len(steps):,} steps for {tokens:,} tokens"
        if not gpu:
            continue
        traced = [bool(step["traced"]) for step in steps]
        if any(step["path"] in ("unknown", "empty") for step in steps):
            return "it did not see the launches of every step; `gpuprobe doctor` may say why"
        if timing == "full" and not all(traced):
            return (
                f"it traced only {sum(traced):,} of {len(traced):,} steps. If its budget of "
                "records was spent, give fewer --rounds"
            )
        if timing == "sampled" and not any(traced[len(traced) // 2 :]):
            return "no timing window fell in the later half of the rounds; give more --rounds"
    stopped = (caveat for caveat in listing["caveats"] if "Timing stopped" in caveat)
    return next((f"its recording says: {caveat.rstrip('.')}" for caveat in stopped), None)


def judge_overhead(rounds: Rounds, flattered: Mapping[str, str], gpu: bool) -> Finding:
    blocks, outcomes = [], []
    for metric, title in METRICS.items():
        times = rounds[metric]
        noise_floor = abs(slowdown(times[BARE_AGAIN], times[BARE]).estimate)
        rows = [[title, "ms", "slowdown", f"{CONFIDENCE:.0%} interval", f"under {GOAL:.1%}?"]]
        rows.append([BARE, f"{statistics.fmean(times[BARE]):.3f}", "", "", ""])
        for name in SERVERS[1:]:
            label = name if name == BARE_AGAIN else f"--timing {name}"
            if name in flattered:
                rows.append([label, "?", "?", "?", ""])
                outcomes += [CANNOT_TELL] * (name in TIMINGS_WITH_A_GOAL)
                continue
            found = slowdown(times[name], times[BARE])
            remark = "(the noise floor)" if name == BARE_AGAIN else ""
            if gpu and name in TIMINGS_WITH_A_GOAL:
                remark = judge_goal(found, noise_floor)
                outcomes.append(remark)
            mean, interval = statistics.fmean(times[name]), f"{found.low:+.2%} to {found.high:+.2%}"
            rows.append([label, f"{mean:.3f}", f"{found.estimate:+.2%}", interval, remark])
        blocks.append(table(rows, left=(0, 4)))
    notes = [f"--timing {name} has no figure, since {why}." for name, why in flattered.items()]
    goal = worst(outcomes) if gpu else CANNOT_TELL
    closing = GOAL_SENTENCES[goal] if gpu else "is for a GPU, and was not judged."
    notes.append(f"The goal of under {GOAL:.1%} for --timing off and sampled {closing}")
    if not gpu:
        notes.append("With no CUDA, each mode costs only the hooks and the recording of steps.")
    outcome = worst([goal, CANNOT_TELL]) if flattered else goal
    return Finding(outcome, paragraphs(*blocks, [line for note in notes for line in wrap(note)]))


def ask_gpuprobe(*arguments: object) -> tuple[int, Document]:
    command = [*GPUPROBE, *map(str, arguments), "--format", "json"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode not in VERIFY_EXIT_CODES.values() or not result.stdout:
        raise GpuprobeError(f"`gpuprobe {arguments[0]}` failed: {result.stderr.strip()}")
    return result.returncode, json.loads(result.stdout)


def expected_verdict(path: str, required: str, gpu: bool) -> str:
    if not gpu:
        return "unknown"
    return "proven" if required == path or (required == "graph" and path != "eager") else "failed"


def judge_verdicts(runs: Mapping[str, Path], tp: int, gpu: bool) -> Finding:
    """Each server must pass its own path and fail the others, so no constant answer is right."""
    requirements = ("graph", *PATHS)
    rows, faults = [["verify --require", *(f"decode={name}" for name in requirements)]], []
    for path, run in runs.items():
        rows.append([f"{path} server"])
        for required in requirements:
            exit_code, result = ask_gpuprobe("verify", run, "--require", f"decode={required}")
            verdict, expected = result["verdict"], expected_verdict(path, required, gpu)
            ranks = sum(rank["steps"] > 0 for rank in result["checks"][0]["ranks"])
            if (verdict, exit_code) != (expected, VERIFY_EXIT_CODES[expected]):
                fault = f"is {verdict} with exit code {exit_code}, and must be {expected}"
            else:
                fault = f"rests on {ranks} of the {tp} ranks" if ranks != tp else ""
            rows[-1].append(verdict.replace("unknown", CANNOT_TELL) + " (wrong)" * bool(fault))
            if fault:
                said = result["message"]
                faults += wrap(f"On the {path} server, decode={required} {fault}: {said}")
    closing = faults or ["Every verdict is right." if gpu else "No verdict is a pass, as is right."]
    if not gpu:
        closing.append("A CPU replays no graph, so the verdicts on a GPU were not checked.")
    outcome = MISSED if faults else MET if gpu else CANNOT_TELL
    return Finding(outcome, paragraphs(table(rows, left=range(len(rows[0]))), closing))


def tell(message: str) -> None:
    print(time.strftime("%H:%M:%S"), message, file=sys.stderr, flush=True)


def mean_times(endpoint: Endpoint, load: Load, seed: object) -> dict[str, float]:
    """A seed gives every server the same prompts, and none that its prefix cache has seen."""
    prompts = token_prompts(seed, load.requests, load.input_tokens, salted=False)
    sent = asyncio.run(send_pass(endpoint, MODEL_NAME, load, prompts))
    if sent.errors:
        raise GpuprobeError(f"a request failed: {sent.errors[0]}; see the servers' logs")
    latency = pooled([sent])
    if latency.output_tokens != load.requests * load.output_tokens:
        raise GpuprobeError("a server did not give the number of tokens asked; see its log")
    return {metric: getattr(latency, metric).mean for metric in METRICS}


@dataclass
class Bench:
    host: Host
    folder: Path
    turn: Load
    tp: int
    start_seconds: float

    def check_verdicts(self) -> Finding:
        runs = {path: self.folder / f"path-{path}" for path in PATHS}
        for path, run in runs.items():
            tell(f"Starting the {path} server.")
            with vllm_servers.serving(self.host, path, "sampled", run, self.start_seconds) as at:
                mean_times(at, self.turn, "verdicts")
        return judge_verdicts(runs, self.tp, self.host.has_gpu)

    def measure_overhead(self, count: int) -> Finding:
        with contextlib.ExitStack() as running:
            # One after another, since vLLM watches the GPU's free memory as it starts.
            endpoints = {name: running.enter_context(self._warm(name)) for name in SERVERS}
            first_steps = {timing: self._next_step(timing) for timing in TIMINGS}
            rounds = self._take_turns(endpoints, count)
            tell("Stopping the servers.")
        tokens = count * self.turn.requests * self.turn.output_tokens
        flattered = {}
        for timing, first in first_steps.items():
            listing = self._steps(timing)
            listing["steps"] = [step for step in listing["steps"] if step["index"] >= first]
            if why := why_flattered(timing, listing, tokens, self.tp, self.host.has_gpu):
                flattered[timing] = why
        return judge_overhead(rounds, flattered, self.host.has_gpu)

    @contextlib.contextmanager
    def _warm(self, name: str) -> Iterator[Endpoint]:
        tell(f"Starting the server '{name}'.")
        timing, run = name if name in TIMINGS else None, self.folder / name
        path = "full" if self.host.has_gpu else "eager"
        with vllm_servers.serving(self.host, path, timing, run, self.start_seconds) as endpoint:
            for number in range(WARM_UP_TURNS):
                mean_times(endpoint, self.turn, ("warm-up", number))
            yield endpoint

    def _steps(self, timing: str) -> Document:
        return ask_gpuprobe("steps", self.folder / timing)[1]

    def _next_step(self, timing: str) -> int:
        return 1 + max((step["index"] for step in self._steps(timing)["steps"]), default=-1)

    def _take_turns(self, endpoints: Mapping[str, Endpoint], count: int) -> Rounds:
        rounds: Rounds = {metric: {name: [] for name in SERVERS} for metric in METRICS}
        waking = replace(self.turn, requests=1, output_tokens=2)
        for number in range(count):
            tell(f"Round {number + 1} of {count}.")
            # In a new order each time, so that no server always follows the same one.
            for name in random.Random(number).sample(SERVERS, len(SERVERS)):
                # Not measured: an idle server has to wake, and to get the GPU back.
                mean_times(endpoints[name], waking, ("waking", number))
                for metric, ms in mean_times(endpoints[name], self.turn, number).items():
                    rounds[metric][name].append(ms)
            (self.folder / "rounds.json").write_text(json.dumps(rounds))
        return rounds


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    add("--python", type=Path, default=sys.executable, help="vLLM's interpreter (default: ours)")
    add("--vllm", type=Path, help="the vllm executable (default: beside --python)")
    add("--tp", type=int, default=1, choices=(1, 2, 4, 8), help="tensor parallel size (default: 1)")
    add("--rounds", type=int, default=50, metavar="N", help="turns of each server (default: 50)")
    add("--model", choices=vllm_servers.SHAPES, help="its size (default: the largest that fits)")
    add("--output-tokens", type=int, metavar="N", help="of a request (default: 64; 12 on the CPU)")
    add("--only", choices=("overhead", "verdicts"), help="leave the other part out")
    add("--cpu", action="store_true", help="use the tests' small model and CPU plugin")
    add("--start-timeout", type=float, default=900, metavar="S", help="per server (default: 900)")
    add("--host-network", action="store_true", help="do not make a network namespace")
    options = parser.parse_args()
    # Not resolved: an environment's python is a link that leads out of it.
    options.vllm = (options.vllm or options.python.parent / "vllm").absolute()
    if options.rounds < 2:
        parser.error("an interval needs --rounds 2 or more")
    if options.output_tokens is not None and not 2 <= options.output_tokens <= 200:
        parser.error("give --output-tokens from 2 to 200")
    if options.cpu and options.model:
        parser.error("--cpu has one model; drop --model")
    for program in (options.python, options.vllm):
        if not (program.is_file() and os.access(program, os.X_OK)):
            parser.error(f"{program} is not a program; give --python VLLM_ENV/bin/python")
    if options.output.exists() and (options.output.is_file() or any(options.output.iterdir())):
        parser.error(f"{options.output} is not an empty folder, and is never overwritten")
    return options


def prepare_host(options: argparse.Namespace, folder: Path) -> Host:
    if options.cpu:
        return vllm_servers.cpu_host(options.vllm, options.tp)
    gpus = vllm_servers.find_gpus(options.python)[: options.tp]
    if len(gpus) < options.tp:
        remedy = "lower --tp" if gpus else "give --cpu to measure the hooks alone"
        raise GpuprobeError(f"torch sees {len(gpus)} GPUs, and --tp is {options.tp}; {remedy}")
    together = 1 if options.only == "verdicts" else len(SERVERS)
    model = vllm_servers.choose_model(gpus, together, options.model)
    return vllm_servers.gpu_host(options.vllm, gpus, model, folder)


def run(options: argparse.Namespace) -> str:
    folder = options.output.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    host = prepare_host(options, folder)
    turn = GPU_TURN if host.has_gpu else CPU_TURN
    turn = replace(turn, output_tokens=options.output_tokens or turn.output_tokens)
    bench = Bench(host, folder, turn, options.tp, options.start_timeout)

    def show(text: str) -> None:
        print(text, flush=True)
        with (folder / "result.txt").open("a") as kept:
            print(text, file=kept)

    show(paragraphs(wrap(f"vLLM serves {host.description}.")))
    findings = []
    # First, so that vLLM's compile cache is full, and all the timed servers start from it alike.
    if options.only != "overhead":
        findings.append(bench.check_verdicts())
        show(findings[-1].text)
    if options.only != "verdicts":
        findings.append(bench.measure_overhead(options.rounds))
        show(
            f"In each of {options.rounds} rounds, each server got {turn.requests} requests of "
            f"{turn.input_tokens} tokens in and {turn.output_tokens} out.\n\n{findings[-1].text}"
        )
    return worst([finding.outcome for finding in findings])


def main() -> int:
    options = parse_arguments()
    if not options.host_network:
        vllm_servers.enter_own_network()
    if not os.environ.get("OWN_NETWORK"):
        tell("The servers share the host's network, and are told to use loopback.")
    interruption = Interruption()
    try:
        with interruption.allowed():
            return EXIT_CODES[run(options)]
    except (GpuprobeError, OSError) as error:
        print(f"server_overhead: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + interruption.received[0]


if __name__ == "__main__":
    sys.exit(main())
