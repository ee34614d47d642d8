"""Runs in the interpreter that has torch, so it uses nothing else but the standard library."""
