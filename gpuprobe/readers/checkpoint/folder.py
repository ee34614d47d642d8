"""Finds the files that make up a model, as an engine would choose them."""

import re
from pathlib import Path
from typing import NamedTuple

from gpuprobe.readers.checkpoint.config import read_object
from gpuprobe.util.errors import InputError
from gpuprobe.util.files import read_text
from gpuprobe.util.words import some_of

CONFIG = "config.json"
ACCEPTED = "give a Hugging Face model's folder or config.json, or a GGUF file"
_INDEX = "model.safetensors.index.json"
_MOST_INDEX_BYTES = 100 << 20
_MOST_SHARDS = 10_000
_SHARD = re.compile(r"(.*)-(\d{1,6})-of-(\d{1,6})(\.\w+)")
_LFS_POINTER = b"version https://git-lfs"
# These repeat the weights in another layout, or are not the model's.
_NOT_THE_WEIGHTS = ("consolidated", "adapter_", "mmproj", "._")


class Shards(NamedTuple):
    files: list[Path]
    absent: list[Path]  # of those: missing, or Git LFS pointers


def locate(path: Path) -> Path:
    """The GGUF file, the Hugging Face folder or the lone config that `path` stands for."""
    if not path.exists():
        if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(path)) and not path.parent.exists():
            cached = f"~/.cache/huggingface/hub/models--{'--'.join(path.parts)}"
            remedy = f"nothing is downloaded, so give the model's folder, such as {cached}"
            raise InputError(path, "no such file or folder", remedy)
        raise InputError(path, "no such file or folder", ACCEPTED)
    if not path.is_dir():
        is_of_a_folder = path.suffix == ".safetensors" or path.name in (CONFIG, _INDEX)
        return path.parent if is_of_a_folder and path.is_file() else path
    if (path / "snapshots").is_dir() and not (path / CONFIG).exists():
        path = _snapshot(path)
    if _weights_in(path, "safetensors"):
        return path
    firsts = sorted({shards_of(file).files[0] for file in _weights_in(path, "gguf")})
    if len(firsts) > 1:
        names = some_of([file.name for file in firsts])
        raise InputError(path, f"it holds several models ({names})", "give the one that ran")
    if not (firsts or (path / CONFIG).exists()):
        raise InputError(path, f"it holds no {CONFIG}, safetensors or GGUF file", ACCEPTED)
    return firsts[0] if firsts else path


def _snapshot(cache: Path) -> Path:
    snapshots = {one.name: one for one in sorted((cache / "snapshots").iterdir()) if one.is_dir()}
    main = cache / "refs" / "main"
    if main.is_file() and (name := read_text(main, most_bytes=1 << 20).strip()) in snapshots:
        return snapshots[name]
    if len(snapshots) != 1:
        cause = f"it holds {len(snapshots)} snapshots, and none is that of `main`"
        raise InputError(cache, cause, "give the folder of the one that ran")
    return next(iter(snapshots.values()))


def _weights_in(folder: Path, suffix: str) -> list[Path]:
    found = sorted(folder.glob(f"*.{suffix}"))
    own = [file for file in found if not file.name.startswith(_NOT_THE_WEIGHTS)]
    return own or [file for file in found if file.name.startswith("consolidated")]


def safetensors_in(folder: Path) -> Shards:
    found = _weights_in(folder, "safetensors")
    if _is_present(index := folder / _INDEX):
        listed = read_object(index, _MOST_INDEX_BYTES).get("weight_map")
        if not (isinstance(listed, dict) and all(isinstance(n, str) for n in listed.values())):
            raise InputError(index, "it has no `weight_map` of file names", "download it again")
        names = sorted(set(listed.values()))
        if len(names) > _MOST_SHARDS or any(".." in name or name[:1] == "/" for name in names):
            raise InputError(index, "it names files outside the model", "download it again")
        files = [folder / name for name in names]
        # Some models keep the index of the checkpoint that they were made from.
        if not found or set(files) & set(found):
            return _shards(files)
    whole = [file for file in found if file.name == "model.safetensors"]
    series = {_series(file): file for file in whole or found}
    return _shards([file for one in series.values() for file in shards_of(one).files])


def _series(file: Path) -> tuple[str, ...]:
    numbered = _SHARD.fullmatch(file.name)
    return numbered.group(1, 3) if numbered else (file.name,)


def shards_of(file: Path) -> Shards:
    """All of a numbered series, from any one of it."""
    if not (numbered := _SHARD.fullmatch(file.name)) or not 0 < int(numbered[3]) <= _MOST_SHARDS:
        return _shards([file])
    stem, number, count, suffix = numbered.groups()

    def shard(index: int) -> Path:
        return file.with_name(f"{stem}-{index:0{len(number)}}-of-{count}{suffix}")

    # A few are numbered from 0, up to the count or to one short of it.
    first = 0 if shard(0).exists() else 1
    last = int(count) - (first == 0 and not shard(int(count)).exists())
    return _shards([shard(index) for index in range(first, last + 1)])


def _shards(files: list[Path]) -> Shards:
    return Shards(files, [file for file in files if not _is_present(file)])


def _is_present(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        return opened.read(len(_LFS_POINTER)) != _LFS_POINTER


def is_of_the_model(file: Path, path: Path) -> bool:
    """Whether writing to `file` would harm the model. A hub cache links to files elsewhere."""
    if not path.exists() or (not path.is_dir() and file.samefile(path)):
        return path.exists()
    folder = path if path.is_dir() else path.parent
    own = re.compile(r".*\.(safetensors|gguf|bin|pth?|model|jinja|index\.json)|main|merges\.txt")
    settings = re.compile(r"(.*config|tokenizer|vocab|params|.*_tokens(_map)?)\.json")
    beside = (one for level in ("*", "snapshots/*/*", "refs/*") for one in folder.glob(level))
    return any(
        (own.fullmatch(one.name) or settings.fullmatch(one.name))
        and one.is_file()
        and one.samefile(file)
        for one in beside
    )
