"""Random batches, a float64 reference and an interpreter repair, for tests and benchmarks of the kernels."""
