"""How --model, --bandwidth, --tp and --pp reach each rank."""

from pathlib import Path

import msgspec
import pytest

import gpuprobe
from gpuprobe.loading import Given, Input
from gpuprobe.model.engine import Engine
from gpuprobe.model.selection import Choice
from gpuprobe.model.weights import Peak
from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import Scenario, build_schedule
from gpuprobe.util.errors import GpuprobeError
from tests.support.commands import give_input, invoke, json_of
from tests.support.common import run
from tests.support.models.files import LLAMA, MOE, weights_of, write_config, write_model
from tests.support.timelines import ALLREDUCE, Timeline

SEND = "ncclDevKernel_SendRecv"


@pytest.fixture
def processes(monkeypatch, tmp_path):
    """Of ranks that each run one kernel."""

    def processes(kernel, ranks=1, tp=None, pp=None, fields=LLAMA, process=(), **facts):
        lines = (Timeline(pid=rank, **dict(process)) for rank in range(ranks))
        give_input(monkeypatch, *(one.label(0).call(0).ran(1, 2, kernel) for one in lines), **facts)
        given = Given.read(write_config(tmp_path, fields), None, tp, pp)
        return [rank.process for rank in Input([Path()], None, Choice(), given).summary.ranks]

    return processes


@pytest.mark.parametrize(
    ("kernel", "options", "tp", "layers", "note"),
    [
        ("gemm", {}, 1, [0, 1], None),
        (ALLREDUCE, {"engine": Engine(tensor_parallel=4)}, 4, [0, 1], None),
        (ALLREDUCE, {"world_size": 8}, 8, [0, 1], "world size of 8, the run is taken to be TP=8"),
        (ALLREDUCE, {"ranks": 2}, 2, [0, 1], "2 ranks, the run is taken to be TP=2"),
        (SEND, {"ranks": 2}, 1, [1], "taken to be PP=2"),
        ("gemm", {"ranks": 2}, 1, [0, 1], "each is taken to hold the whole model"),
        (ALLREDUCE, {"tp": 4}, 4, [0, 1], None),
        (ALLREDUCE, {"ranks": 4, "pp": 2}, 2, [1], None),
        (ALLREDUCE, {"world_size": 8, "tp": 4}, 4, [0, 1], "2 replicas"),
    ],
)
def test_the_parallel_sizes(processes, kernel, options, tp, layers, note):
    weights = processes(kernel, **options)[-1].weights
    assert weights.layers[0].operators["o_proj"].parameters == 256 * 256 / tp
    assert [layer.index for layer in weights.layers] == layers
    assert note in weights.notes[0] if note else not weights.notes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give the tensor-parallel size with --tp N"),
        ({"tp": 2, "engine": Engine(tensor_parallel=4)}, "the engine says that it was 4"),
        ({"tp": 4, "world_size": 6}, "world size is 6"),
        ({"pp": 2}, "give --tp N as well"),
        ({"pp": 2, "world_size": 3}, "give a number that divides that"),
        ({"tp": 0}, "give a number of ranks"),
    ],
)
def test_sizes_are_not_guessed(processes, options, message):
    with pytest.raises(GpuprobeError, match=message):
        processes(ALLREDUCE, **options)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (LLAMA | {"num_hidden_layers": 3}, "it has 3 layers, and the recording has 2"),
        (MOE, "layer 0 has MLA and no experts, and the recording's has attention"),
        (LLAMA | {"intermediate_size": 512}, "gate_up_proj of layer 0 takes 524,288 bytes"),
        (LLAMA | {"quantization_config": {"quant_method": "fp8"}}, "qkv_proj of layer 0"),
        (LLAMA | {"vocab_size": 2000}, "its lm_head takes"),
    ],
)
def test_recorded_weights_are_kept_and_must_agree(processes, tmp_path, fields, message):
    recorded = msgspec.structs.replace(weights_of(write_config(tmp_path)), source="recorded")
    assert processes("gemm", process={"weights": recorded})[0].weights is recorded
    with pytest.raises(GpuprobeError, match=f"not the model that was recorded: .*{message}"):
        processes("gemm", fields=fields, process={"weights": recorded})


def test_the_table_of_gpus_needs_no_model(monkeypatch):
    give_input(monkeypatch, Timeline(gpu_name="NVIDIA L4").label(0).call(0).ran(1, 2))
    assert Input([Path()], None, Choice()).summary.ranks[0].process.peak == Peak(300e9, "table")


@pytest.fixture
def synthetic(tmp_path):
    scenario = Scenario(ranks=2, layers=4, steps=6)
    write_nsys(build_schedule(scenario), tmp_path / "trace.sqlite")
    scenario.model.write_config(tmp_path / "config.json")
    return scenario, tmp_path / "trace.sqlite", tmp_path / "config.json"


def test_the_command_and_the_api_give_the_known_bytes(synthetic):
    scenario, trace, config = synthetic
    own = json_of("report", trace)["kinds"]["decode"]["model"]
    assert (own["peak_bytes_per_s"], own["peak_source"]) == (scenario.peak_bytes_per_s, "nsys")
    document = json_of("report", trace, "--model", config, "--bandwidth", "2 TB/s")
    assert document == gpuprobe.load(trace, model=str(config), bandwidth=2e12).report_dict()
    model = document["kinds"]["decode"]["model"]
    assert (model["peak_bytes_per_s"], model["peak_source"]) == (2e12, "given")
    read = {one["name"]: one["bytes_per_step"] for one in model["operators"]}
    assert read["qkv_proj"] == 4 * scenario.bytes_read["qkv_proj"]


def test_bad_options_exit_2(synthetic):
    for options in ("--tp", 2), ("--bandwidth", 936), ("--model", synthetic[1]):
        result = run("report", synthetic[1], *options)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_report_does_not_overwrite_the_model(synthetic, name):
    _, trace, config = synthetic
    (write_model(config.parent / "model") / "tokenizer.json").write_text("{}")
    for given in (folder := config.parent / "model"), folder / "config.json":
        with pytest.raises(GpuprobeError, match="part of the model"):
            invoke("report", trace, "--model", given, "-o", folder / name)


def test_it_may_replace_an_earlier_report_beside_the_model(synthetic):
    _, trace, config = synthetic
    (report := config.with_name("report.json")).write_text("earlier")
    invoke("report", trace, "--model", config.parent, "-o", report)
    assert '"schema"' in report.read_text()
