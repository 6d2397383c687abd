"""The implementation of `ReplayBuffer`, a replay buffer for online training that lives on disk.

`memory` has the public class. It wraps a `ring.Ring`, which adds, drops and checkpoints steps. The
other modules are the ring's parts: `step_layout` defines its records, `table` holds them in memory,
`segments` holds them on disk, `observations` avoids storing a frame twice, `priorities` and
`transitions` do the sampling, and `pickling` saves a whole buffer.

These terms are used throughout:

- A row is one step. Rows are numbered from 0 as they are added, and a number is never reused.
- A state is the record of one observation. Consecutive steps share a state, because one step's
  next observation is the following step's observation.
- A frame is a compressed part of a large observation: one image of a stack, or the whole array.
- A segment is a set of files that holds a run of consecutive rows, and is deleted as a whole.
"""
