"""Run by path: PYTHON entry.py DESCRIPTOR, which is that of a socket to gpuprobe."""

import sys
from pathlib import Path
from types import ModuleType

if __name__ == "__main__":
    # Putting its parent on sys.path would bring along another environment's packages.
    sys.modules["gpuprobe"] = package = ModuleType("gpuprobe")
    package.__path__ = [str(Path(__file__).resolve().parents[3])]
    from gpuprobe.hardware.allreduce.worker.launcher import serve

    serve(int(sys.argv[1]))
