"""Lists installed kernels that look like collectives, and match no row of the table.

    python scripts/unknown_collectives.py /path/to/venv

It reads the CUDA, Triton and CuTe sources and the shared libraries of vLLM, SGLang, FlashInfer,
DeepEP and NCCL, and runs none of them. It exits with 1 if it lists a kernel. Read each one's source
before you add it to gpuprobe/model/kernels/collectives.py: many only prepare a collective's data.
"""

import argparse
import ast
import mmap
import os
import re
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from gpuprobe.model.kernels.categories import looks_like_communication
from gpuprobe.model.kernels.collectives import Part, pattern_of
from gpuprobe.model.kernels.names import demangled, short_name

PACKAGES = re.compile(r"vllm|sglang|sgl_kernel|flashinfer\w*|deep_ep\w*|nccl")
# A kernel in such a folder or file is listed whatever its name.
COMMUNICATING_PLACE = re.compile(
    r"(?:^|/)(?:comm|communication|distributed)/|lamport|all_?(?:reduce|gather|to_?all)"
)
COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
ATTRIBUTE = re.compile(
    r"\b(?:__launch_bounds__|__cluster_dims__|__maxnreg__)\s*\((?:[^()]|\([^()]*\))*\)"
)
# Some projects hide __global__ in a macro such as PUSH_KERNEL.
CUDA_KERNEL = re.compile(r"\b(?:__global__|[A-Z_]*_(?:KERNEL|GLOBAL))\s[\w\s]*?\bvoid\s+(\w+)\s*\(")
NAMESPACE = re.compile(r"^namespace\s+([\w:]+)\s*\{", re.MULTILINE)
MANGLED = re.compile(rb"(?<=\0)_Z(?!N\d+_INTERNAL_)\w+(?=\0)")


def cuda_kernels(text: str) -> Iterator[str]:
    text = ATTRIBUTE.sub("", COMMENT.sub("", text))
    for found in CUDA_KERNEL.finditer(text):
        namespaces = dict.fromkeys(NAMESPACE.findall(text, 0, found.start()))
        yield "::".join([*namespaces, found[1]])


def python_kernels(text: str) -> Iterator[str]:
    """Triton launches a function by its name, and CuTe puts its class into the name."""
    if "triton.jit" not in text and "cute.kernel" not in text:
        return

    def is_decorated(node: ast.AST, decorator: str) -> bool:
        return any(decorator in ast.unparse(one) for one in getattr(node, "decorator_list", ()))

    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef) and is_decorated(node, "triton.jit"):
            # One that is called, and never launched, is only a part of other kernels.
            if f"{node.name}[" in text or text.count(f"{node.name}(") == 1:
                yield node.name
        elif isinstance(node, ast.ClassDef) and any(
            is_decorated(n, "cute.kernel") for n in node.body
        ):
            yield node.name


def library_kernels(path: Path) -> Iterator[str]:
    """A library registers each kernel by its mangled name, which is among its constants."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[:5] != b"\x7fELF\x02":
            return
        table, size, count, of_names = struct.unpack_from("<Q10xHHH", data, 0x28)
        sections = [struct.unpack_from("<I20xQQ", data, table + size * i) for i in range(count)]
        for name, start, length in sections:
            at = sections[of_names][1] + name
            if data[at : at + 8] == b".rodata\0":
                names = map(bytes.decode, MANGLED.findall(data, start, start + length))
                # Variables on the GPU are registered too, and have no parameters.
                yield from (one for one in names if demangled(one).endswith(")"))


def kernels_in(path: Path) -> Iterator[str]:
    if ".so" in path.suffixes:
        yield from library_kernels(path)
    elif path.suffix == ".py":
        yield from python_kernels(path.read_text("utf-8", "replace"))
    elif path.suffix in (".cu", ".cuh", ".h", ".hpp", ".hip"):
        yield from cuda_kernels(path.read_text("utf-8", "replace"))


def packages_in(root: Path) -> Iterator[Path]:
    for folder, inner, _ in os.walk(root):
        # An environment may be named after its engine.
        if PACKAGES.fullmatch(Path(folder).name) and not Path(folder, "pyvenv.cfg").exists():
            inner.clear()
            yield Path(folder)


def unknown_in(package: Path) -> tuple[int, dict[str, Path]]:
    """How many kernels it has, and the file of each that is to be listed."""
    every, unknown = set(), {}
    for path in sorted(filter(Path.is_file, package.rglob("*"))):
        place = path.relative_to(package.parent)
        try:
            names = set(kernels_in(path))
        except (OSError, ValueError, SyntaxError, struct.error, IndexError) as error:
            print(f"{path} could not be read: {error}", file=sys.stderr)
            continue
        every |= names
        for name in sorted(names):
            is_placed = (
                COMMUNICATING_PLACE.search(str(place)) and pattern_of(name).part > Part.LOCAL
            )
            if is_placed or looks_like_communication(name):
                unknown.setdefault(short_name(name), place)
    return len(every), unknown


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folders", nargs="+", type=Path, help="an environment, or a package in one")
    listed = 0
    for root in parser.parse_args().folders:
        if not (packages := sorted(packages_in(root))):
            parser.error(f"{root} holds none of those packages; give an environment that has one")
        for package in packages:
            count, unknown = unknown_in(package)
            print(f"{package}: {len(unknown):,} of {count:,} kernels")
            for name, place in unknown.items():
                print(f"  {name}  {place}")
            listed += len(unknown)
    return int(listed > 0)


if __name__ == "__main__":
    sys.exit(main())
