"""The stages of bench/gpu.py. Each runs in a process of its own, and adds its results to a `Report`."""
