"""Is an upgrade safe? `accept` measures a server, and `diff` compares two runs."""
