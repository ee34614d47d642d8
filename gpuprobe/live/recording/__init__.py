"""Follows a recording while it is written."""
