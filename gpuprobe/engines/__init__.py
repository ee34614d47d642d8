"""Code that runs inside the profiled processes.

It uses the standard library alone and imports only relatively, because bootstrap/sitecustomize.py
loads it by path into interpreters that do not have gpuprobe installed.
"""
