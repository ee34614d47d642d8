"""Where and when the hooks mark layers, around the imitations of the engines."""

import pytest

from tests.support.common import steps_of
from tests.support.engine_hooks import WORKER, marked_kernels, server_of
from tests.support.recordings import caveats

SGLANG_MODEL = """
from tests.support.programs import fake_modules, fake_sglang
ModelRunner.model = model = fake_modules.sglang_model(gpu.kernel)
def capture_one_shape(self, size):
    before, graph = gpu.launches, gpu.capture(model)
    return gpu.driver.standin_instantiate(graph), gpu.launches - before
DecodeCudaGraphRunner.capture_one_shape = capture_one_shape
fake_sglang.launch = lambda kernels=0, graphs=(): (
    [gpu.replay(graph) for graph in graphs], kernels > 1 and model()
)
"""
LAYER = [
    *[("norm", "norm"), ("gemm", "qkv_proj"), ("rope", "rope"), ("attend", "attention")],
    *[("gemm", "o_proj"), ("gemm", "router"), *[("gemm", "shared_experts")] * 2],
    *[("moe", "experts"), ("add", None)],
]
CAPTURED = [
    *[("see", None, None), ("embed", None, "embedding")],
    *[(name, layer, operator) for layer in (0, 1) for name, operator in LAYER],
]


def only(operators):
    return [one if one[2] in operators else (one[0], None, None) for one in CAPTURED]


def test_sglang_marks_every_module_in_a_capture_and_the_anchors_in_a_window(record):
    program = """
        scheduler.serve(decode(2))
        scheduler.serve(decode(2, refused=True))
        for _ in range(30):
            scheduler.serve(decode(2))
        modules = ModelRunner.model.named_modules(False)
        assert not [name for name, one in modules if "forward" in vars(one)], "the window is over"
        """
    folder = server_of(record)(program, SGLANG_MODEL, prefill="disabled")
    assert marked_kernels(folder)[: 2 * len(CAPTURED)] == CAPTURED + only(["attention", "experts"])
    assert "could not record" not in caveats(folder)


def test_sglangs_compiled_model_is_left_alone(record):
    change = (
        SGLANG_MODEL
        + "ServerArgs.resolve_once = lambda self: vars(self).update(enable_torch_compile=True)"
    )
    program = "scheduler.serve(decode(2)), scheduler.serve(decode(2, refused=True))"
    assert marked_kernels(server_of(record)(program, change, prefill="disabled")) == only([]) * 2


VLLM_MODEL = """
from tests.support.programs.fake_modules import Module, numbered
class Backend:
    def forward(self):
        gpu.kernel("attend")
class CustomOp:
    __module__ = {entry!r}
def attention():
    impl = Backend()
    return Module(lambda: impl.forward(), impl=impl, use_direct_call={is_traced})
def experts():
    moe = Module(lambda: moe._forward_impl(), gate=Module(lambda: gpu.kernel("gemm"), weight=0))
    vars(moe).update(moe_config=None, _forward_entry=CustomOp())
    moe._forward_impl = lambda: (moe.gate(), gpu.kernel("moe"))
    return moe
layers = [Module(attn=attention(), mlp=Module(experts=experts())) for _ in range(2)]
Runner.model, drafter = Module(layers=numbered(layers, 10)), attention()
graphs = {{}}
def capture_graph(whose, descriptor):
    graph = gpu.capture(Runner.model if whose == "target" else drafter)
    graphs[whose] = gpu.driver.standin_instantiate(graph), 6 if whose == "target" else 1
capture.graph = capture_graph
worker = Worker(lambda: gpu.replay(graphs["target"]), draft=lambda: gpu.replay(graphs["draft"]))
compilation = worker.vllm_config.compilation_config
compilation.mode = Fields(name="VLLM_COMPILE")
known = [drafter, *(part for one in layers for part in (one.attn, one.mlp.experts))]
compilation.static_forward_context = dict(enumerate(known))
worker.start()
before = [dict(vars(one)) for one in (*known, *(one.attn.impl for one in layers))]
worker.serve(scheduled(cached=[(1, 2)]), "FULL", 1)
worker.forward = Runner.model
for _ in range(30):
    worker.serve(scheduled(cached=[(1, 2)]), "NONE", 1)
assert before == [vars(one) for one in (*known, *(one.attn.impl for one in layers))]
"""


@pytest.mark.parametrize("is_traced", [False, True])
def test_vllm_marks_the_targets_custom_ops_and_nothing_that_is_traced(record, site, is_traced):
    entry = "builtins" if is_traced else "torch._ops"
    folder = record(WORKER + VLLM_MODEL.format(entry=entry, is_traced=is_traced), env=site())
    parts = ("attend", "attention"), ("gemm", "router"), ("moe", "experts")
    target = [
        (name, None, None) if is_traced else (name, layer, operator)
        for layer in (10, 11)
        for name, operator in parts
    ]
    assert marked_kernels(folder)[:14] == [*target, ("attend", None, None)] * 2
    assert len(steps_of(folder)) == 31 and "could not record" not in caveats(folder)
