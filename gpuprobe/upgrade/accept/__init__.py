"""`gpuprobe accept`: fixed workloads against a server, with its answers, paths and latency."""
