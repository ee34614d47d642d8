"""Checks the recorder on a real GPU, against known answers and against other profilers."""
