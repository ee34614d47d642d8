"""Imitations of the engines under the hooks, and checks of what the hooks record."""

import json
import re
import textwrap

import pytest

from gpuprobe.analysis.steps import analyse
from gpuprobe.loading import Given, add_weights_and_peaks
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.model.operators import Operator
from gpuprobe.readers import read_inputs
from gpuprobe.readers.checkpoint import read_checkpoint
from gpuprobe.readers.recording.sealed.process_file import ProcessFile
from tests.support.common import analysed, pick, steps_of
from tests.support.real_servers import MODEL

# The stand-in GPU has a clock of its own, which the recorder follows. This puts the hooks on it.
ON_GPU_CLOCK = """
import time
time.time_ns = time.monotonic_ns = lambda: gpu.time
"""


def facts_in(folder):
    """Of each process."""
    return [ProcessFile(file).facts for file in folder.glob("processes/*.gprec")]


def weights_from_files(folder, model):
    """What `--model` gives each rank of a recording, had the hooks recorded no weights."""
    trace = read_inputs([folder])
    for process in trace.processes:
        process.weights = None
    analysis = add_weights_and_peaks(analyse(trace), Given(read_checkpoint(model)))
    return [rank.process.weights for rank in analysis.ranks]


def marked_kernels(folder):
    """The name, layer and operator of each timed kernel of the first rank, in order."""
    process = analysed(folder).ranks[0].process
    ran = process.operations.sorted_by(process.operations.start)
    return [
        (process.names[name], None if layer < 0 else layer, None if op < 0 else Operator(op).label)
        for name, layer, op in zip(ran.name, ran.layer.tolist(), ran.operator, strict=True)
        if name >= 0
    ]


def marked_collectives(folder, rank=0):
    """Of each timed operation that has a collective's mark, in order: its name, kind and bytes,
    its group's name and ranks, and the number of its call, counted from 0."""
    process = analysed(folder).ranks[rank].process
    ran = process.operations.sorted_by(process.operations.start)
    ran = ran.take(ran.collective > 0)
    calls = list(dict.fromkeys(ran.collective_call.tolist()))
    return [
        (
            process.names[name] if name >= 0 else "copy",
            Collective(kind).name.lower(),
            None if size < 0 else int(size),
            None if group < 0 else (process.groups[group].name, *process.groups[group].ranks),
            calls.index(call),
        )
        for name, kind, size, group, call in zip(
            ran.name, ran.collective, ran.message_bytes, ran.group, ran.collective_call, strict=True
        )
    ]


def assert_setup(setup, folder, model=MODEL, **settings):
    """Of a real server with the test model, that was given the secret S3CR3T."""
    assert setup["settings"] == settings | {
        "model": str(model),
        "revision": None,
        "dtype": "float32",
        "quantization": None,
        "kv_cache_dtype": "float32",
        "compilation": "NONE",
        "max_model_len": 256,
        "max_num_batched_tokens": 64,
        "prefix_caching": True,
        "vocab_size": json.loads((MODEL / "config.json").read_text())["vocab_size"],
    }
    output = (folder / "output.log").read_text()
    logged = re.search(r"(?:KV cache size: |max_total_num_tokens=)([\d,]+\d)", output)[1]
    assert setup["kv_capacity_tokens"] == int(logged.replace(",", ""))
    assert {"python", "torch", "transformers"} <= set(setup["versions"])
    assert setup["gpus"] is setup["engine"]["ready_ns"] is None
    assert setup["environment"]["NCCL_SECRET"] == "***"
    texts = [ProcessFile(file).texts("facts") for file in folder.glob("processes/*.gprec")]
    assert "S3CR3T" not in str(texts)
    port = setup["command"][-1]
    assert not re.search(rf"\b{port}\b|{re.escape(str(folder))}", str(setup | {"command": None}))


WORKER = "from vllm.v1.worker.gpu_worker import *\n"


both_layouts = pytest.mark.parametrize("old", [False, True], ids=["new", "old"])
DECISION = ["kind", "requests", "tokens", "padded_tokens", "declared_path", "reason", "path"]


def server_of(record):
    def serve(program, change="pass", exit_code=0, **options):
        return record(
            "from tests.support.programs.fake_sglang import *\n"
            f"def change():\n{textwrap.indent(change, '    ')}\n"
            f"scheduler = start(change, gpu=gpu, **{options})\n" + textwrap.dedent(program),
            exit_code=exit_code,
        )

    return serve


def table(folder, names):
    return [tuple(pick(row, names).values()) for row in steps_of(folder)]
