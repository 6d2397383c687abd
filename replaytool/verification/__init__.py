"""The implementation of `verify`, which checks that a store is intact and matches its sources.

`run` has the public function. `files` checks the store's files against their checksums. `replays`
compares the store's values with the replays (source files) that it was converted from, and uses
`lossy` for the fields that have a lossy codec.
"""
