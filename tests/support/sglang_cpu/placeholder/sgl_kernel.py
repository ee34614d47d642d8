"""Stands for SGLang's native package, which needs a GPU. Any name imports, and any call raises."""

import sys
from importlib.machinery import ModuleSpec

__path__ = []


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*arguments, **options):
        raise NotImplementedError(f"sgl_kernel.{name}")

    return missing


class _Submodules:
    def find_spec(self, name, path=None, target=None):
        # SGLang has a fallback for scalar_type, and would use a placeholder's values.
        if name.startswith("sgl_kernel.") and name != "sgl_kernel.scalar_type":
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(_Submodules())
