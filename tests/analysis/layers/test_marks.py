"""A recording's marks fix layers and operators, and what lies between them is inferred."""

from dataclasses import replace

from gpuprobe.model.operators import Operator
from tests.support.models.architectures import DRAFT, MODELS, labels_of, mistakes, renamed

OPAQUE = (Operator.KV_WRITE, Operator.ATTENTION, Operator.EXPERTS)


def compiled(kernel):
    return kernel.operator if kernel.operator in OPAQUE else None


def test_marks_anchor_kernels_whose_names_are_not_known():
    step = [renamed(kernel) if compiled(kernel) else kernel for kernel in MODELS["mixtral"]]
    assert labels_of(step) is None
    labels = labels_of(step, marked=compiled, first_layer=16)
    assert mistakes(MODELS["mixtral"], labels) == []
    assert (labels.source, labels.first_layer, labels.layers.tolist()) == ("recorded", 16, [8])
    assert labels.is_marked.tolist() == [bool(compiled(kernel)) for kernel in step]


def test_marks_alone_give_layers_where_no_name_is_known():
    step = [renamed(kernel) for kernel in MODELS["llama"]]
    labels = labels_of(step, marked=compiled)
    assert labels.layers.tolist() == [8]
    assert mistakes(step, labels) == []
    assert labels.operator.tolist() == [compiled(kernel) or 0 for kernel in step]


def test_what_runs_within_a_custom_operation_keeps_its_own_name():
    holders = {
        **dict.fromkeys(("kv_write", "kv_b_proj", "attention"), Operator.ATTENTION),
        **dict.fromkeys(("router", "shared_experts", "experts"), Operator.EXPERTS),
    }
    step = MODELS["deepseek"]
    labels = labels_of(step, marked=lambda kernel: holders.get(kernel.operator.label))
    assert mistakes(step, labels) == []
    assert set(labels.operator[labels.is_marked]) == {Operator.ATTENTION, Operator.EXPERTS}


def test_marks_number_a_step_that_began_before_the_trace():
    whole = MODELS["llama"]
    labels = labels_of(whole[32:], whole, marked=compiled, first_layer=8)
    assert mistakes(whole[32:] + whole, labels) == []


def test_a_layer_whose_kernels_are_lost_does_not_shift_the_others():
    step = [kernel for kernel in MODELS["llama"] if kernel.layer != 3]
    labels = labels_of(step, marked=compiled)
    assert labels.layers.tolist() == [8]
    assert mistakes(step, labels) == []


def test_a_drafts_marks_add_no_layer():
    step = MODELS["llama"] + [replace(k, layer=8) if k.layer == 0 else k for k in DRAFT]
    labels = labels_of(step, marked=compiled, drafts_are_told=True)
    assert labels.layers.tolist() == [8]
    assert mistakes(MODELS["llama"] + DRAFT, labels) == []


def test_a_mark_of_a_later_release_is_passed_over():
    step = MODELS["llama"]
    labels = labels_of(step, marked=lambda kernel: 99 if compiled(kernel) else None)
    assert mistakes(step, labels) == [] and not labels.is_marked.any()
