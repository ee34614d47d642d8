"""What an allreduce costs on this host.

Each GPU has a process that calls torch's all_reduce in place, and times batches of calls between
two device events. Exact sums are checked before and after. A sweep runs each setting in fresh
processes, since NCCL reads its variables once. docs/hardware.md explains the output.
"""
