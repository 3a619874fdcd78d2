"""EAGLE: a draft model's KV at the target's slots, and slots that are taken before their tokens exist.

The draft has no allocator, so its buffers join the first pool, under the same tags. A step drafts and
verifies inside its request's draft slots, and learns its true length only on the device. So the gate checks
each row up to the end of those slots, ahead of the draft.
"""
