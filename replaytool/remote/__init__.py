"""Files in buckets and on web servers, through fsspec. Nothing here knows about stores or replays.

- `connection` runs fsspec's file systems, without leaving a thread behind.
- `transfers` lists, reads and writes files, many at a time, and retries.
- `failures` decides what is worth retrying, and words the errors.
- `streams` makes a remote file look like an open one, for reading sources.
- `cache` keeps whole files on the local disk, for reading stores.
"""
