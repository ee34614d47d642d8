"""`gpuprobe doctor`: whether recording will work, and what the interconnect will do to NCCL."""
