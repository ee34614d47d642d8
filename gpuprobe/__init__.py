"""Proves CUDA graph replay and breaks down each decode step of an LLM server."""

from gpuprobe.engines.manual import draft, step

__version__ = "0.1.0"
__all__ = ["draft", "step"]
