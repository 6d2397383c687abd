"""What is on disk: the one thing that the reader and the writer share. See docs/format.md."""
