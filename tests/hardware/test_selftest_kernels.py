"""kernels.cu under NVIDIA's real compilers, which need no GPU."""

import subprocess

import pytest

from gpuprobe.hardware.workload import plan
from gpuprobe.hardware.workload.nvrtc import SOURCE, Nvrtc
from tests.support.common import real_part

KERNELS = (plan.SPIN_KERNEL, plan.COUNT_KERNEL, plan.ALLREDUCE_KERNEL)
ARCHITECTURES = (90, 120)


@pytest.fixture(scope="module")
def nvrtc():
    return Nvrtc(str(real_part("nvcc/nvidia/cu13/lib/libnvrtc.so.13")))


def assert_is_machine_code(image, architecture):
    assert image.startswith(b"\x7fELF")
    assert f"sm_{architecture}".encode() in image
    for kernel in KERNELS:
        assert f".text.{kernel}\0".encode() in image


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_nvcc_compiles_the_kernels(architecture, tmp_path):
    nvcc, image = real_part("nvcc/nvidia/cu13/bin/nvcc"), tmp_path / "kernels.cubin"
    options = [f"-arch=sm_{architecture}", "-cubin", "--Werror=all-warnings"]
    subprocess.run([nvcc, *options, SOURCE, "-o", image], check=True)
    assert_is_machine_code(image.read_bytes(), architecture)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_nvrtc_compiles_the_kernels(nvrtc, architecture):
    assert_is_machine_code(nvrtc.compile(architecture), architecture)


def test_a_gpu_newer_than_nvrtc_gets_ptx(nvrtc):
    ptx = nvrtc.compile(990)
    assert ptx.endswith(b"\0") and b"%globaltimer" in ptx
    assert all(f".entry {kernel}(".encode() in ptx for kernel in KERNELS)


def test_what_nvrtc_cannot_compile_is_explained(nvrtc, tmp_path):
    with pytest.raises(RuntimeError, match="no longer compiles for sm_35"):
        nvrtc.compile(35)
    (tmp_path / "bad.cu").write_text("__global__ void f() { undeclared(); }")
    with pytest.raises(RuntimeError, match=r"bad\.cu.*undeclared"):
        nvrtc.compile(90, tmp_path / "bad.cu")
