"""EAGLE and DSPARK: a draft model's KV at the target's slots, and slots taken before their tokens exist.

The draft model has no allocator, so its buffers count as part of the first pool, under the same tags. A step
drafts and verifies within its request's draft slots, and only the device learns how many tokens it accepted.
So the gate checks each row up to the end of its draft slots, before the draft model runs.
"""
