"""The torch profiler's Chrome traces."""
