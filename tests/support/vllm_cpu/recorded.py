"""Runs serve.py, and checks the weights in its recording."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.common import analysed, as_json, run
from tests.support.engine_hooks import weights_from_files
from tests.support.real_servers import own_network

# Each request: its prompts' lengths, and the tokens to generate for each. A step takes 64 at most.
REQUESTS = [([3], 8), ([100], 3), ([5, 6, 7], 6)]


def serve(venv, folder, *flags, compilation=None, env=None, requests=REQUESTS, model=None):
    config = json.dumps({"custom_ops": ["none"]} | (compilation or {}))
    script = [Path(__file__).with_name("serve.py"), venv, folder, json.dumps(requests)]
    result = subprocess.run(
        [*own_network(), sys.executable, *script, *flags, "-cc", config],
        env=os.environ | (env or {}) | ({"TEST_MODEL": str(model)} if model else {}),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    assert result.stderr.endswith(f"Next: gpuprobe report {folder}\n")
    report = as_json("report", folder)
    assert "could not record" not in " ".join(report["caveats"])
    return report


def assert_weights(folder, model, ranks):
    """They are the server's own tensors, and what `--model` makes of its folder. Returns them."""
    recorded = [rank.process.weights for rank in analysed(folder).ranks]
    assert len(recorded) == ranks
    is_tied = json.loads((model / "config.json").read_text())["tie_word_embeddings"]
    for rank, weights in enumerate(recorded):
        assert (weights.source, weights.notes, weights.unused_bytes) == ("recorded", [], 0)
        parts = [weights.outside_layers, *(layer.operators for layer in weights.layers)]
        assert not any("unassigned" in part for part in parts)
        total = sum(weight.bytes for part in parts for weight in part.values())
        own = json.loads((model / f"rank-{rank}.json").read_text())
        assert total == sum(own.values()) + is_tied * own["model.embed_tokens.weight"]

    assert run("report", folder, "--model", model).returncode == 0
    for weights, given in zip(recorded, weights_from_files(folder, model), strict=True):
        assert (given.source, given.architecture) == ("headers", weights.architecture)
        assert (given.layers, given.outside_layers) == (weights.layers, weights.outside_layers)
    return recorded
