"""Recordings of formats 1 and 2, which grow by blocks of records."""
