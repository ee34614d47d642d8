"""What a server is doing now: `status`, `wait` and metrics."""
