"""Builds the recorder and its two helpers: plain libraries that link to no Python or CUDA."""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

FLAGS = [
    *("-std=c++17", "-O2", "-Wall", "-Wextra", "-Wshadow", "-fPIC", "-pthread"),
    "-fvisibility=hidden",
]
LINK_FLAGS = [
    *("-shared", "-Wl,-z,defs"),
    # CUPTI keeps calling a library that has been unloaded.
    "-Wl,-z,nodelete",
    # Unused parts of libstdc++ would ask for a newer glibc than a container may have.
    "-Wl,--gc-sections",
]


def nvidia_headers() -> str:
    for entry in sys.path:
        folder = Path(entry, "nvidia", "cu13", "include")
        if (folder / "cupti.h").exists():
            return str(folder)
    raise CompileError(
        "NVIDIA's header wheels are missing. Build with pip's default build isolation, "
        "or install the packages under [build-system] in pyproject.toml."
    )


def static_runtime_flags(compiler: list[str]) -> list[str]:
    """A worker may have loaded an older libstdc++ than ours, so carry our own where we can."""
    archive = subprocess.check_output([*compiler, "-print-file-name=libstdc++.a"], text=True)
    return ["-static-libstdc++", "-static-libgcc"] if os.path.isabs(archive) else []


def write_collective_patterns(folder: Path) -> None:
    """The library and the analysis classify kernels by one table."""
    table = runpy.run_path("gpuprobe/model/kernels/collectives.py")
    backends = list(dict.fromkeys(["NCCL", *(pattern.backend for pattern in table["PATTERNS"])]))
    lines = [f"constexpr size_t kNameLimit = {table['NAME_LIMIT']};"]
    lines.append("constexpr Pattern kPatterns[] = {")
    for text, kind, backend, part in (*table["PATTERNS"], table["UNLISTED"]):
        kind = 0 if part == table["Part"].FUSED else kind
        words = ", ".join(f'"{word}"' for word in text.lower().split())
        traits = f"{str(backend == 'NCCL').lower()}, {backends.index(backend)}, Part({int(part)})"
        lines.append(f"{{{{{words}}}, {{Collective({int(kind)}), {traits}}}}},")
    pieces = ", ".join(f"{{{int(whole)}, {int(piece)}}}" for whole, piece in table["PIECES"])
    lines += ["};", f"constexpr uint8_t kPieces[][2] = {{{pieces}}};", ""]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "collective_patterns.inc").write_text("\n".join(lines))


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        compiler = shlex.split(os.environ.get("CXX", "g++"))
        if not shutil.which(compiler[0]):
            raise CompileError(f"{compiler[0]} was not found. Install g++, or set CXX.")
        write_collective_patterns(Path(self.build_temp))
        output = Path(self.get_ext_fullpath(ext.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        command = [*compiler, *FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
        headers = ["-isystem", nvidia_headers(), "-I", self.build_temp]
        objects = {cpp: Path(self.build_temp, f"{Path(cpp).stem}.o") for cpp in ext.sources}
        compiling = [[*command, *headers, "-c", cpp, "-o", objects[cpp]] for cpp in objects]
        linking = [
            *command,
            *LINK_FLAGS,
            f"-Wl,--version-script={(ext.depends or ['csrc/exports.map'])[0]}",
            *static_runtime_flags(compiler),
            *objects.values(),
            *("-o", str(output), "-ldl"),
        ]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
            failed = any(pool.map(subprocess.call, compiling))
        if failed or subprocess.call(linking):
            raise CompileError(f"{ext.name} did not compile. It needs a C++17 compiler on Linux.")


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension("gpuprobe.libgpuprobe", sorted(map(str, Path("csrc").glob("*.cpp")))),
        Extension("gpuprobe.readers.nsys.libsqlite_pages", ["csrc/reader/sqlite_pages.cpp"]),
        Extension(
            "gpuprobe.record.libprivate_processes",
            ["csrc/nsys/private_processes.cpp"],
            depends=["csrc/nsys/exports.map"],
        ),
    ],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": WheelForAnyPython},
)
