"""What vLLM's log means."""
