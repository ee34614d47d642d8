"""Records real SGLang on the CPU, sends it requests, and kills its scheduler.

Run it as a module. Arguments: the SGLang environment, the run folder, the requests as JSON, then
flags for the server.
"""

import json
import sys
from pathlib import Path

from tests.support.real_servers import MODEL, offline_environment, post, prompts_of, recorded_server

HERE = Path(__file__).resolve().parent


def environment():
    return offline_environment() | {
        "SGLANG_USE_CPU_ENGINE": "1",
        # Without it, SGLang looks for its own address by aiming a socket at a public one.
        "SGLANG_HOST_IP": "127.0.0.1",
        # Otherwise each health check generates a token, and adds steps.
        "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
        "TORCHDYNAMO_DISABLE": "1",
        "PYTHONPATH": str(HERE / "placeholder"),
    }


def generate(url, number, prompt_lengths, new_tokens):
    sampling = {"max_new_tokens": new_tokens, "ignore_eos": True, "temperature": 0}
    body = {"input_ids": prompts_of(number, prompt_lengths), "sampling_params": sampling}
    counts = [answer["meta_info"]["completion_tokens"] for answer in post(f"{url}/generate", body)]
    assert counts == [new_tokens] * len(prompt_lengths), counts


def main(venv, folder, requests, *flags):
    speculates = "--speculative-algorithm" in flags
    launcher = "tests.support.sglang_cpu.speculate" if speculates else "sglang.launch_server"
    command = [
        *(f"{venv}/bin/python", "-m", launcher, "--model-path", MODEL),
        *("--load-format", "dummy", "--skip-tokenizer-init", "--dtype", "float32"),
        *("--device", "cpu", "--attention-backend", "torch_native"),
        *("--sampling-backend", "pytorch", "--grammar-backend", "none", "--skip-server-warmup"),
        *("--context-length", "256", "--max-total-tokens", "2048", "--chunked-prefill-size", "64"),
        *flags,
    ]
    with recorded_server(command, folder, environment()) as url:
        for number, request in enumerate(json.loads(requests)):
            generate(url, number, *request)


if __name__ == "__main__":
    main(*sys.argv[1:])
