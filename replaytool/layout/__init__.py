"""The format of a store on disk, which is all that the reader and the writer have in common.

A store is a Zarr v3 group. Each field, such as "action", is one array with a row for every step of
every episode. Small arrays beside them say where each episode ends, and how. docs/format.md
specifies the format in full.
"""
