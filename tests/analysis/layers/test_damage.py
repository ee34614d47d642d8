"""Where evidence is lost or made up, a name may turn to unassigned, and never to another."""

import random
from dataclasses import replace
from itertools import combinations

import pytest

from gpuprobe.model.operators import Operator
from tests.support.models.architectures import LAYERS, MODELS, NAMES, mistakes, read, renamed

QUICK = ("qwen-moe", "deepseek, sparse")
CHANGES = {
    "deleted": lambda kernel: [],
    "doubled": lambda kernel: [kernel, kernel],
    "renamed": lambda kernel: [renamed(kernel)],
    "joined by a stranger": lambda k: [replace(renamed(k), operator=Operator.UNASSIGNED), k],
}


def each_model(*but):
    names = [name for name in MODELS if name not in but]
    return pytest.mark.parametrize(
        "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in names]
    )


def wrong_names(step):
    return mistakes(step, read(step), may_be_unassigned=True)


@each_model()
@pytest.mark.parametrize("change", CHANGES)
def test_one_kernel(name, change):
    step, layers = MODELS[name], len(LAYERS[name])
    for place, kernel in enumerate(step):
        if kernel.layer in (-1, 0, layers // 2, layers - 1):
            changed = step[:place] + CHANGES[change](kernel) + step[place + 1 :]
            assert wrong_names(changed) == [], (place, kernel)


@each_model()
def test_a_step_cut_off_anywhere(name):
    step = MODELS[name]
    for place in range(1, len(step), 3):
        assert wrong_names(step[:place]) == [], place


# In these two, what is left can be the whole form of another architecture.
@each_model("deepseek, plain kernels", "jamba")
def test_one_operators_kernel_renamed_in_every_layer(name):
    step = MODELS[name]
    for chosen in {(kernel.name, kernel.operator) for kernel in step}:
        changed = [renamed(k) if (k.name, k.operator) == chosen else k for k in step]
        assert wrong_names(changed) == [], chosen


@pytest.mark.parametrize("name", [name for name in MODELS if "topk" in "".join(LAYERS[name])])
def test_a_router_and_experts_with_no_known_name(name):
    moving = NAMES["dispatch"], NAMES["return"]
    step = [
        renamed(k) if k.operator in (Operator.ROUTER, Operator.EXPERTS) or k.name in moving else k
        for k in MODELS[name]
    ]
    assert (wrong_names(step), read(step).layers) == ([], len(LAYERS[name]))


@each_model()
def test_any_order_of_kernels_is_read_without_an_error(name):
    chance, step = random.Random(name), MODELS[name]
    for _ in range(30):
        changed = list(step[: chance.randrange(1, len(step) + 40)])
        for _ in range(chance.randrange(40)):
            place = chance.randrange(len(changed))
            changed[place] = replace(changed[place], name=chance.choice(list(NAMES.values())))
        reading = read(changed)
        assert reading.layer[~reading.is_draft].max() < max(reading.layers, 0.5)


@pytest.mark.parametrize("name", ["llama", "gemma", "mixtral"])
def test_two_kernels_of_a_layer_lost(name):
    step = MODELS[name]
    own = [place for place, kernel in enumerate(step) if kernel.layer == 3]
    for lost in combinations([*own, own[-1] + 1], 2):
        assert wrong_names([k for place, k in enumerate(step) if place not in lost]) == [], lost


def test_a_models_kernels_in_any_order_are_no_model():
    chance, step = random.Random(0), MODELS["qwen3"] * 3
    assert [read(chance.sample(step, len(step))).layers for _ in range(20)] == [0] * 20
