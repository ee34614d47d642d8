"""What `accept` and the engines' benchmarks leave, and `diff` compares."""
