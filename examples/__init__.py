"""Programs to read and to run. The tests and the benchmarks import them too."""
