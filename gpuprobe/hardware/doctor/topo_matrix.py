"""The matrices of `nvidia-smi topo -m` and `topo -p2p`, as people save and paste them."""

import re
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from gpuprobe.model.topology import PATHS, InstalledGpu, Pair, Topology
from gpuprobe.util.errors import InputError
from gpuprobe.util.words import some_of

_P2P_CODES = ("OK", "CNS", "GNS", "TNS", "NS", "DR", "U")
_GAP = r"[\s|;,\"*`]"
_CELL = "|".join((r"NV\d{1,3}", "SOC", "X", *PATHS, *_P2P_CODES))
# Copying from a terminal can lose the gap between two cells.
_ROW = re.compile(rf"\bGPU(\d{{1,3}})({_GAP}(?:{_GAP}*(?:{_CELL}))+)(?![A-Za-z])(.*)")
_FIRST_COLUMN = re.compile(r"\bGPU\d{1,3}\b")
_AFFINITIES = re.compile(r"CPU\s+Affinity|NUMA\s+Affinity|GPU\s+NUMA\s+ID")
_COMMAND = re.compile(r"topo\s+(?:-(mp|m)\b|--?p2p(?:status)?[\s=]+([rwnap])\b)")
_CPUS = re.compile(r"\d+(?:[-,]\d+)*")
_LONGEST_LINE = 4096
_SAVE_AGAIN = "save it again with `nvidia-smi topo -m > FILE`"


@dataclass
class _Matrix:
    option: str | None  # of the command, if that was saved too
    columns: list[int] | None = None
    nics: list[str] = field(default_factory=list)
    affinities: int = 0
    rows: dict[int, list[str]] = field(default_factory=dict)
    rests: dict[int, list[str]] = field(default_factory=dict)

    @property
    def is_p2p(self) -> bool:
        return any(cell in _P2P_CODES for row in self.rows.values() for cell in row)


class MatrixReader:
    def __init__(self) -> None:
        self.rows_read = 0
        self.caveats: list[str] = []
        self._matrices: list[_Matrix] = []
        self._open: _Matrix | None = None
        self._option: str | None = None

    def feed(self, lines: str) -> None:
        if "GPU" not in lines and "topo" not in lines:
            return
        for line in lines.split("\n"):
            if ("GPU" in line or "topo" in line) and len(line) < _LONGEST_LINE:
                self._read(line)

    def _read(self, line: str) -> None:
        if command := _COMMAND.search(line):
            self._option, self._open = command[1] or command[2], None
        elif (row := _ROW.search(line)) and "X" in (cells := re.findall(_CELL, row[2])):
            index = int(row[1])
            if self._open is None or index in self._open.rows:
                self._open = _Matrix(self._option)
            if not self._open.rows:
                self._matrices.append(self._open)
                self._option = None
            self.rows_read += 1
            self._open.rows[index] = cells
            rest = re.split(r"[\s|;\"`]+", row[3])
            self._open.rests[index] = [word for cell in rest if (word := cell.strip(","))]
        elif not row and (first := _FIRST_COLUMN.search(line)):
            devices, *affinities = _AFFINITIES.split(line[first.start() :])
            names = re.findall(r"[^\W\d]\w*", devices)
            gpus = [int(name[3:]) for name in names if re.fullmatch(r"GPU\d{1,3}", name)]
            is_header = names[: len(gpus)] == [f"GPU{i}" for i in dict.fromkeys(gpus)]
            if is_header and (affinities or len(gpus) > 1):
                self._open = _Matrix(self._option, gpus, names[len(gpus) :], len(affinities))

    def result(self, path: Path) -> Topology:
        by_kind: dict[str, list[_Matrix]] = {}
        for matrix in self._matrices:
            by_kind.setdefault(self._kind(matrix), []).append(matrix)
        layouts = by_kind.get("paths") or by_kind.get("pcie", [])
        first = (layouts or self._matrices)[0]
        columns = self._columns(first, path)
        for matrix in self._matrices:
            if self._columns(matrix, path) != columns or (
                matrix in layouts and matrix.rows != first.rows
            ):
                raise InputError(path, "it holds matrices that differ", "give one host at a time")
        if missing := [f"GPU{i}" for i in columns if i not in first.rows]:
            self.caveats.append(f"The matrix is cut off: it has no row for {some_of(missing)}.")
        if "unnamed" in by_kind:
            self.caveats.append("A P2P matrix has no command above it, so `-p2p r` is assumed.")
        if "other" in by_kind:
            self.caveats.append("`-p2p a` and `-p2p p` do not say whether NCCL can use P2P.")
        access = by_kind.get("access") or by_kind.get("unnamed", [])
        pairs = []
        for indexes in combinations(columns, 2):
            pair = Pair(indexes)
            ways = _cells(by_kind.get("paths", []), indexes, columns)
            if len(ways) > 1:
                cause = f"GPU{indexes[0]} and GPU{indexes[1]} disagree on their link"
                raise InputError(path, f"{cause} ({some_of(sorted(ways))})", _SAVE_AGAIN)
            for way in ways:
                pair.nvlinks = int(way[2:]) if way.startswith("NV") else 0
                pair.nvlink = pair.nvlinks > 0
            for way in ways | _cells(by_kind.get("pcie", []), indexes, columns):
                pair.path = way if way in PATHS else "SYS" if way == "SOC" else pair.path
            if not ways and (linked := _cells(by_kind.get("nvlink", []), indexes, columns) - {"U"}):
                pair.nvlink = linked == {"OK"}
            codes = _cells(access, indexes, columns)
            if "U" not in codes and (len(codes) == 1 or "access" in by_kind):
                pair.p2p = min(codes, key=lambda code: (code == "OK", code), default=None)
            pairs.append(pair)
        return Topology(gpus=[_gpu(first, index, len(columns)) for index in columns], pairs=pairs)

    @staticmethod
    def _kind(matrix: _Matrix) -> str:
        if not matrix.is_p2p:
            return "pcie" if matrix.option == "mp" else "paths"
        kinds = {"r": "access", "w": "access", "n": "nvlink", "a": "other", "p": "other"}
        return kinds.get(matrix.option or "", "unnamed")

    def _columns(self, matrix: _Matrix, path: Path) -> list[int]:
        columns = matrix.columns or sorted(matrix.rows)
        note = "The matrix has no header, so GPUs after its last row would be missed."
        if not matrix.columns and note not in self.caveats:
            self.caveats.append(note)
        for index, cells in matrix.rows.items():
            whole = {len(columns) + len(matrix.nics)} if matrix.columns else {len(cells)}
            is_aligned = index in columns and cells.index("X") == columns.index(index)
            # A terminal may have wrapped the NICs' cells onto another line.
            is_whole = len(columns) <= len(cells) and (matrix.nics or len(cells) in whole)
            if not (is_aligned and is_whole and cells.count("X") == 1):
                cause = f"the row of GPU{index} does not fit the matrix's {len(columns)} GPUs"
                raise InputError(path, cause, _SAVE_AGAIN)
        return columns


def _cells(matrices: list[_Matrix], pair: tuple[int, int], columns: list[int]) -> set[str]:
    return {
        matrix.rows[row][columns.index(column)]
        for matrix in matrices
        for row, column in (pair, pair[::-1])
        if row in matrix.rows
    }


def _gpu(matrix: _Matrix, index: int, gpus: int) -> InstalledGpu:
    gpu, rest = InstalledGpu(index), matrix.rests.get(index, [])
    to_nics = matrix.rows.get(index, [])[gpus:]
    if len(to_nics) == len(matrix.nics):
        paths = (cell.replace("SOC", "SYS") for cell in to_nics)
        gpu.nics = dict(zip(matrix.nics, paths, strict=True))
    # An affinity may be blank, and then the others cannot be told apart by their places.
    is_whole = len(rest) == matrix.affinities
    if rest and _CPUS.fullmatch(rest[0]) and (is_whole or not rest[0].isdecimal()):
        gpu.cpus = rest[0]
    if is_whole and len(rest) > 1 and re.fullmatch(r"\d{1,4}", rest[1]):
        gpu.numa_node = int(rest[1])
    return gpu
