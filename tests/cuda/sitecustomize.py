"""Loads the simulated device into any Python that has this folder on its path and `SIMULATED_CUDA` set."""

import os

if os.environ.get("SIMULATED_CUDA"):
    import simulated_cuda

    simulated_cuda.install()
