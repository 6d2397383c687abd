"""Writing a store's episodes in a trainer's own format. `run` holds the `export` function."""
