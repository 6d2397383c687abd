"""The implementation of `ReplayBuffer`, a replay buffer for online training that lives on disk.

`memory` has the public class. It wraps a `ring.Ring`, which holds the steps and checkpoints them.

- Storing: `step_layout` defines the records, `table` holds them in memory, and `segments` holds
  them on disk. `frames` keeps large arrays on disk, and `appender` writes new steps.
- Sampling: `transitions`, `sequences` and `priorities`. `timeline` finds an episode's later steps.
- The rest: `processes` deals with forks and exits, `temporary` makes a folder for a buffer that has
  no path, `pickling` saves a whole buffer, and `demonstrations` fills one from a store.

These terms are used throughout:

- A row is one step. Rows are numbered from 0 as they are added, and a number is never reused.
- A state is the record of one observation. Consecutive steps share a state, because one step's
  next observation is the following step's observation.
- A frame is a compressed part of a large array: one image of a stack, or the whole array.
- A segment is a set of files that holds a run of consecutive rows, and is deleted as a whole.
"""
