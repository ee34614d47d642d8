"""Where the evidence on a live server comes from: its log, processes, sockets and GPUs."""
