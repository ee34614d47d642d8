"""The facts that a pasted report begins with, and the labels of its means."""

from pathlib import Path

import pytest

import gpuprobe
from gpuprobe.model.trace import CallKind, Configuration, OperationKind
from gpuprobe.render.text.heading import heading_facts
from gpuprobe.render.text.report import render_report
from gpuprobe.synthetic.schedule import Scenario
from gpuprobe.util.short_names import input_names, model_name
from tests.support.commands import give_input, text_of
from tests.support.common import ROOT, real_trace, unwrapped
from tests.support.served_steps import US, Served, in_lockstep, report_of, vllm
from tests.support.timelines import Timeline

SAMPLES = ROOT / "docs/guides/samples"


def facts_of(path, **options):
    return heading_facts(gpuprobe.load(path, **options).report)


def test_the_report_begins_with_what_it_is_of(monkeypatch):
    ranks = [Served(rank, gpu_name="NVIDIA H100").steps(50) for rank in range(2)]
    served = Configuration(settings={"model": "/home/ada/models/Qwen3-8B/"})
    facts = {"engine": vllm(), "configurations": [served], "world_size": 8, "synthetic": True}
    give_input(monkeypatch, *ranks, **facts)
    notice, *heading = text_of("report", "/home/ada/run").splitlines()[:3]
    assert notice.startswith("SYNTHETIC DATA")
    assert heading == [
        "Input: run | Engine: vllm 0.35.0 | Model: Qwen3-8B | GPUs: NVIDIA H100 (2 of 8 ranks)",
        "Time: 500.0 ms of steps",
    ]
    assert facts_of("run", index=range(10))["Time"] == "100.0 ms of steps"


def test_what_an_input_does_not_say_is_not_known(monkeypatch):
    give_input(monkeypatch, Timeline())
    unknown = dict.fromkeys(("Engine", "Model", "GPUs", "Time"), "not known")
    assert facts_of(list("abcde")) == {"Input": "a, b, c and 2 more", **unknown}


def test_unlike_gpus_are_each_named():
    names = ["A100", "H100\x1b[2J", "A100"]
    report = report_of(*(Served(n, gpu_name=name).steps(3) for n, name in enumerate(names)))
    assert heading_facts(report)["GPUs"] == r"A100 (2 ranks), H100\x1b[2J (1 rank)"


def test_a_log_alone_gives_its_model_and_its_length():
    facts = facts_of(SAMPLES / "hung.log")
    assert (facts["Model"], facts["Time"]) == ("m", "4m20s of log")


def test_a_given_model_is_not_passed_off_as_the_inputs(monkeypatch, tmp_path):
    give_input(monkeypatch, Served().steps(3))
    (folder := tmp_path / "tiny").mkdir()
    Scenario().model.write_config(folder / "config.json")
    assert facts_of("x", model=folder)["Model"] == "tiny (from --model)"
    assert facts_of("x", model=folder / "config.json")["Model"] == "LlamaForCausalLM (from --model)"


def test_sglang_is_not_called_vllm_for_having_its_labels_too():
    facts = facts_of(real_trace("kineto/sglang-decode-rocm.json.gz"))
    assert (facts["Engine"], facts["GPUs"]) == ("sglang", "AMD Instinct MI300X (1 rank)")
    assert facts["Time"].startswith("2026-05-") and facts["Time"].endswith("(473.8 ms)")


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("Qwen/Qwen3-8B", "Qwen/Qwen3-8B"),
        ("./qwen", "qwen"),
        ("/home/ada/.cache/hub/models--Qwen--Qwen3-8B/snapshots/67db", "Qwen/Qwen3-8B"),
        ("s3://ada:word@bucket/team/qwen?signature=a/b", "qwen"),
        ("https://ada:word@host", "host"),
        ("https://host/team/qwen/?signature=abc", "qwen"),
    ],
)
def test_a_models_name_has_no_folder(given, name):
    assert model_name(given) == name


def test_inputs_keep_only_the_folders_that_tell_them_apart(monkeypatch, tmp_path):
    paths = map(Path, ["/home/ada/a/run", "/home/ada/b/run", "/home/ada/b/run", "/x/\udcff.log"])
    assert input_names(list(paths)) == ["a/run", "b/run", "\ufffd.log"]
    monkeypatch.chdir(tmp_path)
    assert input_names([Path()]) == [tmp_path.name]


@pytest.mark.parametrize(
    ("compute", "said"),
    [
        ([1000] * 3 + [5000], "Slower steps lift the mean step to 2.06 ms, from a median of 1.06"),
        ([5000] * 3 + [1000], "Faster steps lower the mean step to 4.06 ms, from a median of 5.06"),
        ([1000, 1010], None),
    ],
)
def test_a_mean_step_far_from_the_median_is_explained(compute, said):
    text = render_report(report_of(*in_lockstep(*[{"compute": compute}] * 2, steps=9)))
    assert said in text if said else "the mean step" not in text


def test_hidden_kernels_are_called_a_mean_though_none_is_seen():
    line = Timeline()
    for step in range(4):
        line.label(step * 2000 * US).call(step * 2000 * US + 1, kind=CallKind.GRAPH)
        line.ran(
            step * 2000 * US + 9, (step * 2000 + 1000) * US, "", kind=OperationKind.OPAQUE_GRAPH
        )
    assert "with a mean of 1.00 ms of hidden kernels" in render_report(report_of(line))


def test_mambas_hidden_kernels_fit_the_mean_step_beside_them():
    text = unwrapped(text_of("report", real_trace("nsys/mamba-graph-level.sqlite")))
    assert (
        "Slower steps lift the mean step to 15.74 ms, from a median of 13.48 ms. "
        "Kernel time (means): 15.64 ms of hidden kernels"
    ) in text


def test_a_breakdown_with_a_long_reason_keeps_to_the_terminals_width():
    text = text_of("report", SAMPLES / "run", "--all")
    assert "no collective was recognised" in text
    assert max(map(len, text.splitlines())) <= 100
