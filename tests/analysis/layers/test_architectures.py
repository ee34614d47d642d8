"""Synthetic steps, whose layers and operators are known by construction."""

from dataclasses import replace

import numpy as np
import pytest

from gpuprobe.analysis.layers import label_kernels, read_step
from gpuprobe.model.operators import Operator
from tests.support.models.architectures import (
    ATTENTION,
    DRAFT,
    EMBED,
    HEAD,
    LAYERS,
    LLAMA,
    MLP,
    MODELS,
    forward,
    kernels,
    labels_of,
    mistakes,
    rank_of,
    renamed,
)

TARGET = MODELS["llama"]


def unassigned(step):
    return [replace(kernel, operator=Operator.UNASSIGNED, layer=-1) for kernel in step]


@pytest.mark.parametrize("name", MODELS)
def test_every_kernel_gets_its_layer_and_operator(name):
    labels = labels_of(MODELS[name])
    assert labels.layers.tolist() == [len(LAYERS[name])]
    assert mistakes(MODELS[name], labels) == []
    assert labels.source == "inferred" and not labels.is_marked.any()


@pytest.mark.parametrize("name", ["llama", "glm", "deepseek"])
@pytest.mark.parametrize(
    ("before", "after"), [(EMBED, "send"), ("lookup send", "send"), ("send", HEAD)]
)
def test_a_pipeline_stage_numbers_its_own_layers(name, before, after):
    step = forward(LAYERS[name], before, after)
    labels = labels_of(step)
    assert labels.layers.tolist() == [len(LAYERS[name])]
    assert mistakes(step, labels) == []


@pytest.mark.parametrize("are_told", [False, True])
@pytest.mark.parametrize(
    "step", [TARGET + DRAFT * 3, DRAFT * 2 + TARGET + DRAFT], ids=["vllm", "sglang"]
)
def test_a_drafts_layers_are_not_the_targets(step, are_told):
    labels = labels_of(step, drafts_are_told=are_told)
    assert labels.layers.tolist() == [8]
    assert mistakes(step, labels) == []
    # What comes before a step's first layer may be either model's.
    first = 0 if are_told else 4
    assert labels.is_draft.tolist()[first:] == [kernel.is_draft for kernel in step[first:]]


def test_a_draft_as_deep_as_the_target_is_known_by_its_time():
    rank = rank_of(TARGET * 2)
    operations = rank.work.operations
    end = np.where(np.arange(len(operations)) < len(TARGET), operations.end, operations.start + 900)
    quick = replace(rank, work=replace(rank.work, operations=replace(operations, end=end)))
    assert not label_kernels(rank).is_draft.any()
    assert label_kernels(quick).is_draft.tolist() == [False] * len(TARGET) + [True] * len(TARGET)


@pytest.mark.parametrize("decoder", ["llama", "transformers", "qwen3-next"])
@pytest.mark.parametrize("merger", ["ln mm gelu mm", "norm mm"])
def test_a_deeper_vision_encoder_is_not_the_model(decoder, merger):
    encoder = unassigned(kernels("mm " + "ln mm rope fa mm add ln mm gelu mm add " * 27 + merger))
    step = encoder + MODELS[decoder]
    labels = labels_of(step)
    assert labels.layers.tolist() == [len(LAYERS[decoder])]
    assert mistakes(step, labels) == []


@pytest.mark.parametrize(
    "words",
    [
        "mm relu mm relu mm softmax " * 4,
        "lookup " + "norm mm conv mm mm ssm mm " * 8 + HEAD,
        LLAMA * 8 + "mm backward mm " * 8,
        "ln mm fa mm ln mm fa mm ln mm gelu mm " * 8,
        "fa " * 8,
        "norm fa " * 8,
        "kv mm norm " * 8,
    ],
    ids=["mlp", "mamba", "training", "diffusion", "attention alone", "no products", "no attention"],
)
def test_what_is_no_language_model_gets_no_layers(words):
    assert labels_of(kernels(words)) is None


def test_mixers_with_no_known_name_are_still_counted():
    linear = (Operator.LINEAR_CONV, Operator.LINEAR_ATTENTION)
    step = [renamed(k) if k.operator in linear else k for k in MODELS["qwen3-next"]]
    labels = labels_of(step)
    assert labels.layers.tolist() == [12]
    assert mistakes(step, labels, may_be_unassigned=True) == []
    assert labels.layer[labels.operator == Operator.ROUTER].tolist() == list(range(12))


@pytest.mark.parametrize("operator", ["attention", "norm", "activation", "kv_write", "o_proj"])
def test_one_unknown_name_costs_no_other_projection(operator):
    step = [renamed(k) if k.operator.label == operator else k for k in TARGET]
    assert mistakes(step, labels_of(step)) == []


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        pytest.param("norm mm:lm_head", 1, id="by its time"),
        pytest.param("norm lookup mm softmax argmax", 1, id="a token is picked"),
        pytest.param("norm mm:qkv", 0, id="a layer that is cut off"),
        pytest.param("norm lookup mm", 0, id="a reward"),
        pytest.param("norm lookup mm sigmoid", 0, id="a score"),
        pytest.param("norm lookup mm softmax", 0, id="classes"),
    ],
)
def test_the_last_product_is_the_lm_head_only_by_evidence(after, expected):
    labels = labels_of(forward([ATTENTION + MLP] * 4, after=after))
    assert (labels.operator == Operator.LM_HEAD).sum() == expected
    assert (Operator.SAMPLER in labels.operator) == ("argmax" in after)


def test_a_step_that_the_trace_cuts_keeps_only_the_numbers_that_are_sure():
    late, early = TARGET[32:], TARGET[:47]
    labels = labels_of(late, TARGET, TARGET, early)
    assert labels.layers.tolist() == [5, 8, 8, 5]
    assert set(labels.layer[: len(late)]) == {-1}
    assert mistakes(late + TARGET * 2 + early, labels, may_be_unassigned=True) == []
    assert labels.layer[-len(early) :].max() == 4


def test_only_the_chosen_steps_are_labelled():
    labels = label_kernels(rank_of(TARGET, TARGET), np.array([False, True]))
    assert labels.layers.tolist() == [0, 8]
    assert not labels.operator[: len(TARGET)].any()
    assert mistakes(TARGET, labels, first_row=len(TARGET)) == []
    assert label_kernels(rank_of(TARGET), np.array([False])) is None


def test_steps_whose_streams_interleave_differently_are_read_once(monkeypatch):
    readings = []
    monkeypatch.setattr(
        "gpuprobe.analysis.layers.read_step", lambda *given: readings.append(1) or read_step(*given)
    )
    one = MODELS["deepseek"]
    other = list(one)
    for place, kernel in enumerate(one):
        if kernel.stream != one[0].stream:
            other[place : place + 2] = other[place + 1], other[place]
    assert mistakes(one + other + one, labels_of(one, other, one)) == []
    assert len(readings) == 1
    assert mistakes(other, labels_of(other)) == []


@pytest.mark.parametrize("name", ["llama", "deepseek", "qwen3-next"])
@pytest.mark.parametrize("stray", ["kv", "fa", "delta"])
def test_work_on_the_caches_around_the_model_is_no_layer(name, stray):
    step = forward(LAYERS[name], f"{stray}:unassigned {EMBED}", f"{HEAD} {stray}:unassigned")
    labels = labels_of(step)
    assert labels.layers.tolist() == [len(LAYERS[name])]
    assert mistakes(step, labels) == []


@pytest.mark.parametrize(
    "inputs",
    [
        "mm:qkv_a norm norm mm:q_b mm:kv_b",
        "mm:qkv_a norm mm:q_b mm:qkv_a norm mm:kv_b",
        "~mm:q_b ~mm:qkv_a norm mm:kv_b",
        "~mm:qkv_a norm ~mm:q_b norm ~mm:kv_b",  # Q, K and V of transformers look the same.
    ],
)
def test_a_prefill_of_mla_in_plain_kernels_is_not_taken_for_qkv(inputs):
    step = forward([f"norm {inputs} rope fa mm:o " + MLP] * 6)
    labels = labels_of(step)
    assert labels.layers.tolist() == [6] and mistakes(step, labels) == []
