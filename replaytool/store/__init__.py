"""Writing stores. Episodes go to a spool, spools become shards, and a commit publishes them."""
