"""The recorder counts collectives at launch as the analysis does from GPU records."""

import json
import shutil
from random import Random

import pytest

from tests.support.collectives.names import (
    BY_PRIMITIVE,
    COMBINE,
    DISPATCH,
    NOT_COLLECTIVES,
    SEQUENCES,
    reference_names,
)
from tests.support.common import as_json, steps_of

TIMINGS = pytest.mark.parametrize("timing", ["off", "full"])


def counts(folder):
    return [(row["collectives"], row["allreduces"]) for row in steps_of(folder)]


@pytest.fixture
def launch(record, tmp_path):
    """Records a step for each list of kernels."""

    def launch(steps, timing, replayed=False):
        (path := tmp_path / "steps.json").write_text(json.dumps(steps))
        program = f"""
            import json
            for names in json.load(open({str(path)!r})):
                work = lambda: [gpu.kernel(name) for name in names]
                if {replayed}:
                    gpu.begin_capture(), work()
                    graph = gpu.end_capture(), len(names)
                with step("decode"):
                    gpu.replay(graph) if {replayed} else work()
            """
        return record(program, "--timing", timing)

    return launch


@TIMINGS
@pytest.mark.parametrize("is_reference", [False, True])
@pytest.mark.slow_after_first
def test_each_name_counts_as_its_kind(launch, timing, is_reference):
    own = BY_PRIMITIVE | dict.fromkeys(NOT_COLLECTIVES, "NONE")
    kinds = reference_names() if is_reference else own
    expected = {"ALLREDUCE": (1, 1), "AMBIGUOUS": (1, None), "NONE": (0, 0)}
    expected |= dict.fromkeys(("FUSED_ALLREDUCE", "FUSED_ALL_TO_ALL"), (0, 0))
    found = counts(launch([[name] for name in kinds], timing))
    assert dict(zip(kinds, found, strict=True)) == {
        name: expected.get(kind, (1, 0)) for name, kind in kinds.items()
    }


@TIMINGS
@pytest.mark.parametrize("replayed", [False, True])
def test_several_kernels_count_once(launch, timing, replayed):
    folder = launch([names for names, *_ in SEQUENCES], timing, replayed)
    assert counts(folder) == [tuple(numbers) for _, *numbers in SEQUENCES]


@TIMINGS
def test_an_engines_call_is_one_collective_unless_all_its_kernels_are_local(record, timing):
    program = """
        copy = "_ZN2at6native18elementwise_kernelILi128EEEvi"
        for kind, names in [
            ("allreduce", [copy, "kernel_7f3a", "kernel_7f3b", copy]),
            ("allreduce", [copy, "rms_norm_kernel"]),
            ("allreduce", ["new_allreduce_rmsnorm"]),
            ("allreduce", ["ncclDevKernel_ReduceScatter", "ncclDevKernel_AllGather"]),
            ("allgather", ["ncclDevKernel_Generic"]),
        ]:
            with step("decode"):
                for _ in range(2):
                    with gpu.collective(kind, 64):
                        for name in names:
                            gpu.kernel(name)
        """
    folder = record(program, "--timing", timing)
    assert counts(folder) == [(2, 2), (0, 0), (2, 2), (2, 2), (2, 0)]
    assert [row["allreduce_bytes"] for row in steps_of(folder)] == [128, 0, 128, 128, 0]


def test_all_to_all_kernels_are_communication_in_the_report(launch):
    step = ["gemm", DISPATCH, "gemm", COMBINE, "nvshmemi_alltoall_on_stream_kernel"]
    folder = launch([[*step, "mscclpp::allreduce7<__nv_bfloat16>"]] * 5, "full")
    headlines = as_json("report", folder)["kinds"]["decode"]["headlines"]
    assert headlines["communication"]["ns"]["median"] == 4 * 5000
    assert headlines["compute"]["ns"]["median"] == 2 * 5000


def test_launch_counts_and_gpu_records_agree_on_any_order(launch):
    names = sorted({name for sequence, *_ in SEQUENCES for name in sequence})
    names += ["nvlink_push_kernel", "cross_device_all_gather"]
    random = Random(0)
    steps = [random.choices(random.sample(names, 4), k=8) for _ in range(300)]
    at_launch = counts(folder := launch(steps, "off"))
    shutil.rmtree(folder)
    assert at_launch == counts(launch(steps, "full"))
