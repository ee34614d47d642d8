"""The shipped library against NVIDIA's real libraries, as far as they run without a GPU."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from gpuprobe.readers import read_inputs
from gpuprobe.record.environment import LIBRARY
from tests.support.common import ROOT, as_json, column, python, real_part, run, steps_of, unwrapped
from tests.support.engine_hooks import marked_collectives

# As root, the driver library may create device files.
AS_UNPRIVILEGED_USER = python("""
    import os, sys
    if os.getuid() == 0:
        folder = os.environ["GPUPROBE_RUN"]
        for path in (folder, folder + "/processes"):
            os.chown(path, 65534, 65534)
        os.setgroups([]), os.setgid(65534), os.setuid(65534)
    os.environ["CUDA_INJECTION64_PATH"] = sys.argv[1]
    os.execv(sys.argv[2], sys.argv[2:])
    """)

without_a_gpu = pytest.mark.skipif(
    os.path.exists("/dev/nvidiactl"), reason="checks what happens on a machine with no GPU"
)


@pytest.fixture(scope="module")
def public():
    """A folder that any user can read, with the driver, our library and a program."""
    driver = real_part("driver/cuda-compat/libcuda.so.1")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for library in (driver, LIBRARY):
            shutil.copy(library, folder)
        source = ROOT / "tests/support/programs/call_cuinit.c"
        subprocess.run(["gcc", source, "-o", folder / "call_cuinit", "-ldl"], check=True)
        for path in (folder, *folder.iterdir()):
            path.chmod(0o755)
        yield folder


def record_cuinit(public, name, *preloaded):
    program = [public / "call_cuinit", *preloaded, public / "libcuda.so.1"]
    command = [*AS_UNPRIVILEGED_USER, public / LIBRARY.name, *program]
    result = run("record", "-o", public / name, "--", *command, env={"CUDA_HOME": "/nowhere"})
    assert result.returncode == 0, result.stderr
    assert result.stdout == "cuInit returned 100 and the program carried on\n"
    assert run("verify", public / name).returncode == 3
    return unwrapped(result.stderr)


@without_a_gpu
def test_the_real_driver_calls_our_entry_point(public):
    said = record_cuinit(public, "no-cupti")
    assert "set GPUPROBE_CUPTI_LIBRARY" in said
    assert "No process attached" not in said


@without_a_gpu
@pytest.mark.parametrize("release", ["12", "13.0", "newest"])
def test_real_cupti_refuses_and_the_program_carries_on(public, nvidia, release):
    source = {
        "12": lambda: real_part("cupti-12/nvidia/cuda_cupti/lib/libcupti.so.12"),
        "13.0": lambda: real_part("cupti-13.0/nvidia/cu13/lib/libcupti.so.13"),
        "newest": lambda: nvidia / "lib/libcupti.so.13",
    }[release]()
    cupti = Path(shutil.copy(source, public))
    cupti.chmod(0o755)
    said = record_cuinit(public, f"cupti-{release}", cupti)
    assert "CUPTI refused, so launches were not watched: cuptiSubscribe returned" in said


def test_the_real_nvtx_package_delivers_its_ranges(tmp_path):
    program = python("""
        import nvtx
        with nvtx.annotate("step[DECODE bs=1]"), nvtx.annotate("inner"):
            pass
        with nvtx.annotate("other"), nvtx.annotate("step[DECODE bs=2]", domain="mine", payload=1):
            pass
        nvtx.push_range("step[EXTEND bs=3]"), nvtx.pop_range()
        nvtx.end_range(nvtx.start_range("step[DECODE bs=4]", domain="mine"))
        nvtx.mark("step[DECODE bs=5]")
        """)
    assert run("record", "-o", tmp_path, "--step", r"step\[", "--", *program).returncode == 0
    rows = steps_of(tmp_path)
    assert column(rows, "requests") == [1, 2, 3, 4]
    assert column(rows, "kind") == ["decode", "decode", "prefill", "decode"]


@pytest.mark.parametrize("release", ["2.21", "2.30"])
def test_real_nccl_delivers_its_ranges_and_sizes(tmp_path, release):
    # With no communicator the calls fail, after they have opened their ranges.
    program = python(f"""
        import ctypes
        nccl = ctypes.CDLL("{real_part(f"nccl-{release}/nvidia/nccl/lib/libnccl.so.2")}")
        FLOAT16, FLOAT32, size = 6, 7, ctypes.c_size_t
        assert nccl.ncclAllReduce(None, None, size(6144), FLOAT16, 0, None, None) != 0
        assert nccl.ncclAllReduce(None, None, size(10), FLOAT32, 0, None, None) != 0
        assert nccl.ncclAllGather(None, None, size(999), FLOAT32, None, None) != 0
        """)
    result = run("record", "-o", tmp_path, "--step", "ncclAll", "--", *program)
    assert result.returncode == 0, result.stderr
    (process,) = read_inputs([tmp_path]).processes
    names = [process.names[name] for name in process.ranges.name]
    assert names == ["ncclAllReduce", "ncclAllReduce", "ncclAllGather"]
    recording = as_json("report", tmp_path)["ranks"][0]["recording"]
    assert (recording["nccl_allreduce_calls"], recording["nccl_allreduce_bytes"]) == (2, 12288 + 40)


@pytest.mark.parametrize("release", ["2.21", "2.30"])
def test_real_nccl_states_the_size_of_each_kind(record, release):
    folder = record(f"""
        import ctypes
        nccl = ctypes.CDLL("{real_part(f"nccl-{release}/nvidia/nccl/lib/libnccl.so.2")}")
        FLOAT32, size = 7, ctypes.c_size_t
        names = "AllGather ReduceScatter Broadcast Reduce Send Recv AlltoAll Gather Scatter".split()
        with step("decode"):
            for count, name in enumerate(names, 1):
                if call := getattr(nccl, "nccl" + name, None):
                    buffers = [None] * (1 if name in ("Send", "Recv") else 2)
                    assert call(*buffers, size(count), FLOAT32, *[None] * 4) != 0
                    gpu.kernel("ncclDevKernel_Generic")
        """)
    kinds = ["allgather", "reduce_scatter", "other", "other", "sendrecv", "sendrecv"]
    kinds += ["all_to_all", "other", "other"] * (release != "2.21")
    expected = [(kind, 4 * count) for count, kind in enumerate(kinds, 1)]
    assert [one[1:3] for one in marked_collectives(folder)] == expected


def test_the_library_links_to_neither_cuda_nor_python_and_exports_only_its_interface():
    dynamic = subprocess.check_output(["readelf", "-d", LIBRARY], text=True)
    assert "NODELETE" in dynamic
    assert not [word for word in ("libcu", "python") if f"[{word}" in dynamic]
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", LIBRARY], text=True).split()
    others = {name for name in symbols[2::3] if not name.startswith("gpuprobe_")}
    assert others == {"InitializeInjection", "InitializeInjectionNvtx2"}
