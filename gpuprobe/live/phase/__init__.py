"""From the evidence to a server's phase, and the reason for it."""
