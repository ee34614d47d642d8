import runpy

import pytest

from gpuprobe.model.kernels.categories import looks_like_communication
from gpuprobe.model.kernels.collectives import classify, fused_with
from gpuprobe.model.trace import OperationKind
from gpuprobe.readers import read_inputs
from tests.support.collectives.names import BY_PRIMITIVE, NOT_COLLECTIVES, reference_names
from tests.support.common import ROOT, real_trace


def kind_of(name):
    kind = classify(name)[0].name
    return f"FUSED_{fused_with(name).name}" if kind == "NONE" and fused_with(name) else kind


def test_every_name_of_the_reference_list_in_every_spelling():
    kinds = reference_names()
    assert len(kinds) > 250
    assert {name: kind_of(name) for name in kinds} == kinds


def test_a_template_argument_may_give_the_kind():
    assert {name: kind_of(name) for name in BY_PRIMITIVE} == BY_PRIMITIVE


@pytest.mark.parametrize("name", NOT_COLLECTIVES)
def test_a_similar_name_is_compute(name):
    assert kind_of(name) == "NONE"
    assert looks_like_communication(name) == ("allreduce_kernel_v2" in name or "prep_" in name)


@pytest.mark.parametrize(
    "name", ["void mooncake::combine<7168>(void*)", "_ZN4uccl9internode13cached_notifyEPv"]
)
def test_another_librarys_exchange_is_suspect_unless_there_is_one_gpu(name):
    assert looks_like_communication(name) and not looks_like_communication(name, False)


@pytest.mark.slow
def test_no_compute_kernel_of_a_real_trace_is_taken_for_communication():
    names = set()
    for path in (*real_trace("kineto").iterdir(), *real_trace("nsys").glob("*.sqlite")):
        for process in read_inputs([path]).processes:
            ran = process.operations
            used = set(ran.name[ran.kind == OperationKind.KERNEL].tolist())
            names |= {process.names[number] for number in used if number >= 0}
    known = ("nccl", "cross_device_reduce", "all_reduce_kernel", "allreduce_fusion_kernel")
    compute = {name for name in names if not any(word in name for word in known)}
    assert len(compute) > 300
    assert {n for n in compute if kind_of(n) != "NONE" or looks_like_communication(n)} == set()


def test_the_scan_lists_only_what_the_table_lacks(tmp_path, monkeypatch, capsys):
    package = tmp_path / "lib/flashinfer"
    package.mkdir(parents=True)
    (package / "kernels.cuh").write_text(
        "namespace fi {\n"
        "__global__ __launch_bounds__(max(1, N)) void ringAllGatherKernel(int*) {}\n"
        "__global__ void moeA2ADispatchKernel(int*) {}\n"
        "__global__ void rms_kernel(int*) {}\n"
        "// __global__ void old_allreduce(int*) {}\n}\n"
    )
    (package / "ops.py").write_text("@triton.jit\ndef _push_all_to_all(x): ...\n")
    (package / "cut.so").write_bytes(b"\x7fELF\x02")
    main = runpy.run_path(str(ROOT / "scripts/unknown_collectives.py"))["main"]
    monkeypatch.setattr("sys.argv", ["scan", str(tmp_path)])
    assert main() == 1
    output = capsys.readouterr()
    assert [line.split()[0] for line in output.out.splitlines()[1:]] == [
        "fi::ringAllGatherKernel",
        "_push_all_to_all",
    ]
    assert "2 of 4 kernels" in output.out and "cut.so could not be read" in output.err
