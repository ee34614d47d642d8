"""A trace's own ranges of modules, and its shapes, name the kernels launched within them."""

import json
import sqlite3

import numpy as np
import pytest

import gpuprobe
from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import Scenario, build_schedule
from tests.support.models.architectures import ATTENTION, LAYERS, NAMES, forward
from tests.support.timelines import DECODE
from tests.support.torch_traces import event

MYSTERY = NAMES["mystery"]


def kernels_of(tmp_path, *tree):
    """A node is a kernel's name, or a range's name or event followed by the nodes within it."""
    events, clock = [], iter(range(100, 10**6, 10))

    def add(node):
        start = next(clock)
        if isinstance(node, str):
            events.append(event("cuda_runtime", "cudaLaunchKernel", start, 2, correlation=start))
            events.append(event("kernel", node, start + 3, 5, 0, correlation=start, stream=7))
            return
        own, *inner = node
        for one in inner:
            add(one)
        if isinstance(own, str):
            is_operator = "::" in own
            name = own if is_operator else f"nn.Module: {own}_{start}"
            own = event("cpu_op" if is_operator else "python_function", name, 0, 0)
        events.append(own | {"ts": start, "dur": next(clock) - start})

    add((event("user_annotation", DECODE, 0, 0), *tree))
    path = tmp_path / "trace.json"
    path.write_text(json.dumps({"schemaVersion": 1, "traceEvents": events}))
    return gpuprobe.load(path).kernels


def product(width, kernel):
    return (event("cpu_op", "aten::mm", 0, 0, **{"Input Dims": [[4, 64], [64, width]]}), kernel)


def layer(name, mlp):
    attention = [
        (module, MYSTERY) for module in ("QKVParallelLinear", "Attention", "RowParallelLinear")
    ]
    return (name, ("RMSNorm", MYSTERY), ("LlamaAttention", *attention), mlp)


MLP = (
    "LlamaMLP",
    *((m, MYSTERY) for m in ("MergedColumnParallelLinear", "SiluAndMul", "RowParallelLinear")),
)


def test_modules_name_kernels_whose_own_names_tell_nothing(tmp_path):
    moe = ("SparseMoeBlock", MLP, ("GateLinear", MYSTERY), ("vllm::moe_forward", MYSTERY))
    frame = kernels_of(
        tmp_path,
        ("Qwen2VisionTransformer", layer("Qwen2VisionDecoderLayer", MLP)),
        ("LlamaModel", layer("DenseDecoderLayer", MLP), layer("SparseDecoderLayer", moe)),
        ("RMSNorm", MYSTERY),
        ("LogitsProcessor", NAMES["lookup"], MYSTERY),
    )
    attention = ["norm", "qkv_proj", "attention", "o_proj"]
    assert frame.operator.tolist() == [
        *["unassigned"] * 7,
        *(*attention, "gate_up_proj", "activation", "down_proj"),
        *(*attention, *["shared_experts"] * 3, "router", "experts"),
        *("norm", "unassigned", "lm_head"),
    ]
    assert frame.layer.fillna(-1).tolist() == [-1] * 7 + [0] * 7 + [1] * 9 + [-1] * 3
    assert not frame.inferred.any()


def test_layers_of_a_call_that_began_before_the_trace_have_no_number(tmp_path):
    frame = kernels_of(tmp_path, ("LlamaDecoderLayer", MYSTERY), ("LlamaDecoderLayer", MYSTERY))
    assert frame.layer.isna().all() and frame.operator.isna().all()


def test_shapes_show_products_and_tell_the_router_from_a_gate(tmp_path):
    words = ATTENTION + "norm mm:shared silu:shared mm:shared dot:shared mm:router topk moe"
    step = forward([words] * 4)
    widths = {NAMES["mm"]: 128, NAMES["dot"]: 1}
    plain = kernels_of(tmp_path, *(kernel.name for kernel in step))
    assert "router" not in plain.operator.tolist()
    tree = [product(widths[k.name], MYSTERY) if k.name in widths else k.name for k in step]
    frame = kernels_of(tmp_path, *tree)
    assert frame.operator.tolist() == [kernel.operator.label for kernel in step]
    assert frame.inferred.all()


@pytest.mark.parametrize("shapes", [[], [[1], "ab"], [[1], [2, -3]], {"1": 1}, 7])
def test_strange_shapes_are_passed_over(tmp_path, shapes):
    strange = event("cpu_op", "aten::mm", 0, 0, **{"Input Dims": shapes})
    step = forward(LAYERS["llama"])
    frame = kernels_of(tmp_path, *((strange, kernel.name) for kernel in step))
    assert frame.operator.tolist() == [kernel.operator.label for kernel in step]


@pytest.mark.parametrize("path", ["eager", "full"])
def test_layerwise_nvtx_names_what_was_launched_or_captured_in_it(tmp_path, path):
    scenario = Scenario(path=path, ranks=1, steps=2, layers=3)
    schedule = build_schedule(scenario)
    write_nsys(schedule, trace := tmp_path / "trace.sqlite")
    inferred = gpuprobe.load(trace).kernels
    paths = {
        "qkv_proj": "self_attn.qkv_proj",
        "rope": "self_attn.rotary_emb",
        "attention": "self_attn.attn",
        "activation": "mlp.act_fn",
    }
    first = inferred[inferred["index"] == 0]
    with sqlite3.connect(trace) as db:
        (thread,) = db.execute("SELECT globalTid FROM NVTX_EVENTS").fetchone()
        db.execute("UPDATE StringIds SET value = ? WHERE value LIKE 'synthetic%'", (MYSTERY,))
        if path == "full":
            times = np.broadcast_to(100 + 10 * np.arange(len(first)), (1, len(first)))
            db.execute("CREATE TABLE CUDA_GRAPH_NODE_EVENTS (start, globalTid, graphNodeId)")
            nodes = [(time, thread, 1 << 32 | n) for n, time in enumerate(times[0].tolist())]
            db.executemany("INSERT INTO CUDA_GRAPH_NODE_EVENTS VALUES (?, ?, ?)", nodes)
        else:
            times = schedule.call_start[:, 0]

        def push(module, when, margin):
            text = str({"Module": f"model.model.layers.{module}", "Inputs": [[1, 64]]})
            row = (int(when.min()) - margin, int(when.max()) + margin, thread, text)
            db.execute("INSERT INTO NVTX_EVENTS VALUES (?, ?, 59, ?, NULL, ?)", row)

        for when in times:
            for number in range(3):
                in_layer = (first.layer == number).fillna(False).to_numpy(bool)
                push(40 + number, when[in_layer], 3)
                for operator, module in paths.items():
                    owner = 40 if operator == "rope" else 40 + number
                    push(f"{owner}.{module}", when[in_layer & (first.operator == operator)], 1)
    frame = gpuprobe.load(trace).kernels
    assert frame.layer.equals(inferred.layer + 40)
    is_marked = inferred.operator.isin(paths)
    assert frame.inferred.eq(False).fillna(False).tolist() == is_marked.tolist()
    assert frame.operator[is_marked].equals(inferred.operator[is_marked])
