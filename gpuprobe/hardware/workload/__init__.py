"""A CUDA program whose launches and times are known beforehand.

It runs in an interpreter that may lack gpuprobe's dependencies, so it uses the standard library
and torch or CuPy alone. entry.py starts it.
"""
