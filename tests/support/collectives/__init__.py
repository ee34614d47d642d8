"""Collectives for tests: the table of real names, and runs with known sizes."""
