"""Pipeline parallelism.

Each stage has its own scheduler, pools and tree, and all must plan the same microbatches. They do so at
different times, and a stage that waited for a later one would never get its answer. So:

- What depends on a clock, the first stage decides and passes on (`Stages.decide`).
- What any stage can find, all agree on in the background. They act on it where all have come to by then: a
  verdict at its microbatch's result, anything else a round later (`Stages.vote`).
- Healing needs many agreements in a row, so the pipeline is drained for it (`Stages.at_rest`).
"""
