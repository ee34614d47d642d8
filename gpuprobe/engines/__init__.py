"""All that is particular to an engine, in a folder for each, and what those folders share.

The hooks run inside the profiled processes. So this package uses the standard library alone and
imports only relatively: bootstrap/sitecustomize.py loads it by path into interpreters that do not
have gpuprobe installed. The rest of gpuprobe reaches an engine through known.py.
"""
