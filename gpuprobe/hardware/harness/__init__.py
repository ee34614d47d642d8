"""Runs the workload on this machine, and reads back what it did."""
