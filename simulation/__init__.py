"""Simulated machines, on which the tests and the benchmarks try loadtune's decisions."""
