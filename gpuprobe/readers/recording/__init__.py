"""The run folders of `gpuprobe record` and `gpuprobe env`."""
