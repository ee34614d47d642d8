"""`gpuprobe record` puts this folder on PYTHONPATH, so every Python that it starts runs this.

Most of them are not workers, and some are old: do almost nothing until an engine is imported.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "_gpuprobe_engines"
# An engine's module: the adapter, and its function to call once that module has been imported.
_HOOKS = {
    "torch.autograd.profiler": ("other_profilers", "hook_torch"),
    "triton.profiler.profile": ("other_profilers", "hook_proton"),
    "torch._dynamo.callback": ("pauses", "hook_compiler"),
    "triton.runtime.jit": ("pauses", "hook_compiler"),
    "vllm.config.vllm": ("vllm.config", "hook_config"),
    "vllm.v1.worker.gpu_worker": ("vllm.worker", "hook_worker"),
    "sglang.srt.server_args": ("sglang.config", "hook_server_args"),
    "sglang.srt.entrypoints.http_server": ("sglang.config", "hook_http_server"),
    "sglang.srt.managers.scheduler": ("sglang.scheduler", "hook_scheduler"),
    "sglang.srt.model_executor.model_runner": ("sglang.scheduler", "hook_runner"),
}


def _install_hook(module: "ModuleType") -> None:
    from importlib import import_module

    if _PACKAGE not in sys.modules:
        package = type(sys)(_PACKAGE)
        package.__path__ = [os.path.dirname(_HERE)]
        sys.modules[_PACKAGE] = package
    adapter, function = _HOOKS[module.__name__]
    getattr(import_module(_PACKAGE + "." + adapter), function)(module)


class _AfterImport:
    _searching: "str | None" = None

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in _HOOKS or name == self._searching:
            return None
        from importlib.util import find_spec

        self._searching = name  # The search below asks every finder, this one included.
        try:
            spec = find_spec(name)
        finally:
            self._searching = None
        if spec is not None and hasattr(spec.loader, "exec_module"):
            self._follow(spec.loader, name)
        return spec

    def _follow(self, loader: "Any", name: str) -> None:
        execute = loader.exec_module

        def exec_module(module: "ModuleType") -> None:
            execute(module)
            try:
                if module.__name__ == name:  # A loader may serve other modules too.
                    _install_hook(module)
            except Exception as error:
                sys.stderr.write(f"gpuprobe: cannot hook {name}: {error!r}\n")

        loader.exec_module = exec_module


def _run_shadowed_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterImport())
    _run_shadowed_sitecustomize()
