"""Writing stores. Conversions, `create_store`, the recorders and `add_field` all use this package.

Episodes pass through three stages:

1. `spool` appends their bytes to temporary files, in whatever order they arrive.
2. `staging` and `shards` copy the finished episodes into shards, the files of a store's arrays.
3. `transaction` publishes those shards to readers in one step, which is called a commit.
"""
