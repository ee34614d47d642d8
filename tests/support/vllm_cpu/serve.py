"""Records real vLLM on the CPU, sends it requests, and stops it so that its workers are killed.

Arguments: the vLLM environment, the run folder, the requests as JSON, then flags for `vllm serve`.
The model is the folder TEST_MODEL, or has two layers and random weights. Run it in a network
namespace of its own where one can be had: it then has loopback and nothing else.
"""

import json
import os
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parents[2]))  # This file also runs as a script.
from tests.support.real_servers import MODEL, offline_environment, post, prompts_of, recorded_server  # noqa: E402
from tests.support.vllm_cpu.stalling import stop_each_rank  # noqa: E402

# At TP=2 even an eager server builds C++ in its first step, for minutes on a new, busy machine.
NO_COMPILER = {"TORCHDYNAMO_DISABLE": "1"}


def environment():
    return offline_environment() | {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "PYTHONPATH": str(HERE / "plugin"),
    }


def complete(url, number, prompt_lengths, new_tokens):
    prompts = prompts_of(number, prompt_lengths)
    body = {"model": "m", "prompt": prompts, "max_tokens": new_tokens, "ignore_eos": True}
    body["temperature"] = 0  # Random sampling takes seconds in Triton's interpreter.
    usage = post(f"{url}/v1/completions", body)["usage"]
    assert usage["completion_tokens"] == new_tokens * len(prompts), usage


def command_of(venv, *flags):
    saved = os.environ.get("TEST_MODEL")
    return [
        *(f"{venv}/bin/vllm", "serve", saved or MODEL, "--served-model-name", "m"),
        *(
            "--load-format",
            "auto" if saved else "dummy",
            "--skip-tokenizer-init",
            "--dtype",
            "float32",
        ),
        *("--max-model-len", "256", "--max-num-batched-tokens", "64", "--max-num-seqs", "8"),
        *flags,
    ]


def main(venv, folder, requests, *flags):
    with recorded_server(command_of(venv, *flags), folder, environment()) as url:
        for number, request in enumerate(json.loads(requests)):
            complete(url, number, *request)
        if tokens := int(os.environ.get("TOKENS_OF_A_STALL", 0)):
            stop_each_rank(Path(folder), lambda rank: complete(url, 5 + rank, [3], tokens))


if __name__ == "__main__":
    main(*sys.argv[1:])
