"""Writing a store's episodes in the format of a training library.

`run` has the public `export` function. `lerobot`, `minari`, `rllib` and `mlagents` each write one
format, and `base` has what they share.
"""
