"""Converting recorded episodes into a store: the code behind `convert` and `inspect`.

Start at `run`, which holds `convert`. A conversion goes through these stages:

- `request` checks the arguments, and `plan` detects each source's format and lists its tasks. A
  task is the work of reading one file, or one part of a dataset.
- `resume` decides where to start: from nothing, after the episodes of an existing store, or at the
  checkpoint of an interrupted run.
- `workers` runs `jobs`. A job reads a few tasks through `transforms` and `edits`, and writes their
  episodes to a spool, which is a temporary file in the work folder beside the output.
- `pipeline` asks `episode_filter` which of the spooled episodes to keep, and copies those into
  shards, the files that hold the store's arrays. One commit at the end publishes the store.
- `report` describes the result.
"""
