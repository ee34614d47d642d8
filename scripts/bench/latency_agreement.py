"""Whether `gpuprobe accept` and `vllm bench serve` give the same latency for one server and load.

Run from a checkout that is installed with its `test` extra, in a network of its own:

    unshare --map-root-user --net env OWN_NETWORK=1 python scripts/bench/latency_agreement.py \
        SERVER_ENV BENCH_ENV TOKENIZER FOLDER

The environments are vLLM's, as .ci/install-real-parts makes them. The server runs the tests' model
on the CPU, and TOKENIZER is a folder with that of HuggingFaceTB/SmolLM2-135M-Instruct, whose
vocabulary has the same size. The two tools take turns, and their results stay in FOLDER.
vLLM 0.33 with VLLM_USE_V2_MODEL_RUNNER=0 makes the best server: it has no Triton to interpret.
"""

import json
import math
import statistics
import subprocess
import sys
from itertools import accumulate
from pathlib import Path

import msgspec

from gpuprobe.render.text.terminal import table
from gpuprobe.upgrade.results.latency import Timed, measure
from gpuprobe.util.student_t import student_t

ROOT = Path(__file__).resolve().parents[2]
ROUNDS, PROMPT, ANSWER = 12, 48, 64
# Concurrency, and the requests of one pass. More requests would be another load: only the first
# ones arrive together.
LOADS = {"single": (1, 2), "batch": (8, 8)}
# One process serves every round, so that no import comes between the two turns of a round.
BENCH_LOOP = """
import contextlib, json, sys
from vllm.entrypoints.cli.main import main
for line in sys.stdin:
    sys.argv = ["vllm", "bench", "serve", *json.loads(line)]
    with contextlib.redirect_stdout(sys.stderr):
        main()
    print("finished", flush=True)
"""
THROUGHPUTS = ("request_throughput", "output_throughput", "total_token_throughput")
TIMES = [(figure, name) for name in ("ttft", "tpot", "itl") for figure in ("median", "mean")]
Figures = dict[str, float]


def as_vllm_names(latency: dict) -> Figures:
    times = {f"{figure}_{name}_ms": latency[f"{name}_ms"][figure] for figure, name in TIMES}
    return times | {name: latency[name] for name in THROUGHPUTS}


def ours(url: str, row: str, folder: Path) -> Figures:
    command = [sys.executable, "-m", "gpuprobe", "accept", "-o", folder, "--url", url]
    command += ["--workload", row, "--repeats=1", "--concurrency=8"]
    command += [f"--input-tokens={PROMPT}", f"--output-tokens={ANSWER}", "--format=json"]
    (result,) = json.loads(subprocess.run(command, capture_output=True).stdout)["rows"]
    assert result["status"] != "failed", result["reason"]
    return as_vllm_names(result["latency"])


def theirs(bench: subprocess.Popen, options: list[str], row: str, seed: int, file: Path) -> dict:
    lanes, requests = LOADS[row]
    load = [f"--max-concurrency={lanes}", f"--num-prompts={requests}", f"--seed={seed}"]
    load += [f"--random-input-len={PROMPT}", f"--random-output-len={ANSWER}"]
    saving = ["--save-result", "--save-detailed", f"--result-dir={file.parent}"]
    print(
        json.dumps([*options, *load, *saving, f"--result-filename={file.name}"]), file=bench.stdin
    )
    assert "finished\n" in bench.stdout, "vllm bench serve ended; see bench.log"
    result = json.loads(file.read_text())
    assert not result["failed"], result
    return result


def formula_error(result: dict) -> float:
    """Our arithmetic on its own samples, which no noise enters."""
    columns = (result[name] for name in ("ttfts", "itls", "input_lens", "output_lens"))
    requests = [
        Timed(0, list(accumulate([first, *gaps])), prompt, answer)
        for first, gaps, prompt, answer in zip(*columns, strict=True)
    ]
    again = as_vllm_names(msgspec.to_builtins(measure(requests, 0, result["duration"])))
    return max(abs(value / result[name] - 1) for name, value in again.items())


def compare(our_rounds: list[Figures], their_rounds: list[Figures]) -> bool:
    """Whether they agree. Each round gives a ratio, since the machine's speed drifts."""
    lines, agree = [["", "gpuprobe", "vllm bench", "difference", "99% interval"]], True
    for name in our_rounds[0]:
        sides = [[one[name] for one in rounds] for rounds in (our_rounds, their_rounds)]
        ratios = [math.log(a / b) for a, b in zip(*sides, strict=True)]
        mean = statistics.fmean(ratios)
        margin = student_t(0.99, ROUNDS - 1) * statistics.stdev(ratios) / math.sqrt(ROUNDS)
        low, change, high = (f"{math.expm1(x):+.1%}" for x in (mean - margin, mean, mean + margin))
        medians = (f"{statistics.median(side):.2f}" for side in sides)
        lines.append([name, *medians, change, f"{low} to {high}"])
        agree &= abs(mean) <= max(margin, math.log(1.05))
    print("\n".join(table(lines)))
    return agree


def main(server_env: str, bench_env: str, tokenizer: str, folder: Path) -> None:
    sys.path.append(str(ROOT))
    from tests.support.real_servers import recorded_server
    from tests.support.vllm_cpu.serve import command_of, environment

    server = command_of(server_env, "--enforce-eager", "-cc", '{"custom_ops": ["none"]}')
    server = [
        *(word for word in server if word != "--skip-tokenizer-init"),
        "--tokenizer",
        tokenizer,
    ]
    bench_variables = environment()
    bench_variables.pop("VLLM_USE_V2_MODEL_RUNNER", None)
    found: dict[str, tuple[list[Figures], list[Figures]]] = {row: ([], []) for row in LOADS}
    with (
        recorded_server(server, folder / "server", environment()) as url,
        (folder / "bench.log").open("w") as log,
        subprocess.Popen(
            [f"{bench_env}/bin/python", "-c", BENCH_LOOP],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=bench_variables,
            text=True,
            bufsize=1,
        ) as bench,
    ):
        options = ["--base-url", url, "--model", "m", "--tokenizer", tokenizer, "--ignore-eos"]
        options += ["--dataset-name=random", "--temperature=0", "--num-warmups=1", "--disable-tqdm"]
        for seed, (number, row) in enumerate((n, row) for n in range(ROUNDS) for row in LOADS):
            file = folder / f"bench-{row}-{number}.json"
            found[row][0].append(ours(url, row, folder / f"accept-{row}-{number}"))
            found[row][1].append(theirs(bench, options, row, seed, file))
    agree = True
    for row, (our_rounds, their_rounds) in found.items():
        print(f"\n{row}: {ROUNDS} rounds")
        error = max(map(formula_error, their_rounds))
        agree &= compare(our_rounds, their_rounds) and error < 1e-9
        print(f"On its samples, our figures are within {error:.0e} of its.")
    sys.exit(None if agree else "A difference is beyond both 5% and the noise.")


if __name__ == "__main__":
    main(*sys.argv[1:4], Path(sys.argv[4]).resolve())
