"""Data parallelism, of whole replicas or of attention alone.

Under attention data parallelism a replica is one attention group: it has its own queue, pool and tree, and
only its ranks agree on verdicts. All replicas step together, since they share the layers between.
"""
