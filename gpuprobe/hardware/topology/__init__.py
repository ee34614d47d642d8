"""How a host's GPUs are connected, from NVML and sysfs. It is read, and never changed."""
