"""Writing a store's episodes in the file format of a training library.

`run` has the public `export` function. `rllib` and `mlagents` each write one format, and `base` has
what they share.
"""
