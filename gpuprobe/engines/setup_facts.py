"""What a worker runs with: enough to roll back to it. Nothing here initialises CUDA."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from .arguments import flatten, relevant_variables, secrets_of
from .native import Recorder

SETUP = "the server's setup"
Readers = Mapping[str, Callable[[], Any]]

_PACKAGES = ("torch", "triton", "transformers", "flashinfer")
_DRIVER_FILES = ("/sys/module/nvidia/version", "/proc/driver/nvidia/version")
_SNAPSHOT = re.compile(r"/snapshots/([0-9a-f]{40})(?:/|$)")


def record_setup(
    native: Recorder, settings: Readers, capacity: Callable[[], Any], arguments: Callable[[], Any]
) -> None:
    """Called as a worker starts, in case it fails, and again when all has been resolved."""
    secrets = secrets_of(sys.argv, os.environ)
    readers: Readers = {
        "versions": _versions,
        "settings": lambda: flatten(_readable(settings), secrets),
        "kv_capacity_tokens": lambda: int(capacity()),
        "gpu_name": _gpu_name,
        "gpu_uuid": _gpu_uuid,
    }
    native.facts(**_readable(readers))
    native.facts(environment=relevant_variables(os.environ, secrets))
    native.facts(arguments=flatten(arguments(), secrets))


def _readable(readers: Readers) -> dict[str, Any]:
    """What a release lacks, or does not have yet, is left out, and so is not known."""
    found = {}
    for name, read in readers.items():
        with suppress(Exception):
            found[name] = read()
    return found


def resolve_revision(model: str, revision: Any, hf_config: Any, folder: str | None) -> str | None:
    """The commit, where it can be had without the network, and else what was asked for."""
    commit = getattr(revision, "resolved", None) or getattr(hf_config, "_commit_hash", None)
    if commit:
        return str(commit)
    path = model
    if not os.path.exists(model):
        with suppress(Exception):
            in_cache = sys.modules["huggingface_hub"].try_to_load_from_cache
            path = str(in_cache(model, "config.json", cache_dir=folder, revision=revision))
    found = _SNAPSHOT.search(path)
    return found[1] if found else revision and str(revision)


def _versions() -> dict[str, str]:
    readers: Readers = {
        "python": lambda: sys.version.split()[0],
        "cuda": lambda: sys.modules["torch"].version.cuda,
        "hip": lambda: sys.modules["torch"].version.hip,
        "nccl": _nccl_version,
        "driver": _driver_version,
    }
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _PACKAGES}
    return {name: str(found) for name, found in (loaded | _readable(readers)).items() if found}


def _nccl_version() -> str:
    """Of the libraries that are loaded, which need not be the one that torch was built with."""
    import ctypes

    with open("/proc/self/maps", errors="replace") as maps:
        paths = set(re.findall(r" (/.*/lib[nr]ccl\.so[\d.]*)$", maps.read(), re.MULTILINE))
    codes = set()
    for path in paths:
        code = ctypes.c_int()
        if ctypes.CDLL(path, mode=os.RTLD_NOLOAD).ncclGetVersion(ctypes.byref(code)) == 0:
            codes.add(code.value)
    versions = [(code // 10000, code // 100 % 100, code % 100) for code in sorted(codes)]
    versions = versions or [sys.modules["torch"].cuda.nccl.version()[:3]]
    return ", ".join(".".join(map(str, version)) for version in versions)


def _driver_version() -> str | None:
    for path in _DRIVER_FILES:
        with suppress(OSError), open(path) as file:
            if found := re.search(r"\b\d{3,}\.\d+(\.\d+)?\b", file.readline()):
                return found[0]
    return None


def _gpu_uuid() -> str | None:
    cuda = sys.modules["torch"].cuda
    if not cuda.is_initialized():
        return None
    return f"GPU-{cuda.get_device_properties(cuda.current_device()).uuid}"


def _gpu_name() -> str | None:
    cuda = sys.modules["torch"].cuda
    return str(cuda.get_device_name()) if cuda.is_initialized() else None
