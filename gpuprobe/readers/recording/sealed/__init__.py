"""Recordings of format 3, whose steps are sealed in stretches and summed up in slices."""
