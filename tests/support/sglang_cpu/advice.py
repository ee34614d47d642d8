"""Gives flags to SGLang's real parser, and says what they resolve to.

Runs in SGLang's environment. Argument: a JSON list of lists of flags. Prints a JSON list.
"""

import argparse
import json
import sys
from pathlib import Path

from sglang.srt.server_args import ServerArgs

MODEL = Path(__file__).resolve().parents[1] / "vllm_cpu/model"
USUAL = ["--model-path", str(MODEL), "--device", "cuda", "--skip-tokenizer-init"]


def outcome_of(parser, flags):
    given = ServerArgs.from_cli_args(parser.parse_args([*USUAL, *flags]))
    if hasattr(given, "resolve_once"):
        from sglang.srt.arg_groups.overrides import resolved_view

        given.resolve_once()
        resolved = resolved_view(given)
        backend, sizes = (getattr(resolved.cuda_graph_config.decode, n) for n in ("backend", "bs"))
    else:
        resolved, sizes = given, given.cuda_graph_bs
        backend = "disabled" if given.disable_cuda_graph else "full"
    planned = ("tp_size", "quantization", "speculative_algorithm", "speculative_num_draft_tokens")
    return {
        "backend": backend,
        "sizes": sizes,
        "max_requests": resolved.max_running_requests,
        "plan": [getattr(resolved, name) for name in planned],
    }


def outcomes(cases):
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return [outcome_of(parser, ["--attention-backend", "triton", *f]) for f in json.loads(cases)]


if __name__ == "__main__":
    print(json.dumps(outcomes(sys.argv[1])))
