"""Proves CUDA graph replay and breaks down each decode step of an LLM server."""

from gpuprobe._version import __version__ as __version__
from gpuprobe.engines.manual import draft, step

__all__ = ["Comparison", "GpuprobeError", "Profile", "Report", "diff", "draft", "load", "step"]

# Workers import this package for `step`, so all else, even `typing`, waits until it is used.
_HOMES = {
    "Comparison": "api.comparison",
    "GpuprobeError": "util.errors",
    "Profile": "api",
    "Report": "api",
    "diff": "api.comparison",
    "load": "api",
}
TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuprobe.api import Profile, Report, load
    from gpuprobe.api.comparison import Comparison, diff
    from gpuprobe.util.errors import GpuprobeError
else:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name not in _HOMES:
            raise AttributeError(f"module 'gpuprobe' has no attribute {name!r}")
        return getattr(import_module(f"gpuprobe.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
