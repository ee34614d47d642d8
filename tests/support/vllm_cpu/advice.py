"""Gives flags to vLLM's real parser, and says what its config makes of them.

Runs in the vLLM environment. Argument: a JSON list of lists of flags. Prints a JSON list.
"""

import json
import sys
from pathlib import Path

USUAL = ["--skip-tokenizer-init", "--max-model-len", "256", "--max-num-batched-tokens", "1024"]


def keep_graphs_on():
    from vllm.platforms import current_platform

    platform = type(current_platform)
    platform.check_and_update_config = classmethod(lambda cls, config: None)
    platform.support_static_graph_mode = classmethod(lambda cls: True)
    platform.get_global_graph_pool = lambda self: None


def config_of(*flags):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    model = ["--model", str(Path(__file__).with_name("model"))]
    arguments = parser.parse_args([*model, *USUAL, *flags])
    return EngineArgs.from_cli_args(arguments).create_engine_config()


def print_outcomes(cases):
    outcomes = []
    for flags in json.loads(cases):
        config = config_of(*flags)
        compilation, backend = config.compilation_config, config.attention_config.backend
        requests = getattr(compilation, "decode_cudagraph_capture_request_sizes", None)
        outcomes.append(
            {
                "mode": compilation.cudagraph_mode.name,
                "sizes": requests or compilation.cudagraph_capture_sizes,
                "max_num_seqs": config.scheduler_config.max_num_seqs,
                "async": config.scheduler_config.async_scheduling,
                "backend": backend and backend.name,
            }
        )
    print(json.dumps(outcomes))


if __name__ == "__main__":
    keep_graphs_on()
    print_outcomes(sys.argv[1])
