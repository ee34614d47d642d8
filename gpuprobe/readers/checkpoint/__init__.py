"""A model's files: which tensors it has, and how large. No weight is ever read."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gpuprobe.readers.checkpoint import gguf, safetensors
from gpuprobe.readers.checkpoint.config import Config, config_of, read_object
from gpuprobe.readers.checkpoint.families import WITH_HEADERS, tensors_of
from gpuprobe.readers.checkpoint.folder import CONFIG, locate, safetensors_in
from gpuprobe.readers.checkpoint.quantisation import Quantisation, UnknownQuantisationError
from gpuprobe.readers.checkpoint.tensor import Tensor
from gpuprobe.util.errors import InputError
from gpuprobe.util.files import unreadable
from gpuprobe.util.words import counted

# Some quantisers write their settings beside the config, and not in it.
_QUANTISATION_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


class Checkpoint(NamedTuple):
    path: Path  # as it was given
    source: Literal["headers", "config"]
    config: Config
    tensors: list[Tensor]
    notes: list[str]


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        found = locate(path)
        if found.is_dir():
            return _read_folder(path, found)
        if gguf.recognises(found):
            return Checkpoint(path, "headers", *gguf.read(found), [])
        return _from_config(path, found, _read_config(found), [])
    except OSError as error:
        raise unreadable(path, error) from error


def _read_config(file: Path) -> Config:
    config = config_of(read_object(file))
    if file.name == CONFIG and not config.quantization_config:
        config.quantization_config = _quantisation_beside(file)
    return config


def _quantisation_beside(config: Path) -> dict[str, Any]:
    for name, method in _QUANTISATION_FILES.items():
        if (file := config.with_name(name)).is_file():
            fields = read_object(file)
            inner = fields.get("quantization")
            return {"quant_method": method} | (inner if isinstance(inner, dict) else fields)
    return {}


def _read_folder(path: Path, folder: Path) -> Checkpoint:
    file, shards = folder / CONFIG, safetensors_in(folder)
    if not shards.files:
        return _from_config(path, file, _read_config(file), [])
    if shards.absent:
        lack = (
            f"{len(shards.absent):,} of the model's {counted(len(shards.files), 'weight file')} "
            + (
                "is missing or a Git LFS pointer"
                if len(shards.absent) == 1
                else "are missing or Git LFS pointers"
            )
        )
        if not file.is_file():
            raise InputError(path, f"{lack}, and it has no {CONFIG}", "download the rest")
        note = f"Sizes are worked out from {CONFIG}, because {lack}."
        return _from_config(path, file, _read_config(file), [note])
    config = _read_config(file) if file.is_file() else Config()
    quantisation = None
    with suppress(UnknownQuantisationError):  # The headers still give every size.
        quantisation = Quantisation(config.quantization_config)
    if not (tensors := safetensors.read_tensors(shards.files, quantisation)):
        raise InputError(shards.files[0], "it holds no tensor", "download it again")
    return Checkpoint(path, "headers", config, tensors, [])


def _from_config(path: Path, file: Path, config: Config, notes: list[str]) -> Checkpoint:
    tensors = tensors_of(config, file)
    if config.quantization_config:
        try:
            tensors = list(map(Quantisation(config.quantization_config).applied_to, tensors))
        except UnknownQuantisationError as error:
            cause = f"its quantisation is not understood ({error})"
            raise InputError(file, cause, WITH_HEADERS) from error
    return Checkpoint(path, "config", config, tensors, notes)
