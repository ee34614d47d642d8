"""Layer marks, from a launch or a capture through the stand-in to a kernel's row."""

import pytest

from gpuprobe.engines.native import OPERATORS
from gpuprobe.model.operators import Operator
from gpuprobe.util.columns import UNKNOWN
from tests.support.common import analysed, column, steps_of
from tests.support.engine_hooks import marked_kernels
from tests.support.recordings import caveats, unpack_sample

MODEL = """
    def model(first=0):
        gpu.kernel("embed")
        for layer in first, first + 1:
            with gpu.mark(layer):
                gpu.kernel("norm")
                with gpu.mark(operator="attention"):
                    gpu.kernel("attend")
                gpu.kernel("gemm")
        with gpu.mark(operator="lm_head"):
            gpu.kernel("gemm")
    def captured(first=0):
        return gpu.driver.standin_instantiate(gpu.capture(lambda: model(first))), 8
    def replay(graph):
        with step("decode"):
            gpu.replay(graph)
    """


def one_pass(first=0):
    parts = ("norm", None), ("attend", "attention"), ("gemm", None)
    layers = [(name, layer, op) for layer in (first, first + 1) for name, op in parts]
    return [("embed", None, None), *layers, ("gemm", None, "lm_head")]


UNMARKED = [(name, None, None) for name, _, _ in one_pass()]


def test_the_hooks_number_operators_as_the_model_does():
    assert tuple(operator.label for operator in Operator) == OPERATORS


def test_replayed_and_eager_kernels_carry_their_marks(record):
    folder = record(
        MODEL
        + """
    first, second = captured(), captured(300)
    replay(second), replay(first)
    with step("decode"):
        model(7)
    with step("decode"), gpu.mark(9, "experts"):
        gpu.replay(first)
    """
    )
    assert marked_kernels(folder) == one_pass(300) + one_pass() + one_pass(7) + one_pass()


def test_marks_follow_clones_and_pass_to_no_update_and_no_heir_of_a_handle(record):
    folder = record(
        MODEL
        + """
    clone = gpu.driver.standin_clone(gpu.capture(model))
    graph = gpu.driver.standin_instantiate(clone), 8
    replay(graph)
    updated = captured(2)
    gpu.driver.standin_update(updated[0], gpu.capture(lambda: model(4)))
    replay(updated)
    gone = captured(6)
    replay(gone)
    gpu.driver.standin_destroy_executable(gone[0])
    heir = gpu.graph_of(2)
    assert heir[0] == gone[0]
    replay(heir)
    """
    )
    assert (
        marked_kernels(folder) == one_pass() + UNMARKED + one_pass(6) + [("gemm", None, None)] * 2
    )


def test_a_mark_is_its_threads_alone_and_may_nest_too_deeply(record):
    folder = record("""
        import contextlib, threading
        with step("decode"), gpu.mark(1, "norm"):
            other = threading.Thread(target=gpu.kernel, args=["other"])
            other.start(), other.join()
            with contextlib.ExitStack() as stack:
                for _ in range(40):
                    stack.enter_context(gpu.mark(2, "rope"))
                gpu.kernel("deep")
            gpu.kernel("after")
            with gpu.mark(1 << 20, "rope"):
                gpu.kernel("beyond")
        """)
    assert marked_kernels(folder) == [
        *[("other", None, None), ("deep", None, None)],
        *[("after", 1, "norm"), ("beyond", 1, "rope")],
    ]


@pytest.mark.parametrize(
    "how",
    [
        "cloned-silently",
        "without-handles",
        "absent-from-records",
        "numbered-by-graph",
        "renumbered",
    ],
)
@pytest.mark.slow_after_first
def test_a_false_belief_about_nodes_gives_no_marks_and_never_wrong_ones(record, how):
    program = MODEL + "first, second = captured(), captured(2)\n    replay(first), replay(second)"
    folder = record(program, env={"STANDIN_NODES": how})
    assert marked_kernels(folder) == UNMARKED * 2
    is_noticed = how in ("numbered-by-graph", "renumbered")
    assert ("layers of replayed kernels are inferred" in caveats(folder)) == is_noticed


def test_a_recording_from_before_marks_and_contexts_has_neither(tmp_path):
    folder = unpack_sample(3, tmp_path)
    operations = analysed(folder).ranks[0].process.operations
    assert len(operations) and set(operations.layer) == set(operations.operator) == {UNKNOWN}
    assert set(column(steps_of(folder), "context_tokens")) == {None}
