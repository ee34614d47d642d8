"""Made-up traces whose answers are known by construction, for the demo, tests and benchmarks."""
