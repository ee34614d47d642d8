"""Whether `gpuprobe accept` and `vllm bench serve` give the same latency for one server and load.

Run from a checkout that is installed with its `test` extra, in a network of its own:

    unshare --map-root-user --net env OWN_NETWORK=1 python scripts/bench/latency_agreement.py \
        SERVER_ENV BENCH_ENV TOKENIZER FOLDER

The environments are vLLM's, as .ci/install-real-parts makes them. The server runs the tests' model
on the CPU, and TOKENIZER is a folder with that of HuggingFaceTB/SmolLM2-135M-Instruct, whose
vocabulary has the same size. The two tools take turns, and their results stay in FOLDER.
"""

import json
import os
import statistics
import subprocess
import sys
from itertools import accumulate
from pathlib import Path

import msgspec

from gpuprobe.acceptance.latency import Timed, measure
from gpuprobe.render.terminal import table

ROOT = Path(__file__).resolve().parents[2]
ROUNDS, PROMPT, ANSWER = 3, 48, 128
# Concurrency, requests in one of accept's repeats, and its repeats. vLLM is sent as many in all.
LOADS = {"single": (1, 2, 4), "batch": (8, 8, 3)}
THROUGHPUTS = ("request_throughput", "output_throughput", "total_token_throughput")
TIMES = [(figure, name) for name in ("ttft", "tpot", "itl") for figure in ("median", "mean")]
Figures = dict[str, float]


def as_vllm_names(latency: dict) -> Figures:
    times = {f"{figure}_{name}_ms": latency[f"{name}_ms"][figure] for figure, name in TIMES}
    return times | {name: latency[name] for name in THROUGHPUTS}


def ours(url: str, row: str, folder: Path) -> Figures:
    command = [sys.executable, "-m", "gpuprobe", "accept", "-o", folder, "--url", url]
    command += ["--workload", row, f"--repeats={LOADS[row][2]}", "--concurrency=8"]
    command += [f"--input-tokens={PROMPT}", f"--output-tokens={ANSWER}", "--format=json"]
    (result,) = json.loads(subprocess.run(command, capture_output=True).stdout)["rows"]
    assert result["status"] != "failed", result["reason"]
    return as_vllm_names(result["latency"])


def theirs(command: list, row: str, seed: int, file: Path, env: dict[str, str]) -> dict:
    lanes, requests, repeats = LOADS[row]
    load = [f"--max-concurrency={lanes}", f"--num-prompts={requests * repeats}", f"--seed={seed}"]
    load += [f"--random-input-len={PROMPT}", f"--random-output-len={ANSWER}"]
    saving = ["--save-result", f"--result-dir={file.parent}", f"--result-filename={file.name}"]
    saving += ["--save-detailed"] * ("detailed" in file.name)
    subprocess.run([*command, *load, *saving], env=env, check=True, stdout=subprocess.DEVNULL)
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


def comparison(our_rounds: list[Figures], their_rounds: list[Figures]) -> list[str]:
    lines = [["", "gpuprobe", "range", "vllm bench", "range", "difference"]]
    for name in our_rounds[0]:
        sides = [[one[name] for one in rounds] for rounds in (our_rounds, their_rounds)]
        medians = list(map(statistics.median, sides))
        cells = [
            cell
            for median, side in zip(medians, sides, strict=True)
            for cell in (f"{median:.2f}", f"{min(side):.2f}-{max(side):.2f}")
        ]
        lines.append([name, *cells, f"{medians[0] / medians[1] - 1:+.1%}"])
    return table(lines)


def main(server_env: str, bench_env: str, tokenizer: str, folder: Path) -> None:
    sys.path.append(str(ROOT))
    from tests.servers import recorded_server
    from tests.vllm_cpu.serve import command_of, environment

    server = command_of(server_env, "--enforce-eager", "-cc", '{"custom_ops": ["none"]}')
    server = [
        *(word for word in server if word != "--skip-tokenizer-init"),
        "--tokenizer",
        tokenizer,
    ]
    bench_variables = environment()
    bench_variables.pop("VLLM_USE_V2_MODEL_RUNNER", None)
    found: dict[str, tuple[list[Figures], list[Figures]]] = {row: ([], []) for row in LOADS}
    with recorded_server(server, folder / "server", environment()) as url:
        bench = [f"{bench_env}/bin/vllm", "bench", "serve", "--base-url", url, "--model", "m"]
        bench += ["--tokenizer", tokenizer, "--dataset-name=random", "--ignore-eos"]
        bench += ["--temperature=0", "--num-warmups=2", "--disable-tqdm"]
        for seed, (number, row) in enumerate((n, row) for n in range(ROUNDS) for row in LOADS):
            file = folder / f"bench-{row}-{number}{'' if number else '-detailed'}.json"
            found[row][0].append(ours(url, row, folder / f"accept-{row}-{number}"))
            found[row][1].append(theirs(bench, row, seed, file, bench_variables))
    for row, (our_rounds, their_rounds) in found.items():
        print(f"\n{row}: medians of {ROUNDS} rounds, at a load average of {os.getloadavg()[1]:.1f}")
        print("\n".join(comparison(our_rounds, their_rounds)))
        print(
            f"On its samples, our figures are within {formula_error(their_rounds[0]):.0e} of its."
        )


if __name__ == "__main__":
    main(*sys.argv[1:4], Path(sys.argv[4]).resolve())
