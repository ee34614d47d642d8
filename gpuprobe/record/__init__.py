"""Runs a command under the recorder, and defines what it leaves in the run folder."""
